"""Columns: their storage, what each covers, the `where` language, and views."""
