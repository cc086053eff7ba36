"""16-bit WAV files, which hold most speech data. FFmpeg spends longer on their packets than the features take."""

import struct
import wave
from collections.abc import Iterator
from typing import IO

import numpy as np
from jaxtyping import Float

from omni_jax.inputs.truncation import require_whole

_SAMPLE_BYTES = 2
_MOST_CHANNELS = 8


def open_plain_wav(file: IO[bytes]) -> wave.Wave_read | None:
    """None unless it is 16-bit PCM that holds every frame its header states. FFmpeg judges all other files."""
    require_whole(file)
    file.seek(0)
    try:
        wav = wave.Wave_read(file)
        channels, sample_bytes, rate, frames = wav.getparams()[:4]
        if not (sample_bytes == _SAMPLE_BYTES and channels <= _MOST_CHANNELS and 0 < rate < 2**31 and frames):
            return None
        wav.setpos(frames - 1)
        is_whole = len(wav.readframes(2)) == channels * _SAMPLE_BYTES  # the last frame, and no part of another
    except (wave.Error, EOFError, RuntimeError, struct.error):  # RuntimeError is for a chunk that overruns the file
        return None
    wav.rewind()
    return wav if is_whole else None


def wav_blocks(wav: wave.Wave_read, frames: int) -> Iterator[Float[np.ndarray, "frames channels"]]:
    while data := wav.readframes(frames):
        yield np.frombuffer(data, np.int16).reshape(-1, wav.getnchannels()) * np.float32(2**-15)
