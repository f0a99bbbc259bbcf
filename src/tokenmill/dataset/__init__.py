"""A finished dataset: its manifest, and reading and verifying its shards."""
