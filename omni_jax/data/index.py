"""One pass over a file that finds every row's footprint, and its cache."""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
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
    digest: UInt8[np.ndarray, " bytes"]  # of the file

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

    def default_id(self, place: Place) -> str | int:
        return f"{self.label}:{place.number}" if self.label else place.number

    def chat(self, place: Place) -> Chat:
        chat = Chat.from_json(self.container.read(place), self.finder, self.default_id(place))
        return chat.as_prompt() if self.generation_prompt else chat

    def example(self, chat: Chat) -> Example:
        example = self.processor.prepare(chat, self.limits, generation_prompt=self.generation_prompt)
        if self.need_targets and not example.loss_mask.any():
            raise UserError("the chat has no assistant reply to learn from")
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
    key = repr((reader.container, file_stamp(path), reader.processor.fingerprint, settings)).encode() + _own_code()
    cache = cache_folder("index") / f"{hashlib.sha256(key).hexdigest()}.npz"
    with ThreadPoolExecutor() as pool:
        if cache.exists():
            with np.load(cache, allow_pickle=False) as stored:
                index = Index(**stored)
            if _still_holds(index, reader, pool):
                return index
        index = _build(reader, pool)
    try:
        with cache_draft(cache) as draft:
            np.savez(draft, **index._asdict())
    except OSError as error:
        log.warning("The index of %s is not cached: %s", path, error)
    return index


def _still_holds(index: Index, reader: RowReader, pool: ThreadPoolExecutor) -> bool:
    if not np.array_equal(index.media_stamps, _stamps(index.media_paths.tobytes().split(b"\0")[:-1])):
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


def _build(reader: RowReader, pool: ThreadPoolExecutor) -> Index:
    path = reader.container.path
    with path.open("rb") as file:
        digest = np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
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
        except UserError as error:
            return str(error)

    return list(pool.map(read, places) if reader.finder.fetch_urls else map(read, places))


def _index_rows(reader: RowReader, places: Sequence[Place], pool: ThreadPoolExecutor) -> Index:
    read = dict(zip(places, _read_chats(reader, places, pool), strict=True))
    chats = {place: chat for place, chat in read.items() if isinstance(chat, Chat)}
    problems = [Problem(place, cause, is_chat=False) for place, cause in read.items() if isinstance(cause, str)]
    sources = [media.source for chat in chats.values() for media in chat.media]
    files = [source.archive if isinstance(source, Member) else source for source in sources]
    paths = [str(file).encode(errors="replace") for file in files if isinstance(file, Path)]
    stamps = _stamps(paths)  # before the headers are read, so that a change meanwhile is noticed next time

    def footprint(place: Place) -> tuple[int, ...] | None:
        try:
            size = reader.example(chats[place]).footprint
        except UserError as error:
            problems.append(Problem(place, str(error), is_chat=True))
            return None
        return size.tokens, size.patches, size.audio_frames, size.video

    # Threads overlap the reading of media. On text alone they would only contend for the interpreter.
    pending = {place: pool.submit(footprint, place) for place, chat in chats.items() if chat.media}
    sizes = {place: pending[place].result() if place in pending else footprint(place) for place in chats}
    good = [place for place, size in sizes.items() if size]
    return Index(
        places=np.array(good, np.int64).reshape(-1, 4),
        footprints=np.array([sizes[place] for place in good], np.int32).reshape(-1, 4),
        problems=np.frombuffer("".join(json.dumps(problem) + "\n" for problem in sorted(problems)).encode(), np.uint8),
        media_paths=np.frombuffer(b"".join(path + b"\0" for path in paths), np.uint8),
        media_stamps=stamps,
        digest=np.empty(0, np.uint8),
    )
