"""Files inside an uncompressed tar, read where they lie."""

import functools
import io
import os
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from omni_jax.cache import file_stamp
from omni_jax.errors import UserError

_MOST_LINKS = 8  # in a chain, which may be a loop


@dataclass(frozen=True)
class Member:
    archive: Path
    name: str
    header: int  # byte offsets
    start: int
    size: int
    broken_link: str = ""

    def __str__(self) -> str:
        return f"{self.name} in {self.archive}"

    def open(self) -> IO[bytes]:
        if self.broken_link:
            raise UserError(f"{self} is a link to {self.broken_link}, which is not a file in the tar")
        return io.BufferedReader(_Window(self))


class _Window(io.RawIOBase):
    def __init__(self, member: Member) -> None:
        self._member, self._position = member, 0

    def __repr__(self) -> str:
        return repr(self._member.name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._member.size)[whence])
        return self._position

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        with self._member.archive.open("rb", buffering=0) as file:
            file.seek(self._member.start + self._position)
            count = file.readinto(memoryview(buffer)[: max(0, self._member.size - self._position)])
        self._position += count
        return count


def members(archive: Path, offset: int = 0) -> Iterator[Member]:
    """The files and links from the header at `offset` on, without hidden ones such as macOS adds."""
    for entry in _entries(archive, offset):
        if not entry.name.rpartition("/")[2].startswith("."):
            name, file = entry.name.removeprefix("./"), _linked_file(archive, entry)
            if file:
                yield Member(archive, name, entry.offset, file.offset_data, file.size)
            else:
                yield Member(archive, name, entry.offset, 0, 0, entry.linkname)


def _linked_file(archive: Path, entry: tarfile.TarInfo | None) -> tarfile.TarInfo | None:
    """tar stores a file's second name as a link. Only links within the archive are followed."""
    for _ in range(_MOST_LINKS):
        if entry is None or entry.isfile():
            return entry
        target = posixpath.join(posixpath.dirname(entry.name) if entry.issym() else "", entry.linkname)
        entry = _by_name(archive, file_stamp(archive)).get(posixpath.normpath(target))
    return None


@functools.lru_cache(64)
def _by_name(archive: Path, stamp: tuple[int, ...]) -> dict[str, tarfile.TarInfo]:
    return {posixpath.normpath(entry.name): entry for entry in _entries(archive, 0)}


def _entries(archive: Path, offset: int) -> Iterator[tarfile.TarInfo]:
    try:
        with archive.open("rb") as file:
            file.seek(offset)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                yield from (entry for entry in tar if entry.isfile() or entry.islnk() or entry.issym())
                file.seek(tar.offset)  # tarfile takes a damaged or missing header for the end
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise UserError(f"{archive} is not a whole, uncompressed tar file: {error}") from None
