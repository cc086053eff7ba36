"""The CPU table: `PEER_PYTHON=... python -m benchmarks.cpu`."""
