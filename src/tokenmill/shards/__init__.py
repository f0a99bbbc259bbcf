"""Shards on disk: the manifest, the formats, and reading and writing them, whether ours or another tool's."""
