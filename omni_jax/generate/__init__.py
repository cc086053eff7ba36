"""Chunked prefill, sampling and continuous batching, through the layers that train."""
