"""Where a media item's bytes are, and one way to report that they cannot be read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from PIL.Image import DecompressionBombError

from omni_jax.errors import UserError

type Source = Path | bytes

# Pillow reports some damaged files as SyntaxError or EOFError.
_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, av.FFmpegError, DecompressionBombError)


@contextmanager
def reading(source: Source) -> Iterator[str | io.BytesIO]:
    """Yield what a decoder opens. Its failure becomes a UserError that names the source."""
    try:
        yield io.BytesIO(source) if isinstance(source, bytes) else str(source.absolute())
    except _READ_ERRORS as error:
        name = f"{len(source)} bytes of inline media" if isinstance(source, bytes) else source
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_container(source: Source) -> Iterator[InputContainer]:
    # A playlist may name addresses, which reading a dataset must not fetch.
    with (
        reading(source) as file,
        av.open(file, "r", container_options={"protocol_whitelist": "file"}) as container,
    ):
        yield container
