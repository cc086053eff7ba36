"""Checkpoints in the released layout: names, reading and writing."""
