"""Array functions: the only place for shard_map and for choosing a kernel."""
