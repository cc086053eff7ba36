"""The chats of one or more files, read as examples by index."""

import bisect
import collections
import functools
import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from omni_jax.batch import Bucket
from omni_jax.cache import file_stamp
from omni_jax.data.containers import Container, Place
from omni_jax.data.contents import changed_files, media_summary, summary
from omni_jax.data.index import Index, RowReader, file_digest, load_index, media_files, media_mark
from omni_jax.data.lazy import read_items
from omni_jax.data.mixture import Ingredient, read_mixture
from omni_jax.errors import UserError
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Limits
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.processor import Processor

_BAD_ROWS_SHOWN = 10
_CHANGES_SHOWN = 5


class DataChanged(UserError):
    """A file no longer holds what was indexed. The message names it."""


class Share(NamedTuple):
    """One source of a weighted mixture."""

    name: str
    examples: range
    weight: float  # they sum to 1


class Dataset:
    """The good rows of its files, in order. Only their indexes are held in memory."""

    def __init__(self, path: Path, ingredients: Sequence[Ingredient], readers: Sequence[RowReader]) -> None:
        """`readers` has one entry for each of the ingredients' containers."""
        self.path, self.config, self._readers = path, readers[0].processor.config, readers
        self.files = tuple(reader.container.path for reader in readers)
        self._stamps, self._indexes = list[tuple[int, ...]](), list[Index]()
        skipped, content = list[str](), hashlib.sha256()
        for reader in readers:
            try:
                self._stamps.append(file_stamp(reader.container.path))
                self._indexes.append(index := load_index(reader))
            except OSError as error:
                raise UserError(f"Cannot read {reader.container.path}: {error.strerror}.") from None
            skipped += (reader.blame(problem.place, problem.cause) for problem in index.bad_rows())
            content.update(index.digest.tobytes() + index.media_stamps[:, 0].tobytes())
        self._starts = [0, *itertools.accumulate(len(index.places) for index in self._indexes)]
        # The fields of Bucket.
        self.footprints: Int[np.ndarray, "examples 4"] = np.concatenate([index.footprints for index in self._indexes])
        self.skipped = tuple(skipped)
        self.unused = tuple(dict.fromkeys(name for index in self._indexes for name in index.unused_columns()))
        self.thinks = any(index.thinks.any() for index in self._indexes)  # whether a reply has reasoning to learn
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

    @functools.cached_property
    def _media(self) -> tuple[list[bytes], Int[np.ndarray, "files 3"]]:
        """Each media file once, and its stamp. Shards that hold their own media count as files of rows."""
        named = (path for index in self._indexes for path in index.media_files())
        places = {path: at for at, path in enumerate(named)}
        for file in self.files:
            places.pop(os.fsencode(file), None)
        return list(places), np.concatenate([index.media_stamps for index in self._indexes])[list(places.values())]

    @functools.cached_property
    def contents(self) -> dict[str, str]:
        """For a run to record. Unlike `fingerprint` it reads the media, and tells which file changed."""
        return {
            "rows": summary([index.digest.tobytes() for index in self._indexes]),
            "media": media_summary(*self._media),
            "ignored": ",".join(sorted(self._readers[0].ignore_fields)),
        }

    def changes_since(self, recorded: Mapping[str, str]) -> list[str]:
        """What differs from an earlier `contents`, in words. Other rows may name other media, so they come first."""
        now = self.contents
        if recorded["ignored"] != now["ignored"]:
            return [f"--ignore_fields (it was {recorded['ignored'] or 'empty'})"]
        for name, paths in (("rows", self.files), ("media", self._media[0])):
            if len(recorded[name]) != len(now[name]):
                return [f"the number of files of {name}"]
            if changed := changed_files(paths, now[name], recorded[name]):
                more = [f"other files of {name}"] * (len(changed) > _CHANGES_SHOWN)
                return [f"the {name} in {files}" for files in changed[:_CHANGES_SHOWN]] + more
        return []

    def reads(self, path: Path) -> bool:
        """Whether an existing file holds some of the rows or their media, under whichever name."""
        paths, stamps = self._media
        alike = [Path(os.fsdecode(paths[at])) for at in np.flatnonzero(stamps[:, 0] == file_stamp(path)[0])]
        return any(file.exists() and file.samefile(path) for file in (*self.files, *alike))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[int, int]:
        """An example's file, and its place among that file's examples."""
        index = range(len(self))[index]
        file = bisect.bisect_right(self._starts, index) - 1
        return file, index - self._starts[file]

    def _row(self, index: int) -> tuple[RowReader, Place]:
        file, at = self._locate(index)
        return self._readers[file], Place(*self._indexes[file].places[at].tolist())

    def chat(self, index: int) -> Chat:
        reader, place = self._row(index)
        try:
            return reader.chat(place)
        except (UserError, OSError) as error:
            raise UserError(reader.blame(place, str(error))) from None
        finally:  # after the reading, so that no edit comes between the two
            self._require_unchanged(self._locate(index)[0])

    def _require_unchanged(self, file: int) -> None:
        path = self.files[file]
        try:
            if (stamp := file_stamp(path)) == self._stamps[file]:
                return
            is_same = stamp[0] == self._stamps[file][0] and file_digest(path) == self._indexes[file].digest.tobytes()
        except OSError as error:
            raise DataChanged(f"{path} can no longer be read: {error.strerror}.") from None
        if not is_same:
            raise DataChanged(f"{path} was changed while this job was reading it.") from None
        self._stamps[file] = stamp

    def __getitem__(self, index: int) -> Example:
        """Media that can no longer be read spoil only their row. Media that were replaced raise DataChanged."""
        chat, (reader, place), (file, at) = self.chat(index), self._row(index), self._locate(index)
        paths = media_files(chat)
        is_replaced = media_mark(paths) != self._indexes[file].media_marks[at]
        try:
            example = reader.example(chat)
            for span in example.spans if is_replaced else ():
                read_items([span.item], self.config)
        except (UserError, OSError) as error:
            raise UserError(reader.blame(place, str(error))) from None
        if is_replaced or example.footprint != Bucket(*self.footprints[index].tolist()):
            names = " or ".join(map(os.fsdecode, dict.fromkeys(paths))) or "the row"
            raise DataChanged(reader.blame(place, f"{names:.500} was changed while this job was reading it."))
        return example

    def blank(self, index: int) -> Example:
        """A stand-in of the same length, with the default id, for an example that can no longer be read."""
        (reader, place), tokens = self._row(index), self.footprints[index, 0]
        return Example(reader.default_id(place), np.zeros(tokens, np.int32), np.zeros(tokens, np.bool_))

    def blame(self, index: int, cause: str) -> str:
        """A message that names an example's file and line."""
        reader, place = self._row(index)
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
    ignore_fields: Sequence[str] = (),
) -> Dataset:
    """Index what `--data` names. With `need_targets`, a row with nothing to learn from is bad."""
    ingredients = read_mixture(str(data), media_dir, usual_split)
    shared_finder = functools.cache(MediaFinder)  # shards share its listings

    def finder(file: Container, folder: Path | None) -> MediaFinder:
        reach = tuple(filter(None, (file.download, folder))) if file.download else ()
        return shared_finder(folder or file.path.parent, fetch_urls, reach)

    files = [(file, finder(file, part.media_dir)) for part in ingredients for file in part.containers]
    readers = [
        RowReader(*file, label, processor, limits, need_targets, generation_prompt, tuple(ignore_fields))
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
