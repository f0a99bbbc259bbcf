"""Cutting line-oriented files into shards of whole lines. Nothing is tokenized."""
