"""Time omni_jax's kernels on one TPU chip, in bfloat16, beside its XLA forms."""

from benchmarks.accelerator.command import main

if __name__ == "__main__":
    main("tpu", __doc__)
