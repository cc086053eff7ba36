"""Sound: its clips, reading it as 16 kHz mono, and its log-mel features."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from wave import Wave_read

import av
import numpy as np
import scipy.fft
import scipy.sparse
import soxr
from av.audio.stream import AudioStream
from av.container import InputContainer
from jaxtyping import Float
from transformers.audio_utils import mel_filter_bank

from omni_jax.inputs.example import HOP, Clip
from omni_jax.inputs.source import Source, open_bytes, open_container, reading
from omni_jax.inputs.wav import open_plain_wav, wav_blocks

type Sound = Wave_read | InputContainer

SAMPLE_RATE = 16_000
CLIP_SAMPLES = 30 * SAMPLE_RATE
MAX_HOURS = 24
_SHORTEST_TAIL = SAMPLE_RATE // 10
_LENGTH_TOLERANCE = SAMPLE_RATE // 4  # a lossy codec's packets tell its length only roughly
_SAME_SOUND_CORRELATION = 0.7  # of standardised features
_CODEC_DELAY_FRAMES = 8  # an MP3 that does not state its encoder's delay starts up to this late
_EXACT_HEADERS = ("wav", "flac")
_FFT, _WINDOW, _PRE_EMPHASIS = 512, 400, 0.97
_HANN = np.hanning(_WINDOW).astype(np.float32)
_BLOCK_SAMPLES = 1 << 16  # decoded at a time
_BLOCK_FRAMES = 128  # of the spectrogram at a time, so that they stay in cache


@contextmanager
def _open_sound(source: Source) -> Iterator[Sound]:
    with reading(source), open_bytes(source) as file:
        if wav := open_plain_wav(file):
            yield wav
            return
    with open_container(source) as container:
        yield container


def _audio_stream(container: InputContainer) -> AudioStream:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise ValueError("it has no audio stream")
    return container.streams.audio[0]


def _duration(sound: Sound) -> Fraction:
    """In seconds: from the header where that is exact, else from the packets."""
    if isinstance(sound, Wave_read):
        return Fraction(sound.getnframes(), sound.getframerate())
    stream = _audio_stream(sound)
    if not (stream.time_base and stream.codec_context.rate):
        raise ValueError("it states no sample rate")
    if sound.format.name in _EXACT_HEADERS and stream.duration:
        return stream.duration * stream.time_base
    start, end, skipped, previous = None, 0, 0, 0
    for packet in sound.demux(stream):
        duration = packet.duration or 0
        if packet.pts is not None:
            start = packet.pts if start is None else start
            end = packet.pts + duration
        if packet.has_sidedata("skip_samples"):
            delay, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
            skipped += delay + (padding if duration >= previous else 0)  # some containers have cut it off already
        previous = duration
    return (end - (start or 0)) * stream.time_base - Fraction(skipped, stream.codec_context.rate)


def audio_clips(source: Source) -> tuple[Clip, ...]:
    """Cut a recording into clips of 30 s, without decoding it."""
    with _open_sound(source) as sound:
        total = math.ceil(_duration(sound) * SAMPLE_RATE)
        if total <= 0:
            raise ValueError("it holds no sound")
        if (hours := total / SAMPLE_RATE / 3600) > MAX_HOURS:
            raise ValueError(f"it lasts {hours:,.1f} hours, and the limit is {MAX_HOURS}")
    clips = []
    for start in range(0, total, CLIP_SAMPLES):
        samples = min(CLIP_SAMPLES, total - start)
        # What a cut leaves over is padded, as in serving; so is a sound with too few frames to standardise.
        padded = start > 0 or samples < 2 * HOP
        clips.append(Clip(source, start, samples, max(0, _SHORTEST_TAIL - samples) if padded else 0))
    return tuple(clips)


def _mono_blocks(sound: Sound) -> Iterator[Float[np.ndarray, " samples"]]:
    """At 16 kHz."""
    if isinstance(sound, Wave_read):
        rate, blocks = sound.getframerate(), wav_blocks(sound, _BLOCK_SAMPLES)
    else:
        rate, blocks = _decoded_blocks(sound)
    mixed = (
        block[:, 0] if block.shape[1] == 1 else functools.reduce(np.add, block.T) / np.float32(block.shape[1])
        for block in blocks
    )
    resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for mono in mixed:
        if not np.isfinite(mono).all():
            raise ValueError("it has samples that are not finite")
        yield resampler.resample_chunk(mono) if resampler else mono
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _decoded_blocks(container: InputContainer) -> tuple[int, Iterator[Float[np.ndarray, "samples channels"]]]:
    """With their sample rate, which only the first frame tells reliably."""
    frames = container.decode(_audio_stream(container))
    if (first := next(frames, None)) is None:
        return SAMPLE_RATE, iter(())
    # Planar frames are avoided: PyAV misreads those of eight or more channels.
    as_float = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
    blocks = (block for frame in itertools.chain([first], frames, [None]) for block in as_float.resample(frame))
    return first.rate, (block.to_ndarray().reshape(-1, block.layout.nb_channels) for block in blocks)


def read_audio(source: Source) -> Float[np.ndarray, " samples"]:
    """A whole recording as 16 kHz mono."""
    with _open_sound(source) as sound:
        return np.concatenate(list(_mono_blocks(sound)))


def read_clips(clips: Sequence[Clip], bands: int) -> list[Float[np.ndarray, "frames bands"]]:
    """The features of clips that share a source. One clip's samples are held at a time."""
    features = {}
    with _open_sound(clips[0].source) as sound:
        blocks = _mono_blocks(sound)
        block, position = np.empty(0, np.float32), 0  # the latest block, and where it starts
        for clip in sorted(clips, key=lambda clip: clip.start):
            samples = np.zeros(clip.samples + clip.silence, np.float32)
            end = clip.start + clip.samples
            while True:
                low, high = max(position, clip.start), min(position + len(block), end)
                if low < high:
                    samples[low - clip.start : high - clip.start] = block[low - position : high - position]
                if high == end or (following := next(blocks, None)) is None:
                    break
                block, position = following, position + len(block)
            if end - high > _LENGTH_TOLERANCE:
                raise ValueError(f"its sound ends at {high / SAMPLE_RATE:.2f} s, before its stated length")
            features[clip] = log_mel(samples, bands)
    return [features[clip] for clip in clips]


def same_sound(first: Sequence[Clip], second: Sequence[Clip]) -> bool:
    """Whether two recordings are one, perhaps encoded twice. Only those of about equal length are decoded to see."""
    lengths = [clips[-1].start + clips[-1].samples for clips in (first, second)]
    if first[0].source == second[0].source or abs(lengths[0] - lengths[1]) > _LENGTH_TOLERANCE:
        return first[0].source == second[0].source
    a, b = (read_clips(clips[:1], 16)[0] for clips in (first, second))
    frames = min(len(a), len(b))
    lags = range(min(_CODEC_DELAY_FRAMES, frames // 4) + 1)
    correlations = ((x[lag:frames] * y[: frames - lag]).mean() for x, y in ((a, b), (b, a)) for lag in lags)
    return bool(max(correlations) > _SAME_SOUND_CORRELATION)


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
