"""The encode stage: records are read, filtered and tokenized into staged shards."""
