"""One pass over a JSONL file that finds every row's footprint, and its cache."""

import codecs
import hashlib
import itertools
import json
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from tqdm import tqdm

from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.processor import Processor

_LINES_AT_ONCE = 4096

log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    offset: int
    text: bytes


class Index(NamedTuple):
    places: Int[np.ndarray, "examples 2"]  # line number, byte offset
    footprints: Int[np.ndarray, "examples 4"]  # the fields of Bucket
    problems: UInt8[np.ndarray, " bytes"]  # a line of JSON for each bad row: [line number, cause]
    media_paths: UInt8[np.ndarray, " bytes"]  # each ended by a zero byte
    media_stamps: Int[np.ndarray, "files 3"]  # size, and the times of the last changes


@dataclass(frozen=True)
class RowReader:
    """How the lines of one file become examples."""

    path: Path
    processor: Processor
    limits: Limits
    need_targets: bool
    generation_prompt: bool

    def chat(self, line: Line) -> Chat:
        try:
            row = json.loads(line.text.decode())
        except ValueError as error:
            raise UserError(f"not valid JSON: {error}") from None
        return Chat.from_json(row, self.path.parent, default_id=line.number)

    def example(self, chat: Chat) -> Example:
        example = self.processor.prepare(chat, self.limits, generation_prompt=self.generation_prompt)
        if self.need_targets and not example.loss_mask.any():
            raise UserError("the chat has no assistant reply to learn from")
        return example


def load_index(reader: RowReader, content_digest: str) -> Index:
    """The cached index if nothing that it depends on has changed, else a new one."""
    settings = (reader.path.parent, reader.limits, reader.need_targets, reader.generation_prompt)
    key = repr((content_digest, reader.processor.fingerprint, settings)).encode() + Path(__file__).read_bytes()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "omni_jax" / "index"
    cache = folder / f"{hashlib.sha256(key).hexdigest()}.npz"
    if cache.exists():
        with np.load(cache, allow_pickle=False) as stored:
            index = Index(**stored)
        if np.array_equal(index.media_stamps, _stamps(index.media_paths.tobytes().split(b"\0")[:-1])):
            return index

    index = _build(reader)
    partial = cache.with_suffix(f".{uuid.uuid4().hex}.npz")  # several hosts may write at once
    try:
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **index._asdict())
        partial.replace(cache)
    except OSError as error:
        log.warning("The index of %s is not cached: %s", reader.path, error)
    return index


def _stamps(paths: Sequence[bytes]) -> Int[np.ndarray, "files 3"]:
    stamps = np.full((len(paths), 3), -1, np.int64)
    for stamp, path in zip(stamps, paths, strict=True):
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
        except OSError:
            continue
        stamp[:] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def _lines(path: Path) -> Iterator[Line]:
    with path.open("rb") as file:
        offset = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
        for number, text in enumerate(file, 1):
            if not text.isspace():
                yield Line(number, offset, text)
            offset += len(text)


def _build(reader: RowReader) -> Index:
    parts = [_index_lines(reader, (), None)]
    with (
        ThreadPoolExecutor() as pool,
        tqdm(desc=f"Indexing {reader.path.name}", unit=" rows", delay=2, disable=None) as progress,
    ):
        for lines in itertools.batched(_lines(reader.path), _LINES_AT_ONCE):
            parts.append(_index_lines(reader, lines, pool))
            progress.update(len(lines))
    return Index(*map(np.concatenate, zip(*parts, strict=True)))


def _index_lines(reader: RowReader, lines: Sequence[Line], pool: ThreadPoolExecutor | None) -> Index:
    chats, causes = {}, {}
    for line in lines:
        try:
            chats[line] = reader.chat(line)
        except UserError as error:
            causes[line] = str(error)
    sources = [media.source for chat in chats.values() for media in chat.media]
    paths = [str(source).encode(errors="replace") for source in sources if isinstance(source, Path)]
    stamps = _stamps(paths)  # before the headers are read, so that a change meanwhile is noticed next time

    def footprint(line: Line) -> tuple[int, ...] | None:
        try:
            size = reader.example(chats[line]).footprint
        except UserError as error:
            causes[line] = str(error)
            return None
        return size.tokens, size.patches, size.audio_frames, size.video

    # Threads overlap the reading of media. On text alone they would only contend for the interpreter.
    pending = {line: pool.submit(footprint, line) for line, chat in chats.items() if pool and chat.media}
    sizes = {line: pending[line].result() if line in pending else footprint(line) for line in chats}
    good = [line for line, size in sizes.items() if size]
    problems = "".join(json.dumps([line.number, causes[line]]) + "\n" for line in sorted(causes))
    return Index(
        places=np.array([(line.number, line.offset) for line in good], np.int64).reshape(-1, 2),
        footprints=np.array([sizes[line] for line in good], np.int32).reshape(-1, 4),
        problems=np.frombuffer(problems.encode(), np.uint8),
        media_paths=np.frombuffer(b"".join(path + b"\0" for path in paths), np.uint8),
        media_stamps=stamps,
    )
