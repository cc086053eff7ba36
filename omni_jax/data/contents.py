"""A small record of what a dataset's files hold, which says which of them changed. It holds no path and no time."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from omni_jax.cache import cache_draft, cache_folder

_GROUPS = 256  # of files, each with one digest
_DIGITS = 12  # of a group's digest
_READ_BYTES = 2**32  # of all media together, unless there are so many that each gets only the least
_LEAST_BYTES = 2**14  # of one file
_STRETCHES = 4  # of a file that is not read whole, from its start to its end
_BLOCK_BYTES = 2**20


def _groups(count: int) -> list[range]:
    groups = min(count, _GROUPS)
    return [range(count * at // groups, count * (at + 1) // groups) for at in range(groups)]


def summary(digests: Sequence[bytes]) -> str:
    """The digests of groups of neighbouring files, one after another."""
    joined = (b"".join(digests[group.start : group.stop]) for group in _groups(len(digests)))
    return "".join(hashlib.sha256(group).hexdigest()[:_DIGITS] for group in joined)


def changed_files(paths: Sequence[bytes] | Sequence[Path], now: str, before: str) -> list[str]:
    """In words, from two summaries of as many files."""
    changes = []
    for at, group in enumerate(_groups(len(paths))):
        if now[at * _DIGITS : (at + 1) * _DIGITS] != before[at * _DIGITS : (at + 1) * _DIGITS]:
            first, last = os.fsdecode(paths[group[0]]), os.fsdecode(paths[group[-1]])
            changes.append(first if len(group) == 1 else f"one of the {len(group):,} files from {first} to {last}")
    return changes


def media_summary(paths: Sequence[bytes], stamps: Int[np.ndarray, "files 3"]) -> str:
    """Kept in the cache for as long as the files' stamps hold."""
    key = hashlib.sha256(b"\0".join(paths) + stamps.tobytes()).hexdigest()
    cache = cache_folder("contents") / f"{key}.txt"
    with suppress(OSError, ValueError):
        if len(bytes.fromhex(stored := cache.read_text())) * 2 == len(_groups(len(paths))) * _DIGITS:
            return stored
    allowance = _allowance(stamps[:, 0])

    def digests(group: range) -> list[bytes]:
        return [_digest(paths[at], allowance) for at in group]

    with ThreadPoolExecutor() as pool:
        groups = _groups(len(paths))
        done = tqdm(pool.map(digests, groups), "Fingerprinting media", len(groups), delay=2, disable=None)
        found = summary([digest for group in done for digest in group])
    with suppress(OSError), cache_draft(cache) as draft:
        draft.write_text(found)
    return found


def _allowance(sizes: Int[np.ndarray, " files"]) -> int:
    """The most bytes to read of one file."""
    allowance = _READ_BYTES
    while allowance > _LEAST_BYTES and np.minimum(sizes, allowance).sum() > _READ_BYTES:
        allowance //= 2
    return allowance


def _digest(path: bytes, allowance: int) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (a Path for each of a million files is slow)
        return bytes(8)
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        digest.update(str(size).encode())
        length = size if size <= allowance else allowance // _STRETCHES
        for start in (
            [0] if size <= allowance else [(size - length) * at // (_STRETCHES - 1) for at in range(_STRETCHES)]
        ):
            file.seek(start)
            for done in range(0, length, _BLOCK_BYTES):
                digest.update(file.read(min(_BLOCK_BYTES, length - done)))
    return digest.digest()[:8]
