"""Finding phrases in token shards, with no index."""
