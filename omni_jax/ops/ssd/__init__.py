"""Mamba-2's selective scan: one function, with a recurrence, an XLA form and Pallas kernels behind it."""

from omni_jax.ops.ssd.scan import selective_scan, supports

__all__ = ["selective_scan", "supports"]
