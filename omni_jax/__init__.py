"""Nemotron 3 Nano Omni in JAX."""
