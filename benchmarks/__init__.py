"""Measurements, beside the peers. None runs in a test."""
