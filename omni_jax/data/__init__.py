"""A dataset to a stream of static-shape batches."""
