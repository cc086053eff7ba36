"""Place the media of a row's columns in its turns: by bare parts, by tags, or else in the first question."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.items import is_frame, kind_by_extension, read_item, with_span
from omni_jax.inputs.layouts import Layout
from omni_jax.inputs.messages import MEDIA_ROLES
from omni_jax.inputs.source import AUDIO, IMAGE, MEDIA_TAGS, VIDEO, Media
from omni_jax.inputs.turns import Slot, Turn

COLUMNS = {
    IMAGE: ("images", "image", "imgs", "img"),
    VIDEO: ("videos", "video"),
    AUDIO: ("audios", "audio", "sounds", "sound"),
}
# Beside other media of their kind, these may only say where those came from.
PATH_COLUMNS = {
    kind: tuple(f"{kind}_{word}{plural}" for word in ("path", "filepath", "file", "url") for plural in ("s", ""))
    for kind in COLUMNS
}
_MAIN_NAMES = frozenset(itertools.chain(*COLUMNS.values()))
_NAMES = _MAIN_NAMES.union(*PATH_COLUMNS.values())
_FILE_NAME = re.compile(r"(.+_)?file_names?")  # in the metadata of Hugging Face's media folders
_TAG_KINDS = {tag: kind for kind, tag in MEDIA_TAGS.items()} | {"<audio>": AUDIO, "<sound>": AUDIO}
_ANY_TAG = re.compile("|".join(_TAG_KINDS))
_NAMING_TAG = re.compile(r"<img>[^<>\n]*[./][^<>\n]*</img>")  # Qwen-VL's


def place_columns(row: Json, layout: Layout, turns: Sequence[Turn], finder: MediaFinder) -> None:
    """Take the media columns out of `row`. Afterwards the turns' parts are only text and Media."""
    typed = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
    if not (typed or layout.uses_tags or any(name in _NAMES or "file_name" in str(name) for name in row)):
        return
    for turn in turns if layout.uses_tags else ():
        if turn.role == "user" and (naming := _NAMING_TAG.search(turn.text)):
            raise UserError(
                f"the text names a picture as {naming[0]:.100}; write <image> there, and list it in `images`"
            )
    states_columns = not _MAIN_NAMES.isdisjoint(row)
    values = _take_columns(row, in_parts={part.kind for part in typed if isinstance(part, Media)})
    columns = {kind: [read_item(kind, value, finder, {}) for value in values[kind]] for kind in COLUMNS}
    if row:
        _take_span(row, columns)
    if typed:
        tagged = [kind for kind in COLUMNS if columns[kind] and all(part.kind != kind for part in typed)]
        for kind in tagged:
            _slots_from_tags(turns, {kind: len(columns[kind])}, required=False)
    elif layout.uses_tags or any(columns.values()) or (states_columns and not _has_lists(layout)):
        _slots_from_tags(turns, {kind: len(column) for kind, column in columns.items()}, required=layout.uses_tags)
    for kind, column in columns.items():
        if column or typed:
            _fill(turns, kind, column)


def _has_lists(layout: Layout) -> bool:
    return any(isinstance(message.get("content"), list) for message in layout.messages)


def _take_columns(row: Json, in_parts: set[str]) -> dict[str, list[Any]]:
    """`in_parts` are the kinds of the media that the turns hold themselves."""
    columns: dict[str, list[Any]] = {kind: [] for kind in COLUMNS}
    for kind, names in COLUMNS.items():
        if _NAMES.isdisjoint(row):
            break
        filled = {name: entries for name in names if name in row and (entries := _entries(row.pop(name)))}
        columns[kind] = first = next(iter(filled.values()), [])
        if any(entry not in first for entries in list(filled.values())[1:] for entry in entries):
            raise UserError(
                f"`{'` and `'.join(filled)}` hold different files; list them all in one, and rename the rest"
            )
        if not first and kind not in in_parts:
            name = next((name for name in PATH_COLUMNS[kind] if name in row and _entries(row[name])), None)
            columns[kind] = _entries(row.pop(name)) if name else []
    if not (in_parts or any(columns.values())):
        for name in [name for name in row if _FILE_NAME.fullmatch(str(name))]:
            kinds = [kind_by_extension(str(file)) for file in _entries(row[name])]
            if kinds and all(kinds):
                for kind_of_file, file in zip(filter(None, kinds), _entries(row.pop(name)), strict=True):
                    columns[kind_of_file].append(file)
    if len(columns[VIDEO]) > 1 and all(map(is_frame, columns[VIDEO])):
        columns[VIDEO] = [columns[VIDEO]]
    return columns


def _entries(value: Any) -> list[Any]:
    return [entry for entry in (value if isinstance(value, list) else [value]) if entry]


def _take_span(row: Json, columns: dict[str, list[Media]]) -> None:
    """As in NeMo's manifests. Without an `offset`, their `duration` only describes the file."""
    for kind in (AUDIO, VIDEO):
        names = [name for name in (f"{kind}_start", f"{kind}_end", "offset") if name in row]
        if not (names and columns[kind]):
            continue
        timed = columns[AUDIO] + columns[VIDEO] if "offset" in names else columns[kind]
        if len(timed) > 1 or timed[0].frames or (timed[0].start, timed[0].end) != (0, None):
            raise UserError(f"it is unclear what `{names[0]}` is the span of; state it in a part, beside its file")
        names += ["duration"] if "offset" in names and "duration" in row else []
        columns[kind] = [with_span(timed[0], {name: row.pop(name) for name in names})]


def _slots_from_tags(turns: Sequence[Turn], files: dict[str, int], *, required: bool) -> None:
    """`files` is how many each kind has. The tags stay in the text, so that the template leaves the media there."""
    tags = collections.Counter((_TAG_KINDS[tag], turn.role) for turn in turns for tag in _ANY_TAG.findall(turn.text))
    # A tool may return a web page, so its tags count only if the questions leave files over.
    roles = {kind: ("user",) if tags[kind, "user"] >= number else MEDIA_ROLES for kind, number in files.items()}
    placed = {kind: sum(tags[kind, role] for role in roles[kind]) for kind in files}
    for kind, number in files.items():
        if number > placed[kind] and (tags[kind, "system"] or tags[kind, "assistant"]):
            raise UserError(f"only user and tool messages may hold media, and another has the tag <{kind}>")
        if (required or any(placed.values())) and placed[kind] != number:
            raise UserError(f"the user and tool turns have {placed[kind]} <{kind}> tags for {number} {kind} files")
    for turn in turns if any(placed.values()) else ():
        _add_slots(turn, [kind for kind in files if turn.role in roles[kind]])


def _add_slots(turn: Turn, kinds: Sequence[str]) -> None:
    slots = []

    def respell(tag: re.Match[str]) -> str:
        if (kind := _TAG_KINDS[tag[0]]) not in kinds:
            return tag[0]
        slots.append(Slot(kind))
        return MEDIA_TAGS[kind]

    text = _ANY_TAG.sub(respell, turn.text)
    if slots:
        turn.parts = [*(part for part in turn.parts if not isinstance(part, str)), *slots, text]


def _fill(turns: Sequence[Turn], kind: str, column: Sequence[Media]) -> None:
    placed, following = set[Media](), itertools.count()
    for turn in turns:
        for at, part in enumerate(turn.parts):
            if isinstance(part, str) or part.kind != kind:
                continue
            if isinstance(part, Slot):
                place = next(following) if part.place is None else part.place
                if place not in range(len(column)):
                    raise UserError(f"a bare {kind} part stands for {kind} {place + 1}, but the row has {len(column)}")
                part = turn.parts[at] = column[place]
            placed.add(part)
    if not (unplaced := [media for media in column if media not in placed]):
        return
    questions = [turn for turn in turns if turn.role == "user"]
    if placed or not questions:
        raise UserError(f"the row has {len(column)} {kind} files, and no part stands for {len(unplaced)} of them")
    parts = next((turn for turn in questions if turn.has_media), questions[0]).parts
    after_media = max((at + 1 for at, part in enumerate(parts) if not isinstance(part, str)), default=0)
    parts[after_media:after_media] = unplaced
