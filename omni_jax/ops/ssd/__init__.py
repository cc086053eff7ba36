"""Mamba-2's selective scan: one function, with a recurrence, an XLA form and Pallas kernels behind it."""

from omni_jax.ops.ssd.scan import KERNELS, candidates, selective_scan, supports

__all__ = ["KERNELS", "candidates", "selective_scan", "supports"]
