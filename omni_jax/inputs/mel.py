"""Log-mel features, as the audio tower takes them."""

import functools

import numpy as np
import scipy.fft
import scipy.sparse
from jaxtyping import Float
from transformers.audio_utils import mel_filter_bank

from omni_jax.inputs.example import HOP

SAMPLE_RATE = 16_000
_FFT, _WINDOW, _PRE_EMPHASIS = 512, 400, 0.97
_HANN = np.hanning(_WINDOW).astype(np.float32)
_BLOCK_FRAMES = 128  # of the spectrogram at a time, so that they stay in cache


@functools.cache
def _mel_filters(bands: int) -> scipy.sparse.csr_array:
    """[bands, bins]. A band covers few bins, and a dense product would also wake BLAS's threads for too little work."""
    filters = mel_filter_bank(_FFT // 2 + 1, bands, 0, SAMPLE_RATE / 2, SAMPLE_RATE, norm="slaney", mel_scale="slaney")
    return scipy.sparse.csr_array(filters.T.astype(np.float32))


def _emphasised(samples: Float[np.ndarray, " samples"], start: int, stop: int) -> Float[np.ndarray, " stretch"]:
    """A stretch of the pre-emphasised sound, with zeros where it reaches past either end."""
    out, low, high = np.zeros(stop - start, np.float32), max(start, 0), min(stop, len(samples))
    after_first = max(low, 1)
    np.multiply(samples[after_first - 1 : high - 1], -_PRE_EMPHASIS, out=out[after_first - start : high - start])
    out[low - start : high - start] += samples[low:high]
    return out


def log_mel(samples: Float[np.ndarray, " samples"], bands: int) -> Float[np.ndarray, "frames bands"]:
    """The len(samples) // 160 valid frames, each band standardised over them.

    It works in blocks and in place: touching fresh memory would take longer than the arithmetic.
    """
    frames = len(samples) // HOP
    mel = np.empty((frames, bands), np.float32)
    # Power does not depend on where in the FFT's frame the window lies.
    buffer = np.zeros((_BLOCK_FRAMES, _FFT), np.float32)
    for start in range(0, frames, _BLOCK_FRAMES):
        count, first = min(_BLOCK_FRAMES, frames - start), start * HOP - _WINDOW // 2
        stretch = _emphasised(samples, first, first + (count - 1) * HOP + _WINDOW)
        windows = np.ndarray((count, _WINDOW), np.float32, stretch, strides=(HOP * stretch.itemsize, stretch.itemsize))
        np.multiply(windows, _HANN, out=buffer[:count, :_WINDOW])
        power = np.abs(scipy.fft.rfft(buffer[:count]))
        power *= power
        np.add((_mel_filters(bands) @ power.T).T, 2**-24, out=mel[start : start + count])
    np.log(mel, out=mel)
    # In float32 a silent band's mean is off by as much as the 1e-5 that it is then divided by.
    mel -= mel.mean(axis=0, dtype=np.float64).astype(np.float32)
    mel /= np.sqrt(np.einsum("fb,fb->b", mel, mel) / max(frames - 1, 1)) + 1e-5
    return mel
