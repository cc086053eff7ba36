"""The finished rows of a job whose output is not yet whole, kept so that the job can go on from them.

OUTPUT.partial has their lines, in the order that they were finished. A hidden journal beside it has a line that names
the job, and then a line for each row: its index, and the size and checksum of its text.
"""

import itertools
import json
import logging
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from etils import epath

from omni_jax.config import Json
from omni_jax.paths import in_bucket

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_SEARCHED_DRAFTS = 20  # of those that were set aside
_UPLOAD_SECONDS = 60
_WORK_TO_UPLOAD = 10  # at least this much time passes between uploads as the last one took


class _Stretch(NamedTuple):
    offset: int
    size: int


class _Files(NamedTuple):
    text: epath.Path
    journal: epath.Path

    @classmethod
    def beside(cls, output: epath.Path, number: int = 0) -> Self:
        """Drafts that were set aside count from 1."""
        name = f"{output.name}.{number}" if number else output.name
        return cls(output.with_name(f"{name}.partial"), output.with_name(f".{name}.journal"))

    def job(self) -> Json:
        """Empty if a file is missing or the journal is damaged."""
        with suppress(FileNotFoundError, ValueError, TypeError), self.journal.open("rb") as journal:
            if self.text.exists() and (header := journal.readline()).endswith(b"\n"):
                return dict(json.loads(header))
        return {}

    def move_to(self, places: Self) -> None:
        for file, place in zip(self, places, strict=True):
            if file.exists():
                file.replace(place)


def _take_up(output: epath.Path, job: Json) -> bool:
    """Whether `job` has a draft, which is then in its place. Another job's is set aside, in case that job returns."""
    files = _Files.beside(output)
    if (found := files.job()) == job:
        return True
    if files.text.exists() and files.text.stat().length:
        numbered = (_Files.beside(output, number) for number in itertools.count(1))
        files.move_to(aside := next(place for place in numbered if not place.text.exists()))
        changed = ", ".join(name for name in job if found.get(name) != job[name])
        cause = f"is of a job that differs in {changed}" if found else "has no journal"
        log.warning("%s %s. It is now %s.", files.text, cause, aside.text)
    for earlier in (_Files.beside(output, number) for number in range(1, _SEARCHED_DRAFTS + 1)):
        if earlier.job() == job:
            earlier.move_to(files)
            return True
    return False


def _copy(source: epath.Path | Path, target: epath.Path | Path) -> None:
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing)


class Draft:
    """Open it under the output's claim. Objects in a bucket cannot be appended to, so local copies are uploaded."""

    def __init__(self, output: epath.Path, job: Json) -> None:
        """`job` is all that decides the results. Another job's rows are set aside, not mixed in."""
        self.rows: dict[int, _Stretch] = {}
        self._output, self._exits = output, ExitStack()
        self._files = _Files.beside(output)
        header = json.dumps({"format_version": _FORMAT_VERSION, **job}).encode() + b"\n"
        goes_on = _take_up(output, json.loads(header))
        folder = Path(self._exits.enter_context(tempfile.TemporaryDirectory()) if in_bucket(output) else output.parent)
        self._copies = [folder / file.name for file in self._files]
        if in_bucket(output) and goes_on:
            for file, copy in zip(self._files, self._copies, strict=True):
                _copy(file, copy)
        if not goes_on:
            self._copies[1].write_bytes(header)
        self._text, self._journal = (self._exits.enter_context(copy.open("a+b")) for copy in self._copies)
        self._keep_whole_rows()
        self._next_upload = time.monotonic() + _UPLOAD_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._exits:
            if kind and self.rows:
                self._upload()
                return
        for file in self._files:
            file.unlink(missing_ok=True)

    def _keep_whole_rows(self) -> None:
        """A kill may have cut either file short, and a crash may have left NUL bytes."""
        self._text.seek(0)
        self._journal.seek(0)
        text_end, journal_end = 0, len(self._journal.readline())
        for line in self._journal:
            try:
                index, size, checksum = map(int, line.split())
            except ValueError:
                break
            if not line.endswith(b"\n") or zlib.crc32(self._text.read(size)) != checksum:
                break
            self.rows[index] = _Stretch(text_end, size)
            text_end, journal_end = text_end + size, journal_end + len(line)
        for file, end in ((self._text, text_end), (self._journal, journal_end)):
            file.truncate(end)
            file.seek(end)

    def add(self, index: int, text: bytes) -> None:
        offset = self._text.tell()
        self._text.write(text)
        self._text.flush()
        self._journal.write(b"%d %d %d\n" % (index, len(text), zlib.crc32(text)))
        self._journal.flush()
        self.rows[index] = _Stretch(offset, len(text))
        if time.monotonic() > self._next_upload:
            self._upload()

    def in_order(self) -> Iterator[bytes]:
        for _, (offset, size) in sorted(self.rows.items()):
            self._text.seek(offset)
            yield self._text.read(size)

    def _upload(self) -> None:
        started = time.monotonic()
        if in_bucket(self._output):
            for copy, file in zip(self._copies, self._files, strict=True):
                _copy(copy, file)
        self._next_upload = time.monotonic() + max(_UPLOAD_SECONDS, _WORK_TO_UPLOAD * (time.monotonic() - started))
