"""One chat to tokens, pixels and mel features, in NumPy."""

import os

# On import, transformers otherwise warns that torch is missing. Nothing here needs it.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
