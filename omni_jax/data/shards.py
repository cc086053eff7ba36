"""WebDataset and Energon shards: a row is the neighbouring members of a tar whose names agree up to the first dot."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omni_jax.config import Json
from omni_jax.data.containers import Container, Place, parse_row, require_small
from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member, members
from omni_jax.inputs.columns import COLUMNS, PATH_COLUMNS
from omni_jax.inputs.fields import expect
from omni_jax.inputs.items import EXTENSIONS
from omni_jax.inputs.messages import PART_SOURCE_KEYS

_NOTES = ("json", "txt", "cls")
_PICKLED = ("pkl", "pickle", "pyd", "pt", "pth", "jpgs", "pngs", "mp4s", "imgs", "videos")
_CHAT_SUFFIXES: tuple[str, ...] = ("conversation.json", "json")  # preferred to other JSON members
_MEDIA_KEYS = {*PART_SOURCE_KEYS, *itertools.chain(*COLUMNS.values(), *PATH_COLUMNS.values())}


@dataclass(frozen=True)
class Shard(Container):
    fields: tuple[str, ...] = ()  # the suffixes of the members to use; by default all
    excluded: tuple[str, ...] = ()  # keys of samples

    def scan(self) -> Iterator[Place]:
        for number, (key, sample) in enumerate(itertools.groupby(members(self.path), _key), 1):
            if key not in self.excluded:
                yield Place(number, next(sample).header)

    def read(self, place: Place) -> Any:
        key, sample = next(itertools.groupby(members(self.path, place.offset), _key), ("", ()))
        by_suffix = {member.name[len(key) + 1 :]: member for member in sorted(sample, key=_natural_order)}
        by_suffix = {suffix: member for suffix, member in by_suffix.items() if suffix in self.fields or not self.fields}
        for member in by_suffix.values():
            if _extension(member) in _PICKLED:
                raise UserError(f"{member.name} is a pickle, which could run code. Store each item as its own member")
        names = by_suffix | {name: m for m in by_suffix.values() for name in (m.name, m.name.rpartition("/")[2])}
        named: list[Member] = []
        row = _with_members(_read_row(by_suffix), names, named)
        for member in by_suffix.values():
            if member not in named and _extension(member) not in itertools.chain(_NOTES, *EXTENSIONS.values()):
                raise UserError(f"{member.name} is of no known kind. Name it in the row's media, or remove it")
        for kind, extensions in EXTENSIONS.items():
            media = [member for member in by_suffix.values() if _extension(member) in extensions]
            if media and not any(member in named for member in media):
                row = {name: value for name, value in row.items() if name not in COLUMNS[kind]}
                row[COLUMNS[kind][0]] = media
            elif unnamed := [member for member in media if member not in named]:
                raise UserError(f"the row names other {kind} members, but not {unnamed[0].name}")
        return row

    def describe(self, place: Place) -> str:
        try:
            return f"sample {place.number} ({_key(next(members(self.path, place.offset)))})"
        except (UserError, OSError, StopIteration):  # the shard is the very thing that broke
            return f"sample {place.number}"


def _key(member: Member) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _extension(member: Member) -> str:
    return member.name.rpartition(".")[2].lower()


def _natural_order(member: Member) -> str:
    """Puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), member.name)


def _read_row(by_suffix: dict[str, Member]) -> Json:
    found = [suffix for suffix, member in by_suffix.items() if _extension(member) == "json"]
    found = [suffix for suffix in _CHAT_SUFFIXES if suffix in found][:1] or found
    if len(found) != 1:
        has = ", ".join(by_suffix) or "none"
        raise UserError(f"a sample needs one .json member, next to its media in the tar, and this one has {has}")
    require_small(by_suffix[found[0]].size)
    row = parse_row(by_suffix[found[0]].open().read())
    row = {"messages": row} if isinstance(row, list) else expect(row, dict, "the row")
    # As columns, so that they are listed as unused.
    notes = [suffix for suffix, member in by_suffix.items() if _extension(member) in _NOTES and suffix != found[0]]
    return row | {f"*.{suffix}": by_suffix[suffix].name for suffix in notes}


def _with_members(value: Any, names: dict[str, Member], named: list[Member], key: str = "") -> Any:
    """Replace the media paths that name a member with it, and note those in `named`."""
    if isinstance(value, dict):
        return {name: _with_members(entry, names, named, name) for name, entry in value.items()}
    if isinstance(value, list):
        return [_with_members(entry, names, named, key) for entry in value]
    if key in _MEDIA_KEYS and isinstance(value, str) and value in names:
        named.append(names[value])
        return names[value]
    return value
