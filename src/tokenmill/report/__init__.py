"""One HTML page on a dataset or a mix. It has no script, and fetches nothing."""
