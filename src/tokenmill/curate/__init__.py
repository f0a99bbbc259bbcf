"""Commands that add columns to a finished dataset. They change no shard, and delete nothing."""
