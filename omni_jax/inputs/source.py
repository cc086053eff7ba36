"""Where a media item's bytes are, and one way to report that they cannot be read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import av
from av.container import InputContainer
from PIL.Image import DecompressionBombError, UnidentifiedImageError

from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member
from omni_jax.inputs.truncation import require_whole

type Source = Path | bytes | Member

IMAGE, VIDEO, AUDIO = MEDIA_KINDS = ("image", "video", "audio")
MEDIA_TAGS = {IMAGE: "<image>", VIDEO: "<video>", AUDIO: "<so_embedding>"}
# Pillow reports some damaged files as SyntaxError, EOFError or RuntimeError.
_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, av.FFmpegError, DecompressionBombError)
# FFmpeg's other readers draw text files as frames, or follow playlists and patterns to other files and hosts.
_CONTAINERS = (
    "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,m4v,mxf,nut,ivf,yuv4mpegpipe,dv,rm,ogg,gif,apng,webp_anim,"
    "wav,w64,aiff,au,caf,nistsphere,flac,ape,wv,tta,shn,mp3,aac,ac3,eac3,dts,amr"
)
_SPAN_TOLERANCE = 1.0  # seconds past a file's end; annotations are often rounded to whole seconds


@dataclass(frozen=True)
class Media:
    kind: str
    source: Source  # of a video that is given as pictures, the first
    start: float = 0.0  # of the span of a sound or a video that is meant, in seconds
    end: float | None = None  # after `start`; by default the file's end
    frames: tuple[Source, ...] = ()  # all the pictures, where a video is given as such; it then has no span
    frame_rate: float | None = None  # of those pictures, a second, where the row states it

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.frames or (self.source,)


def source_name(source: Source) -> str:
    return f"{len(source)} bytes of inline media" if isinstance(source, bytes) else f"{source!s:.500}"


def open_bytes(source: Source) -> IO[bytes]:
    if isinstance(source, Path):
        return source.open("rb")
    return io.BytesIO(source) if isinstance(source, bytes) else source.open()


@contextmanager
def reading(source: Source) -> Iterator[str | IO[bytes]]:
    """Yield what a decoder opens. Its failure becomes a UserError that names the source."""
    try:
        yield str(source.absolute()) if isinstance(source, Path) else open_bytes(source)
    except UnidentifiedImageError:
        raise UserError(f"cannot read {source_name(source)}: it is not an image of a known format") from None
    except _READ_ERRORS as error:
        raise UserError(f"cannot read {source_name(source)}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_container(source: Source) -> Iterator[InputContainer]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    with reading(source) as file:
        with open_bytes(source) as header:
            if header.read(12)[8:] == b"WAVE":  # searching its samples for another codec takes longer than reading them
                options["max_probe_packets"] = "1"
            header.seek(0)
            require_whole(header)
        try:
            container = av.open(file, "r", container_options=options)
        except (av.ArgumentError, av.InvalidDataError, av.EOFError):
            raise ValueError("it is damaged, or is not a video or a sound of a known format") from None
        with container:
            yield container


def require_span(start: float, end: float | None, duration: float) -> None:
    if start >= duration or (end or 0) > duration + _SPAN_TOLERANCE:
        span = f"from {start:g} s" + (f" to {end:g} s" if end else "")
        raise ValueError(f"it lasts {duration:.2f} s, and the row asks for its span {span}")
