"""Files of rows, behind one interface: scan once for the rows' places, then read any row by its place."""

import codecs
import functools
import json
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from omni_jax.cache import file_stamp
from omni_jax.errors import UserError

MAX_ROW_BYTES = 2**26
_OPEN_READERS = 64
_DECODER = json.JSONDecoder(
    parse_constant=lambda name: None if name == "NaN" else float(name)
)  # pandas' empty cell is NaN
_SPACE = re.compile(r"[ \t\r\n]*")


class Place(NamedTuple):
    number: int  # from 1
    offset: int = 0  # in bytes, where the container needs them
    size: int = 0
    line: int = 0


@dataclass(frozen=True)
class Container:
    path: Path
    download: Path | None = field(default=None, kw_only=True)  # the folder of the Hub dataset that it came with

    def scan(self) -> Iterator[Place]:
        raise NotImplementedError

    def read(self, place: Place) -> Any:
        """The row, as JSON values and bytes. One that cannot be read raises UserError."""
        raise NotImplementedError

    def describe(self, place: Place) -> str:
        return f"row {place.number}"


def require_small(size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise UserError(
            f"the row has {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}. Keep large media in files of their own"
        )


def parse_row(text: bytes) -> Any:
    require_small(len(text))
    try:
        return _DECODER.decode(text.decode("utf-8-sig"))
    except RecursionError:
        raise UserError("the row is nested too deeply") from None
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"not valid JSON in UTF-8: {cause}") from None


class JsonLines(Container):
    def scan(self) -> Iterator[Place]:
        with self.path.open("rb") as file:
            offset = 0
            pieces = iter(functools.partial(file.readline, MAX_ROW_BYTES), b"")  # a line may be larger than memory
            for number, text in enumerate(pieces, 1):
                size, is_row = len(text), bool(text.removeprefix(codecs.BOM_UTF8).strip())
                while not text.endswith(b"\n") and (text := next(pieces, b"")):
                    size, is_row = size + len(text), True
                if is_row:
                    yield Place(number, offset, size, number)
                offset += size

    def read(self, place: Place) -> Any:
        require_small(place.size)
        with self.path.open("rb", buffering=0) as file:
            file.seek(place.offset)
            return parse_row(file.read(place.size))

    def describe(self, place: Place) -> str:
        return f"line {place.line}"


class JsonValues(JsonLines):
    """An array of rows, or rows one after another, over any number of lines."""

    def scan(self) -> Iterator[Place]:
        with self.path.open(encoding="latin-1", newline="") as file:  # so that positions are byte offsets
            text = file.read()
        number, line, counted = 0, 1, 0
        try:
            for start, end in _value_spans(text):
                number, line, counted = number + 1, line + text.count("\n", counted, start), start
                yield Place(number, start, end - start, line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at column {error.colno}"
            raise UserError(f"{self.path}, line {error.lineno}: not valid JSON in UTF-8: {cause}") from None
        except RecursionError:
            raise UserError(f"{self.path}, row {number + 1}: the row is nested too deeply") from None
        except ValueError as error:  # a number of thousands of digits
            raise UserError(f"{self.path}, row {number + 1}: {error}") from None

    def describe(self, place: Place) -> str:
        return f"line {place.line}, row {place.number}"


def _value_spans(text: str) -> Iterator[tuple[int, int]]:
    def skip(at: int) -> int:
        space = _SPACE.match(text, at)
        assert space
        return space.end()

    decode = json.JSONDecoder().raw_decode
    at = skip(len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8.decode("latin-1")) else 0)
    closing = "]" if text.startswith("[", at) else ""
    at = skip(at + len(closing))
    while text[at : at + 1] != closing:
        _, end = decode(text, at)
        yield at, end
        at = skip(end)
        if closing and not text.startswith((",", closing), at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at = skip(at + text.startswith(",", at))
    if skip(at + len(closing)) < len(text):
        raise json.JSONDecodeError("Extra data", text, at + 1)


class ArrayRecords(Container):
    """Each record is a row of JSON."""

    def scan(self) -> Iterator[Place]:
        reader, _ = _record_reader(self.path, file_stamp(self.path))
        return map(Place, range(1, reader.num_records() + 1))

    def read(self, place: Place) -> Any:
        reader, lock = _record_reader(self.path, file_stamp(self.path))
        try:
            with lock:
                (record,) = reader.read([place.number - 1])
        except (RuntimeError, IndexError) as error:
            raise UserError(f"the record is damaged: {error}") from None
        return parse_row(record)


@functools.lru_cache(_OPEN_READERS)
def _record_reader(path: Path, stamp: tuple[int, ...]) -> tuple[Any, threading.Lock]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=2**15)
    if not reader.ok():
        raise UserError(f"{path} is not a whole ArrayRecord file.")
    return reader, threading.Lock()
