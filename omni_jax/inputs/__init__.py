"""One chat to tokens, pixels and mel features, in NumPy."""
