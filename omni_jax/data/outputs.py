"""What this package's own commands write. In a folder of data, that is not data."""

import json
from pathlib import Path

from omni_jax.inputs.layouts import LAYOUT_KEYS

_RECORD = "run.json"
_IN_A_RUN = (_RECORD, "metrics.jsonl", "checkpoints", "inherited", "damaged", "tensorboard")
_HEAD_BYTES = 2**24  # a line of `score` has three numbers for each token
# Of `generate` and `score`, of a run's metrics, and of `plan`.
_RESULT_KEYS = ({"id", "token_ids", "logprobs"}, {"step", "loss", "grad_norm"}, {"peak_bytes_per_device"})


def is_output(path: Path, below: Path) -> bool:
    """Whether a file that was found in the folder `below` is a result, or part of a run or an exported model."""
    for place in (path, *path.parents[: len(path.parts) - len(below.parts) - 1]):
        if place.name in _IN_A_RUN and "base_fingerprint" in _first_keys(place.with_name(_RECORD)):
            return True
    if path.suffix == ".json" and path.parent != below and _is_model(path.parent):
        return True
    keys = _first_keys(path) if path.suffix in (".json", ".jsonl", ".ndjson") else set()
    return any(keys >= result for result in _RESULT_KEYS) and not keys & LAYOUT_KEYS


def _is_model(folder: Path) -> bool:
    is_described = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return is_described and any(folder.glob("*.safetensors"))


def _first_keys(path: Path) -> set[str]:
    """Of the object that a file starts with."""
    try:
        with path.open("rb") as file:
            head = file.readline(_HEAD_BYTES)
            head += file.read(_HEAD_BYTES) if head.strip() == b"{" else b""
        first = json.loads(head) if head.startswith(b"{") else {}
    except (OSError, ValueError, RecursionError):
        return set()
    return set(first)
