"""The chats of one or more files, read as examples by index."""

import bisect
import collections
import functools
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from omni_jax.batch import Bucket
from omni_jax.data.containers import Place
from omni_jax.data.index import RowReader, load_index
from omni_jax.data.mixture import Ingredient, read_mixture
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.processor import Processor

_BAD_ROWS_SHOWN = 10


class Share(NamedTuple):
    """One source of a weighted mixture."""

    name: str
    examples: range
    weight: float  # they sum to 1


class Dataset:
    """The good rows of its files, in order. Only their places and footprints are held in memory."""

    def __init__(self, path: Path, ingredients: Sequence[Ingredient], readers: Sequence[RowReader]) -> None:
        """`readers` has one entry for each of the ingredients' containers."""
        self.path, self.config, self._readers = path, readers[0].processor.config, readers
        places, footprints, skipped, content = [], [], list[str](), hashlib.sha256()
        for reader in readers:
            try:
                index = load_index(reader)
            except OSError as error:
                raise UserError(f"Cannot read {reader.container.path}: {error.strerror}.") from None
            places.append(index.places)
            footprints.append(index.footprints)
            skipped += (reader.blame(problem.place, problem.cause) for problem in index.bad_rows())
            content.update(index.digest.tobytes() + index.media_stamps[:, 0].tobytes())
        self._places, self._starts = np.concatenate(places), [0, *itertools.accumulate(map(len, places))]
        self.footprints: Int[np.ndarray, "examples 4"] = np.concatenate(footprints)  # the fields of Bucket
        self.skipped = tuple(skipped)
        self.shares = self._shares(ingredients)  # empty unless weights were given
        content.update(repr([len(self), *(share[1:] for share in self.shares)]).encode())
        self.fingerprint = content.hexdigest()  # of the rows, their media's sizes and the weights; no path or time

    def _shares(self, ingredients: Sequence[Ingredient]) -> tuple[Share, ...]:
        files = itertools.accumulate((len(ingredient.containers) for ingredient in ingredients), initial=0)
        total = sum(ingredient.weight or 0 for ingredient in ingredients)
        return tuple(
            Share(ingredient.name, range(self._starts[first], self._starts[end]), ingredient.weight / total)
            for ingredient, (first, end) in zip(ingredients, itertools.pairwise(files), strict=True)
            if ingredient.weight
        )

    def __len__(self) -> int:
        return len(self._places)

    def _locate(self, index: int) -> tuple[RowReader, Place]:
        place = Place(*self._places[index].tolist())
        return self._readers[bisect.bisect_right(self._starts, index % len(self)) - 1], place

    def chat(self, index: int) -> Chat:
        reader, place = self._locate(index)
        return reader.chat(place)

    def __getitem__(self, index: int) -> Example:
        reader, place = self._locate(index)
        try:
            example = reader.example(reader.chat(place))
        except (UserError, OSError) as error:
            raise UserError(reader.blame(place, str(error))) from None
        if example.footprint != Bucket(*self.footprints[index].tolist()):
            raise UserError(reader.blame(place, "the row or its media changed after the file was indexed"))
        return example

    def blank(self, index: int) -> Example:
        """A stand-in of the same length, with the default id, for an example that can no longer be read."""
        (reader, place), tokens = self._locate(index), self.footprints[index, 0]
        return Example(reader.default_id(place), np.zeros(tokens, np.int32), np.zeros(tokens, np.bool_))

    def blame(self, index: int, cause: str) -> str:
        """A message that names an example's file and line."""
        reader, place = self._locate(index)
        return reader.blame(place, cause)


def _labels(paths: Sequence[Path]) -> list[str]:
    """A different short name for each file. A single one needs none."""
    if len(paths) == 1:
        return [""]
    root, labels, seen = os.path.commonpath([path.parent for path in paths]), [], collections.Counter[Path]()
    for path in paths:
        seen[path] += 1
        labels.append(f"{path.relative_to(root)}{f'#{seen[path]}' if seen[path] > 1 else ''}")
    return labels


def open_dataset(
    data: str | Path,
    processor: Processor,
    limits: Limits,
    *,
    skip_bad_rows: bool = False,
    need_targets: bool = True,
    generation_prompt: bool = False,
    media_dir: Path | None = None,
    fetch_urls: bool = False,
    usual_split: str = "train",
) -> Dataset:
    """Index what `--data` names. With `need_targets`, a row with nothing to learn from is bad."""
    ingredients = read_mixture(str(data), media_dir, usual_split)
    finder = functools.cache(lambda folder: MediaFinder(folder, fetch_urls))  # shards share its listings
    files = [(file, finder(part.media_dir or file.path.parent)) for part in ingredients for file in part.containers]
    readers = [
        RowReader(*file, label, processor, limits, need_targets, generation_prompt)
        for file, label in zip(files, _labels([container.path for container, _ in files]), strict=True)
    ]
    dataset = Dataset(Path(data), ingredients, readers)
    bad, empty = dataset.skipped, [share.name for share in dataset.shares if not share.examples]
    usable = len(dataset) and not empty
    if bad and not (skip_bad_rows and usable):
        lines = [f"{data} has {len(bad)} bad row{'s' * (len(bad) > 1)} of {len(bad) + len(dataset)}:"]
        lines += [f"  {message}" for message in bad[:_BAD_ROWS_SHOWN]]
        if len(bad) > _BAD_ROWS_SHOWN:
            lines.append(f"  and {len(bad) - _BAD_ROWS_SHOWN} more")
        lines += [f"That leaves no row of {name}." for name in empty]
        if usable:
            lines.append("Fix them, or drop them with --skip_bad_rows true.")
        raise UserError("\n".join(lines))
    if not usable:
        raise UserError(f"{empty[0] if empty else data} has no rows.")
    return dataset
