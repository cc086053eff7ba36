"""Keeps each choice on this host's disk, under a name made from all that could change it."""

import hashlib
import importlib.metadata
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from omni_jax.cache import cache_draft, cache_folder
from omni_jax.ops.tuning.cases import Case

log = logging.getLogger(__name__)

_OPS = Path(__file__).parents[1]


class Choice(NamedTuple):
    kernel: str
    faults: dict[str, str]  # why each candidate that failed did


def choice_file(op: str, candidates: Sequence[str], cases: Sequence[Case]) -> Path:
    device = jax.local_devices()[0]
    facts = [
        device.device_kind,
        device.client.platform_version,  # of CUDA or libtpu
        *map(importlib.metadata.version, ("jax", "jaxlib", "tokamax")),
        *map(os.environ.get, ("XLA_FLAGS", "LIBTPU_INIT_ARGS")),
        *(source.read_bytes() for source in sorted(_OPS.rglob("*.py"))),
        *candidates,
        *cases,
    ]
    return cache_folder("kernels") / f"{op}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


def read_choice(file: Path, candidates: Sequence[str]) -> Choice | None:
    """None if the file is missing or damaged."""
    try:
        choice = Choice(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return choice if choice.kernel in candidates and isinstance(choice.faults, dict) else None


def write_choice(file: Path, choice: Choice) -> None:
    try:
        with cache_draft(file) as draft:
            draft.write_text(json.dumps(choice._asdict(), indent=1))
    except OSError as error:
        log.warning("Cannot keep the choice of kernels, so the next start times them again: %s", error)
