"""Place the media of a row's columns in its turns: by bare parts, by tags, or else in the first question."""

import itertools
import re
from collections.abc import Sequence

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.messages import Part, Slot, Turn
from omni_jax.inputs.source import AUDIO, IMAGE, MEDIA_TAGS, VIDEO, Media

COLUMNS = {IMAGE: ("images", "image"), VIDEO: ("videos", "video"), AUDIO: ("audios", "audio", "sounds", "sound")}
# Beside other media of their kind, these only say where those came from.
PATH_COLUMNS = {
    kind: tuple(f"{kind}_{word}{plural}" for word in ("path", "file", "url") for plural in ("s", ""))
    for kind in COLUMNS
}
EXTENSIONS = {
    IMAGE: ("jpg", "jpeg", "jfif", "jp2", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "ppm"),
    VIDEO: ("mp4", "m4v", "webm", "mkv", "mov", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "ogv"),
    AUDIO: ("wav", "flac", "mp3", "m4a", "aac", "ogg", "oga", "opus", "aif", "aiff", "wma"),
}
_FILE_NAME = re.compile(r"(.+_)?file_names?")  # in the metadata of Hugging Face's media folders
_TAG_KINDS = {tag: kind for kind, tag in MEDIA_TAGS.items()} | {"<audio>": AUDIO, "<sound>": AUDIO}
_ANY_TAG = re.compile("|".join(_TAG_KINDS))


def place_columns(row: Json, turns: Sequence[Turn], finder: MediaFinder) -> None:
    """Afterwards the turns' parts are only text and Media."""
    for number, turn in enumerate(turns, 1):
        for name in itertools.chain(*COLUMNS.values(), *PATH_COLUMNS.values()):
            if turn.fields.get(name):
                raise UserError(f"message {number} has its own `{name}`; make them parts of its content, or a column")
    questions = [turn.parts for turn in turns if turn.fields["role"] == "user"]
    in_parts = {part.kind for parts in questions for part in parts if isinstance(part, Media)}
    columns = {
        kind: [Media(kind, finder.source(value)) for value in values]
        for kind, values in _columns(row, in_parts).items()
    }
    has_typed_media = any(not isinstance(part, str) for parts in questions for part in parts)
    is_sharegpt = any(message.get("from") for message in row["messages"])
    has_columns = any(columns.values()) or (
        any(name in row for names in COLUMNS.values() for name in names)
        and not any(isinstance(message.get("content"), list) for message in row["messages"])
    )
    if not has_typed_media and (is_sharegpt or has_columns):
        _slots_from_tags(questions, columns, required=is_sharegpt)
    for kind, column in columns.items():
        _fill(questions, kind, column)


def _columns(row: Json, in_parts: set[str]) -> dict[str, list[object]]:
    """`in_parts` are the kinds of the media that the turns hold themselves."""
    columns = {
        kind: _column(row, *COLUMNS[kind]) or ([] if kind in in_parts else _column(row, *PATH_COLUMNS[kind]))
        for kind in COLUMNS
    }
    for kind, names in COLUMNS.items():
        filled = [name for name in names if _column(row, name)]
        if any(repr(entry) not in map(repr, columns[kind]) for name in filled[1:] for entry in _column(row, name)):
            raise UserError(
                f"`{'` and `'.join(filled)}` hold different files; list them all in one, and rename the rest"
            )
    if in_parts or any(columns.values()):
        return columns
    files = [file for name in row if _FILE_NAME.fullmatch(str(name)) for file in _column(row, name)]
    return {
        kind: [file for file in files if str(file).rpartition(".")[2].lower() in extensions]
        for kind, extensions in EXTENSIONS.items()
    }


def _column(row: Json, *names: str) -> list[object]:
    """The entries of the first that has any."""
    values = (row[name] if isinstance(row[name], list) else [row[name]] for name in names if row.get(name))
    return next(filter(None, ([entry for entry in value if entry is not None] for value in values)), [])


def _slots_from_tags(questions: Sequence[list[Part]], columns: dict[str, list[Media]], *, required: bool) -> None:
    """The tags stay in the text, in the template's spelling, so that the template leaves the media there."""
    found = []
    for parts in questions:
        text = "".join(map(str, parts))
        kinds = [_TAG_KINDS[tag] for tag in _ANY_TAG.findall(text)]
        parts[:] = [*map(Slot, kinds), _ANY_TAG.sub(lambda tag: MEDIA_TAGS[_TAG_KINDS[tag[0]]], text)]
        found += kinds
    for kind, column in columns.items():
        if (required or found) and found.count(kind) != len(column):
            raise UserError(f"the user turns have {found.count(kind)} <{kind}> tags for {len(column)} {kind} files")


def _fill(questions: Sequence[list[Part]], kind: str, column: Sequence[Media]) -> None:
    placed, following = [], itertools.count()
    for parts in questions:
        for at, part in enumerate(parts):
            if isinstance(part, str) or part.kind != kind:
                continue
            if isinstance(part, Slot):
                place = next(following) if part.place is None else part.place
                if place not in range(len(column)):
                    raise UserError(f"a bare {kind} part stands for {kind} {place + 1}, but the row has {len(column)}")
                parts[at] = column[place]
            placed.append(parts[at])
    if not (unplaced := [media for media in column if media not in placed]):
        return
    if placed or not questions:
        raise UserError(f"the row has {len(column)} {kind} files, and no part stands for {len(unplaced)} of them")
    first = next((parts for parts in questions if not all(isinstance(part, str) for part in parts)), questions[0])
    after_media = max((at + 1 for at, part in enumerate(first) if not isinstance(part, str)), default=0)
    first[after_media:after_media] = unplaced
