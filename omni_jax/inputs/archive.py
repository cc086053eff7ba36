"""Files inside an uncompressed tar, read where they lie."""

import io
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from omni_jax.errors import UserError


@dataclass(frozen=True)
class Member:
    archive: Path
    name: str
    header: int  # byte offsets
    start: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} in {self.archive}"

    def open(self) -> IO[bytes]:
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
    """The regular files from the header at `offset` on, without hidden ones such as macOS adds."""
    try:
        with archive.open("rb") as file:
            file.seek(offset)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for entry in tar:
                    if entry.isfile() and not entry.name.rpartition("/")[2].startswith("."):
                        yield Member(
                            archive, entry.name.removeprefix("./"), entry.offset, entry.offset_data, entry.size
                        )
                file.seek(tar.offset)  # tarfile takes a damaged or missing header for the end
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise UserError(f"{archive} is not a whole, uncompressed tar file: {error}") from None
