"""FFmpeg reads a cut-off WAV, Matroska or MP3 file as a shorter one. Their headers state the whole size."""

import os
import re
from typing import IO

_HEAD_BYTES = 128
_LEAST_SHARE = 0.95  # some writers miscount tags and padding
_STREAMED_WAV = 0x7F00_0000  # writers to a pipe state a size of about 2 or 4 GiB
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
# A first MP3 frame whose flags say that it counts the stream's frames and bytes.
_XING = re.compile(rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)


def require_whole(file: IO[bytes]) -> None:
    stated, size = _stated_size(file), file.seek(0, os.SEEK_END)
    if size < _LEAST_SHARE * stated:
        raise ValueError(f"it is cut short: it has {size:,} bytes, and its header states {stated:,}")


def _stated_size(file: IO[bytes]) -> int:
    """0 if there is none to rely on."""
    head = file.read(_HEAD_BYTES)
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        size = int.from_bytes(head[4:8], "little")
        return size if size < _STREAMED_WAV else 0
    if head.startswith(_MATROSKA) and (number := head.partition(_SEGMENT)[2]):
        # Leading zeros give the number's width. Live recordings fill it with ones.
        width = 9 - number[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(number[:width]) & unknown
        return size if size != unknown else 0
    if head.startswith(b"ID3"):
        file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10]))))
        head = file.read(_HEAD_BYTES)
    return int.from_bytes(xing[1]) if (xing := _XING.match(head)) else 0
