"""Near-duplicates: sign each document, match signatures, confirm the pairs, and resolve which are kept."""
