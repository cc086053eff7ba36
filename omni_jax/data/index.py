"""One pass over a file that finds every row's footprint, and its cache."""

import functools
import hashlib
import itertools
import json
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8
from tqdm import tqdm

from omni_jax.cache import cache_draft, cache_folder, file_stamp
from omni_jax.data.containers import Container, Place
from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.processor import Processor

_ROWS_AT_ONCE = 64  # each may hold its media

log = logging.getLogger(__name__)


class Problem(NamedTuple):
    place: Place
    cause: str
    is_chat: bool  # so its media files are known, and stamped


class Index(NamedTuple):
    places: Int[np.ndarray, "examples 4"]  # the fields of Place
    footprints: Int[np.ndarray, "examples 4"]  # the fields of Bucket
    problems: UInt8[np.ndarray, " bytes"]  # a line of JSON for each Problem
    media_paths: UInt8[np.ndarray, " bytes"]  # each ended by a zero byte
    media_stamps: Int[np.ndarray, "files 3"]  # size, and the times of the last changes
    media_marks: Int[np.ndarray, " examples"]  # each one's `media_mark`
    thinks: Bool[np.ndarray, " examples"]  # whether it learns reasoning
    unused: UInt8[np.ndarray, " bytes"]  # lines of JSON, each the name of a column that some row did not use
    digest: UInt8[np.ndarray, " bytes"]  # of the file

    def media_files(self) -> list[bytes]:
        return self.media_paths.tobytes().split(b"\0")[:-1]

    def unused_columns(self) -> list[str]:
        return [json.loads(line) for line in dict.fromkeys(self.unused.tobytes().splitlines())]

    def bad_rows(self) -> Iterator[Problem]:
        for place, cause, is_chat in map(json.loads, self.problems.tobytes().splitlines()):
            yield Problem(Place(*place), cause, is_chat)


@dataclass(frozen=True)
class RowReader:
    """How the rows of one file become examples."""

    container: Container
    finder: MediaFinder
    label: str  # sets this file's default ids apart from other files'
    processor: Processor
    limits: Limits
    need_targets: bool
    generation_prompt: bool
    ignore_fields: tuple[str, ...] = ()

    def default_id(self, place: Place) -> str | int:
        return f"{self.label}:{place.number}" if self.label else place.number

    def chat(self, place: Place) -> Chat:
        chat = Chat.from_json(self.container.read(place), self.finder, self.default_id(place), self.ignore_fields)
        return chat.as_prompt() if self.generation_prompt else chat

    def example(self, chat: Chat) -> Example:
        example = self.processor.prepare(chat, self.limits, generation_prompt=self.generation_prompt)
        if self.need_targets and not example.loss_mask.any():
            has_replies = any(message["role"] == "assistant" for message in chat.messages)
            cause = ": its replies are context, by their weight, their place or reasoning that the template drops"
            raise UserError(f"the chat has no assistant reply to learn from{cause * has_replies}")
        return example

    def blame(self, place: Place, cause: str) -> str:
        return f"{self.container.path}, {self.container.describe(place)}: {cause}"


@functools.cache
def _own_code() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))).digest()


def load_index(reader: RowReader) -> Index:
    """The cached index if nothing that it depends on has changed, else a new one."""
    path = reader.container.path
    settings = (reader.finder, reader.label, reader.limits, reader.need_targets, reader.generation_prompt)
    facts = (reader.container, file_stamp(path), reader.processor.fingerprint, settings, reader.ignore_fields)
    key = repr(facts).encode() + _own_code()
    cache = cache_folder("index") / f"{hashlib.sha256(key).hexdigest()}.npz"
    with ThreadPoolExecutor() as pool:
        if (index := _cached(cache)) and _still_holds(index, reader, pool):
            return index
        index = _build(reader, pool)
    try:
        with cache_draft(cache) as draft:
            np.savez(draft, **index._asdict())
    except OSError as error:
        log.warning("The index of %s is not cached: %s", path, error)
    return index


def _cached(path: Path) -> Index | None:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            return Index(**stored)
    except Exception:  # a damaged zip file fails in many ways, and its checksums catch the rest
        return None


def _still_holds(index: Index, reader: RowReader, pool: ThreadPoolExecutor) -> bool:
    if not np.array_equal(index.media_stamps, _stamps(index.media_files())):
        return False
    # A clip or an address that could not be found has no file to stamp.
    unread = (problem.place for problem in index.bad_rows() if not problem.is_chat)
    retried = (_read_chats(reader, places, pool) for places in itertools.batched(unread, _ROWS_AT_ONCE))
    return not any(isinstance(chat, Chat) for chats in retried for chat in chats)


def _stamps(paths: Sequence[bytes]) -> Int[np.ndarray, "files 3"]:
    stamps = np.full((len(paths), 3), -1, np.int64)
    for stamp, path in zip(stamps, paths, strict=True):
        with suppress(OSError):
            stamp[:] = file_stamp(path)
    return stamps


def media_files(chat: Chat) -> list[bytes]:
    """The paths of the files that hold a chat's media."""
    sources = (source for media in chat.media for source in media.sources)
    files = (source.archive if isinstance(source, Member) else source for source in sources)
    return [str(file).encode(errors="replace") for file in files if isinstance(file, Path)]


def media_mark(paths: Sequence[bytes]) -> int:
    """Changes when one of these files is written to."""
    return _mark(_stamps(paths))


def _mark(stamps: Int[np.ndarray, "files 3"]) -> int:
    return zlib.crc32(stamps[:, :2].tobytes())


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def cause_of(error: Exception) -> str:
    """Rows and media come from anywhere, so whatever fails on one makes only that row bad."""
    if isinstance(error, RecursionError):
        return "the row is nested too deeply"
    return str(error) if isinstance(error, UserError) else f"it cannot be read: {error!r:.300}"


def _build(reader: RowReader, pool: ThreadPoolExecutor) -> Index:
    path = reader.container.path
    digest = np.frombuffer(file_digest(path), np.uint8)
    parts = [_index_rows(reader, (), pool)._replace(digest=digest)]
    with tqdm(desc=f"Indexing {path.name}", unit=" rows", delay=2, disable=None) as progress:
        for places in itertools.batched(reader.container.scan(), _ROWS_AT_ONCE):
            parts.append(_index_rows(reader, places, pool))
            progress.update(len(places))
    return Index(*map(np.concatenate, zip(*parts, strict=True)))


def _read_chats(reader: RowReader, places: Sequence[Place], pool: ThreadPoolExecutor) -> list[Chat | str]:
    """Each row's chat, or why it has none."""

    def read(place: Place) -> Chat | str:
        try:
            return reader.chat(place)
        except OSError:  # of the file, not of the row
            raise
        except Exception as error:
            return cause_of(error)

    return list(pool.map(read, places) if reader.finder.fetch_urls else map(read, places))


def _index_rows(reader: RowReader, places: Sequence[Place], pool: ThreadPoolExecutor) -> Index:
    read = dict(zip(places, _read_chats(reader, places, pool), strict=True))
    chats = {place: chat for place, chat in read.items() if isinstance(chat, Chat)}
    problems = [Problem(place, cause, is_chat=False) for place, cause in read.items() if isinstance(cause, str)]
    files = {place: media_files(chat) for place, chat in chats.items() if chat.media}
    # Before the headers are read, so that a change meanwhile is noticed next time.
    stamps = {place: _stamps(paths) for place, paths in files.items()}

    def footprint(place: Place) -> tuple[int, ...] | None:
        try:
            size = reader.example(chats[place]).footprint
        except Exception as error:
            problems.append(Problem(place, cause_of(error), is_chat=True))
            return None
        return size.tokens, size.patches, size.audio_frames, size.video

    # Threads overlap the reading of media. On text alone they would only contend for the interpreter.
    pending = {place: pool.submit(footprint, place) for place, chat in chats.items() if chat.media}
    sizes = {place: pending[place].result() if place in pending else footprint(place) for place in chats}
    good = [place for place, size in sizes.items() if size]
    return Index(
        places=np.array(good, np.int64).reshape(-1, 4),
        footprints=np.array([sizes[place] for place in good], np.int32).reshape(-1, 4),
        problems=_as_lines(sorted(problems)),
        media_paths=np.frombuffer(b"".join(path + b"\0" for paths in files.values() for path in paths), np.uint8),
        media_stamps=np.concatenate([_stamps(()), *stamps.values()]),
        media_marks=np.array([_mark(stamps[place]) if place in stamps else 0 for place in good], np.uint32),
        thinks=np.array([chats[place].thinks for place in good], np.bool_),
        unused=_as_lines(dict.fromkeys(name for chat in chats.values() for name in chat.unused)),
        digest=np.empty(0, np.uint8),
    )


def _as_lines(values: Iterable[object]) -> UInt8[np.ndarray, " bytes"]:
    return np.frombuffer("".join(json.dumps(value) + "\n" for value in values).encode(), np.uint8)
