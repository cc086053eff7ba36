"""A JSONL file of chats, read as examples by index."""

import hashlib
import json
from pathlib import Path

import numpy as np
from jaxtyping import Int

from omni_jax.batch import Bucket
from omni_jax.data.index import Line, RowReader, load_index
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.processor import Processor

_BAD_ROWS_SHOWN = 10


class Dataset:
    """The good rows of a file, in order. Only their places and footprints are held in memory."""

    def __init__(self, reader: RowReader) -> None:
        self.path, self.config, self._reader = reader.path, reader.processor.config, reader
        try:
            with self.path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None
        index = load_index(reader, content.hexdigest())
        self._places = index.places
        self.footprints: Int[np.ndarray, "examples 4"] = index.footprints  # tokens, patches, audio frames, video
        problems = map(json.loads, index.problems.tobytes().splitlines())
        self.skipped = tuple(self._message(number, cause) for number, cause in problems)
        content.update(index.media_stamps[:, 0].tobytes())
        self.fingerprint = content.hexdigest()  # of the rows and their media's sizes; no path or time is in it

    def __len__(self) -> int:
        return len(self._places)

    def chat(self, index: int) -> Chat:
        number, offset = self._places[index].tolist()
        with self.path.open("rb") as file:
            file.seek(offset)
            return self._reader.chat(Line(number, offset, file.readline()))

    def __getitem__(self, index: int) -> Example:
        try:
            example = self._reader.example(self.chat(index))
        except (UserError, OSError) as error:
            raise UserError(self.blame(index, str(error))) from None
        if example.footprint != Bucket(*self.footprints[index].tolist()):
            raise UserError(self.blame(index, "the row or its media changed after the file was indexed"))
        return example

    def blank(self, index: int) -> Example:
        """A stand-in of the same length for an example that can no longer be read. Its id is the line number."""
        tokens = self.footprints[index, 0]
        return Example(int(self._places[index, 0]), np.zeros(tokens, np.int32), np.zeros(tokens, np.bool_))

    def blame(self, index: int, cause: str) -> str:
        """A message that names an example's file and line."""
        return self._message(self._places[index, 0], cause)

    def _message(self, line_number: int, cause: str) -> str:
        return f"{self.path}, line {line_number}: {cause}"


def open_dataset(
    path: Path,
    processor: Processor,
    limits: Limits,
    *,
    skip_bad_rows: bool = False,
    need_targets: bool = True,
    generation_prompt: bool = False,
) -> Dataset:
    """Index a JSONL file of `messages`. With `need_targets`, a row with nothing to learn from is bad."""
    dataset = Dataset(RowReader(path.absolute(), processor, limits, need_targets, generation_prompt))
    bad = dataset.skipped
    if bad and not (skip_bad_rows and len(dataset)):
        lines = [f"{path} has {len(bad)} bad row{'s' * (len(bad) > 1)} of {len(bad) + len(dataset)}:"]
        lines += [f"  {message}" for message in bad[:_BAD_ROWS_SHOWN]]
        if len(bad) > _BAD_ROWS_SHOWN:
            lines.append(f"  and {len(bad) - _BAD_ROWS_SHOWN} more")
        if len(dataset):
            lines.append("Fix them, or drop them with --skip_bad_rows true.")
        raise UserError("\n".join(lines))
    if not len(dataset):
        raise UserError(f"{path} has no rows.")
    return dataset
