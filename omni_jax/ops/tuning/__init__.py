"""Lets the user's hardware choose the kernels: each candidate is checked against the XLA form, then timed."""

from omni_jax.ops.tuning.choice import tuned_kernels

__all__ = ["tuned_kernels"]
