"""The folder for what can be made again: compiled programs, indexes, unpacked tables and downloads."""

import functools
import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "omni_jax" / name


@contextmanager
def cache_draft(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` once whole. Several hosts may do this at once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_stem(f"{target.stem}.{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def code_digest(folder: Path) -> str:
    """Of the modules in a folder of this package, so that what they made is not kept once they change."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).hexdigest()


def file_stamp(path: Path | bytes) -> tuple[int, int, int]:
    """A file's size, and the times of its last changes."""
    status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
