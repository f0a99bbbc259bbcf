"""The code that --filter names: loading it, and knowing when it has changed."""
