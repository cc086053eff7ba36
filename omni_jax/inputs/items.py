"""One picture, video or sound, as a row states it: its source, and which span or frames of it are meant."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member
from omni_jax.inputs.fields import BOOKKEEPING, refuse_rest, take, without_nulls
from omni_jax.inputs.finder import SOURCE_KEYS, MediaFinder
from omni_jax.inputs.source import AUDIO, IMAGE, VIDEO, Media

EXTENSIONS = {
    IMAGE: ("jpg", "jpeg", "jfif", "jp2", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "ppm"),
    VIDEO: ("mp4", "m4v", "webm", "mkv", "mov", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "ogv"),
    AUDIO: ("wav", "flac", "mp3", "m4a", "aac", "ogg", "oga", "opus", "aif", "aiff", "wma"),
}
_KINDS = {extension: kind for kind, extensions in EXTENSIONS.items() for extension in extensions}
_STILL_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|II\*\0|MM\0\*", re.DOTALL)
# These describe a file, or are hints that vLLM passes over too.
_BOOKKEEPING = (*BOOKKEEPING, "type", "format", "mime_type", "media_type", "sampling_rate", "detail", "uuid")
# Facts from a file's header, which NVIDIA's VLM datasets copy into a part's `metadata`.
_HEADER_FACT = re.compile(r"(image_|video_|audio_)?(width|height|format|mode|duration|num_frames|fps|sample_rate)")


def file_name(name: str) -> str:
    """The last part of a path or of a URL's path."""
    return (re.split("[?#]", name)[0] if "://" in name else name).replace("\\", "/").rpartition("/")[2]


def kind_by_extension(name: str) -> str | None:
    _, dot, extension = file_name(name).rpartition(".")
    return _KINDS.get(extension.lower()) if dot else None


def is_frame(value: Any) -> bool:
    """Whether it is a still picture, by its name or its first bytes. A GIF may be a video."""
    if isinstance(value, dict):
        return any(is_frame(value.get(key)) for key in SOURCE_KEYS)
    if isinstance(value, bytes):
        return bool(_STILL_PICTURE.match(value))
    if isinstance(value, str) and value.startswith("data:"):
        return value.startswith("data:image/") and not value.startswith("data:image/gif")
    name = value.name if isinstance(value, Member | Path) else value
    return isinstance(name, str) and kind_by_extension(name) == IMAGE and not name.lower().endswith(".gif")


def read_item(kind: str, value: Any, finder: MediaFinder, options: Json) -> Media:
    """`options` are the keys beside the source, in a part. Those beside it in `value` count as well."""
    if kind == VIDEO and isinstance(value, list) and value:
        frames = tuple(read_item(IMAGE, frame, finder, {}).source for frame in value)
        if (rate := _take_number(options, "fps", "sample_fps")) == 0:
            raise UserError("a video's `fps` must be above 0")
        refuse_undescriptive(options, "a video of listed frames")
        return Media(kind, frames[0], frames=frames, frame_rate=rate)
    media = Media(kind, finder.source(value))
    if isinstance(value, dict):
        options = options | {key: entry for key, entry in without_nulls(value).items() if key not in SOURCE_KEYS}
    if options:
        media = media if kind == IMAGE else with_span(media, options)
        refuse_undescriptive(options, f"the {kind}")
    return media


def refuse_undescriptive(fields: Json, what: str) -> None:
    """Refuse the keys that do more than describe a media item's file."""
    if isinstance(metadata := fields.get("metadata"), dict):
        others = {f"metadata.{key}": value for key, value in metadata.items() if not _HEADER_FACT.fullmatch(key)}
        fields = fields | {"metadata": None} | others
    refuse_rest(fields, what, _BOOKKEEPING)


def with_span(media: Media, fields: Json) -> Media:
    """Takes the keys of a span, in seconds, out of `fields`."""
    start = _take_number(fields, "offset", "start", "start_time", f"{media.kind}_start") or 0.0
    end, duration = _take_number(fields, "end", "end_time", f"{media.kind}_end"), _take_number(fields, "duration")
    if duration is not None:
        if end is not None and not math.isclose(end, start + duration, abs_tol=0.01):
            raise UserError(f"the {media.kind} from {start:g} s to {end:g} s cannot have the `duration` {duration:g}")
        end = start + duration
    if end is not None and end <= start:
        raise UserError(f"the {media.kind}'s span from {start:g} s to {end:g} s is empty")
    return replace(media, start=start, end=end)


def _take_number(fields: Json, *spellings: str) -> float | None:
    if (value := take(fields, *spellings)) in (None, ""):
        return None
    try:
        if not isinstance(value, bool) and 0 <= (number := float(value)) < math.inf:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"`{'` or `'.join(spellings)}` must be a number, 0 or more, not {value!r:.60}")
