"""Paths that are local or in a bucket."""

import os
from collections.abc import Iterator
from pathlib import Path

from etils import epath


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)


def absolute_path(path: str | os.PathLike[str]) -> epath.Path:
    """A local path, or a gs:// one."""
    return epath.Path(path if in_bucket(path) else Path(path).expanduser().resolve())


def files_in(folder: epath.Path) -> Iterator[epath.Path]:
    """At any depth."""
    for path in sorted(folder.iterdir()):
        yield from files_in(path) if path.is_dir() else [path]


def same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Both are local and exist, and are one file, whatever links lead to it."""
    try:
        return Path(first).expanduser().samefile(Path(second).expanduser())
    except (OSError, RuntimeError):
        return False
