"""What `benchmarks.gpu` and `benchmarks.tpu` share."""
