"""The values that every part passes around: documents, stored records, paths and progress."""
