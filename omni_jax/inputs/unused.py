"""The fields of a row that no reader took. They are listed, unless they hold what the model should have seen."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL.Image import Image

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member
from omni_jax.inputs.fields import LEAVE_OUT, is_empty
from omni_jax.inputs.finder import MediaFinder
from omni_jax.inputs.items import file_name, kind_by_extension
from omni_jax.inputs.messages import MEDIA_TYPES, PART_SOURCE_KEYS
from omni_jax.inputs.source import AUDIO, MEDIA_KINDS, VIDEO, Media
from omni_jax.inputs.turns import Turn

_LONGEST_NAME = 2048
_MEDIA_WORD = "(image|img|picture|photo|screenshot|video|frame|audio|sound|speech|wav)s?"
_MEDIA_KEY = re.compile(rf"(.*[._])?{_MEDIA_WORD}(_?\d+|_[a-z])?", re.IGNORECASE)
_LOCATION_KEY = re.compile(rf"(.*[._])?{_MEDIA_WORD}_?(file|path|filepath|file_?name|url|uri|link)s?", re.IGNORECASE)
# A data URL, or how JPEG, PNG, GIF, RIFF, FLAC, Ogg, MP3, Matroska and MP4 files start in base64.
_ENCODED = re.compile(
    r"data:(image|video|audio)/|(/9j/|iVBORw0K|R0lGOD|UklGR|ZkxhQ|T2dnU|SUQz|GkXfo|AAAA..Z0eX)[\w+/]{40}"
)
_SIGNATURE = re.compile(
    rb"\xff[\xd8\xfb\xf3\xf1]|\x89PNG|GIF8|BM|II\*\0|MM\0\*|RIFF|FORM|fLaC|OggS|ID3|\x1aE\xdf\xa3|....ftyp", re.DOTALL
)
# Not meant for the model, though they may well name a file.
_FOR_REWARDS = ("answer", "expected_answer", "solution", "ground_truth", "verifier_metadata")
_PLACEHOLDERS = ("<bbox>", "<ref-object>")  # ms-swift fills them from `objects`


def unused_columns(rest: Json, turns: Sequence[Turn], media: Sequence[Media], finder: MediaFinder) -> tuple[str, ...]:
    if rest.get("objects") and any(tag in turn.text for turn in turns for tag in _PLACEHOLDERS):
        raise UserError(f"its text has {' or '.join(_PLACEHOLDERS)} for `objects`; write the names and boxes there")
    if turns[-1].role == "assistant" and not any(turn.calls for turn in turns):
        for name in ("tool_calls", "function_call"):
            if rest.get(name) and (isinstance(rest[name], list | dict) or "{" in str(rest[name])):
                raise UserError(f"the model would not see `{name}`. Move it into its reply's message or, {LEAVE_OUT}")
    names = tuple(str(name) for name, value in rest.items() if not is_empty(value))
    for name in names:
        if name.startswith("rejected") or name in _FOR_REWARDS:
            continue
        for key, value in _leaves(name, rest.get(name)):
            if _is_lost(key, value, media, finder):
                shown = f", {value!r:.80}" if isinstance(value, str) else ""
                raise UserError(
                    f"`{key}` holds media that the model would not see{shown}. "
                    f"Move it to `images`, `videos` or `audios` or, {LEAVE_OUT}"
                )
    return names


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The values that could be media, each with the keys that lead to it."""
    if isinstance(value, str) and value.startswith(('{"', '["', "[{")):  # tables keep nested values as text
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str | bytes | Member | Image):
        yield key, value
    elif isinstance(value, dict):
        if value.get("array") is not None and "sampling_rate" in value:  # Hugging Face's decoded sound
            yield key, value
        if kind := MEDIA_TYPES.get(str(value.get("type"))):  # a typed part, whose address need not say what it holds
            yield from _leaves(f"{key}.{kind}", [_address(value.get(name)) for name in PART_SOURCE_KEYS])
        for name, entry in value.items():
            yield from _leaves(f"{key}.{name}", entry)
    elif isinstance(value, list):
        for entry in value:
            if not isinstance(entry, int | float):
                yield from _leaves(key, entry)


def _address(source: Any) -> Any:
    return source.get("url") if isinstance(source, dict) else source


def _is_lost(key: str, value: Any, media: Sequence[Media], finder: MediaFinder) -> bool:
    if isinstance(value, dict | Image):
        return True
    if not isinstance(value, str):
        is_media = isinstance(value, Member) or _SIGNATURE.match(value) or key.endswith(".bytes")
        return bool(is_media) and not any(value in item.sources for item in media)
    if _ENCODED.match(value):
        return not value.startswith("data:") or not any(finder.source(value) in item.sources for item in media)
    if len(value) > _LONGEST_NAME or ("." not in value and "/" not in value) or "\n" in value:
        return False
    return _is_lost_name(key, value.strip(), media, finder)


def _is_lost_name(key: str, name: str, media: Sequence[Media], finder: MediaFinder) -> bool:
    kind = kind_by_extension(name)
    if not kind:  # an address need not end in an extension
        is_for_media = _MEDIA_KEY.fullmatch(key) or (not media and _LOCATION_KEY.fullmatch(key))
        return bool(is_for_media) and (name.startswith(("http://", "https://")) or finder.has(name))
    if " " in name and not (_MEDIA_KEY.fullmatch(key) or _LOCATION_KEY.fullmatch(key) or finder.has(name)):
        return False  # a sentence that ends in a file's name
    sources = [source for item in media for source in item.sources]
    if any(isinstance(source, Path | Member) and file_name(source.name) == file_name(name) for source in sources):
        return False
    # Beside embedded media, or where no such file is here, a name only says where the row's media came from.
    made_from_it = MEDIA_KINDS if kind == VIDEO else (AUDIO, VIDEO) if kind == AUDIO else (kind,)
    related = [item for item in media if item.kind in made_from_it]
    if not related or _MEDIA_KEY.fullmatch(key):
        return True
    return not any(isinstance(item.source, bytes) and item.kind == kind for item in related) and finder.has(name)
