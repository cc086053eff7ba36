"""Sound: its clips, and reading them as 16 kHz mono."""

import functools
import itertools
import math
import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from wave import Wave_read

import av
import numpy as np
import scipy.fft
import soxr
from av.audio.stream import AudioStream
from av.container import InputContainer
from jaxtyping import Float

from omni_jax.inputs.example import HOP, Clip
from omni_jax.inputs.mel import SAMPLE_RATE, log_mel
from omni_jax.inputs.source import Source, open_bytes, open_container, reading, require_span
from omni_jax.inputs.wav import open_plain_wav, wav_blocks

type Sound = Wave_read | InputContainer
type Samples = Float[np.ndarray, " samples"]
type Block = Float[np.ndarray, "samples channels"]

CLIP_SAMPLES = 30 * SAMPLE_RATE
MAX_HOURS = 24
_SHORTEST_TAIL = SAMPLE_RATE // 10
_LENGTH_TOLERANCE = SAMPLE_RATE // 4  # a lossy codec's packets tell its length only roughly
_SAME_SOUND_CORRELATION = 0.5  # of the samples, in every second
_QUIET = 1e-3  # of a clip's mean power: what is quieter than this, a lossy codec need not keep
_CODEC_DELAY = 8 * HOP  # an MP3 that does not state its encoder's delay starts up to this late
_EXACT_HEADERS = ("wav", "flac")
_BLOCK_SAMPLES = 1 << 16  # decoded at a time
_PROBED_SAMPLES, _MOST_PROBES = 1 << 12, 64
# The energy of the channels' sum, as a share of the sum of their energies. Unrelated channels give 1.
_CANCELLING = 0.05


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


def _channels(sound: Sound) -> int:
    return sound.getnchannels() if isinstance(sound, Wave_read) else _audio_stream(sound).codec_context.channels


def audio_clips(
    source: Source, start: float = 0.0, end: float | None = None, *, may_end_early: bool = False
) -> tuple[Clip, ...]:
    """Cut a recording, or a span of it in seconds, into clips of 30 s. Their lengths need no decoding.

    With `may_end_early`, as for a video's track, a span gives what sound there is, which may be none.
    """
    with _open_sound(source) as sound:
        duration, channels = _duration(sound), _channels(sound)
        total = math.ceil(duration * SAMPLE_RATE)
        if total <= 0:
            raise ValueError("it holds no sound")
        if (hours := total / SAMPLE_RATE / 3600) > MAX_HOURS:
            raise ValueError(f"it lasts {hours:,.1f} hours, and the limit is {MAX_HOURS}")
        first = round(min(start * SAMPLE_RATE, total))
        stop = total if end is None else round(min(end * SAMPLE_RATE, total))
        if not may_end_early:
            require_span(start, end, float(duration))
            if first == stop:
                raise ValueError("the span that the row asks for holds no sample")
    clips = []
    for at in range(first, stop, CLIP_SAMPLES):
        samples = min(CLIP_SAMPLES, stop - at)
        # What a cut leaves over is padded, as in serving; so is a sound with too few frames to standardise.
        padded = at > first or samples < 2 * HOP
        clips.append(Clip(source, at, samples, max(0, _SHORTEST_TAIL - samples) if padded else 0))
    if clips and channels > 1 and _may_cancel(source):
        list(_clip_samples(clips[:1]))  # it raises if they do, so that the row is bad before the first step
    return tuple(clips)


def _may_cancel(source: Source) -> bool:
    """From a glance at its first sound, which may follow a silence."""
    with _open_sound(source) as sound:
        for block in itertools.islice(_blocks(sound, size=_PROBED_SAMPLES)[1], _MOST_PROBES):
            if block.any():
                return _energy(_channel_sum(block)) < _CANCELLING * _energy(block)
    return False


def _channel_sum(block: Block) -> Samples:
    return functools.reduce(np.add, block.T)  # NumPy's own sum is slow along so short an axis


def _energy(samples: Samples | Block) -> float:
    return float(np.einsum("i,i->", samples.ravel(), samples.ravel()))  # BLAS would wake its threads


class _Mixer:
    """Averages the channels, and notices when that leaves nothing of them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._samples, self._apart, self._together = 0, 0.0, 0.0

    def __call__(self, block: Block) -> Samples:
        if block.shape[1] == 1:
            return block[:, 0]
        total = _channel_sum(block)
        self._samples += len(block)
        self._apart += _energy(block)
        self._together += _energy(total)
        return total / np.float32(block.shape[1])

    def check(self) -> None:
        """Judge what was mixed since the last check. A few samples may cancel by chance."""
        if self._samples >= _SHORTEST_TAIL and self._together < _CANCELLING * self._apart:
            raise ValueError("its channels cancel out when mixed to mono; invert one of them, or keep only one")
        self.forget()


def _blocks(sound: Sound, second: int = 0, size: int = _BLOCK_SAMPLES) -> tuple[int, Iterator[Block]]:
    """From a whole second on, with their sample rate, which only the first frame tells reliably."""
    if isinstance(sound, Wave_read):
        sound.setpos(min(second * sound.getframerate(), sound.getnframes()))
        return sound.getframerate(), wav_blocks(sound, size)
    stream = _audio_stream(sound)
    seeks = second > 0 and sound.format.name in _EXACT_HEADERS  # other formats do not tell the very sample reached
    if seeks and stream.time_base:
        sound.seek(int(second / stream.time_base), stream=stream)
    frames = sound.decode(stream)
    if (first := next(frames, None)) is None:
        return SAMPLE_RATE, iter(())
    # Planar frames are avoided: PyAV misreads those of eight or more channels.
    as_float = av.AudioResampler("flt", frame_size=size)
    early = second * first.rate - (round((first.time or 0) * first.rate) if seeks else 0)
    resampled = (block for frame in itertools.chain([first], frames, [None]) for block in as_float.resample(frame))
    blocks = (block.to_ndarray().reshape(-1, block.layout.nb_channels) for block in resampled)
    return first.rate, _without_first(early, blocks)


def _without_first(samples: int, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        if samples < len(block):
            yield block[max(samples, 0) :]
        samples -= len(block)


def _mono_blocks(sound: Sound, mix: _Mixer, second: int = 0) -> Iterator[Samples]:
    """At 16 kHz."""
    rate, blocks = _blocks(sound, second)
    resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for mono in map(mix, blocks):
        if not np.isfinite(mono).all():
            raise ValueError("it has samples that are not finite")
        yield resampler.resample_chunk(mono) if resampler else mono
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def read_audio(source: Source) -> Samples:
    """A whole recording as 16 kHz mono."""
    with _open_sound(source) as sound:
        return np.concatenate(list(_mono_blocks(sound, _Mixer())))


def _clip_samples(clips: Sequence[Clip]) -> Generator[Samples]:
    """Of clips that follow one another in one source, one at a time."""
    with _open_sound(clips[0].source) as sound:
        second = max(0, clips[0].start // SAMPLE_RATE - 1)  # the resampler needs a moment to settle
        mixer = _Mixer()
        blocks = _mono_blocks(sound, mixer, second)
        block, position = np.empty(0, np.float32), second * SAMPLE_RATE  # the latest block, and where it starts
        for clip in clips:
            samples = np.zeros(clip.samples + clip.silence, np.float32)
            end = clip.start + clip.samples
            while True:
                low, high = max(position, clip.start), min(position + len(block), end)
                if low < high:
                    samples[low - clip.start : high - clip.start] = block[low - position : high - position]
                else:
                    mixer.forget()
                if high == end or (following := next(blocks, None)) is None:
                    break
                block, position = following, position + len(block)
            if end - high > _LENGTH_TOLERANCE:
                raise ValueError(f"its sound ends at {high / SAMPLE_RATE:.2f} s, before its stated length")
            mixer.check()
            yield samples


def read_clips(clips: Sequence[Clip], bands: int) -> list[Float[np.ndarray, "frames bands"]]:
    """The features of clips that share a source. Spans that overlap or lie apart each get a pass of their own."""
    passes: list[list[Clip]] = []
    for clip in sorted(set(clips), key=lambda clip: clip.start):
        if passes and passes[-1][-1].start + passes[-1][-1].samples == clip.start:
            passes[-1].append(clip)
        else:
            passes.append([clip])
    features = {
        clip: log_mel(samples, bands) for run in passes for clip, samples in zip(run, _clip_samples(run), strict=True)
    }
    return [features[clip] for clip in clips]


def same_sound(first: Sequence[Clip], second: Sequence[Clip]) -> bool:
    """Whether two recordings are one, perhaps encoded twice. Only those of about equal length are decoded to see."""
    if first == second:
        return True
    if abs(sum(clip.samples for clip in first) - sum(clip.samples for clip in second)) > _LENGTH_TOLERANCE:
        return False
    with closing(_clip_samples(first)) as ours, closing(_clip_samples(second)) as theirs:
        pairs = enumerate(zip(ours, theirs, strict=False))
        # A last scrap may hold little but a codec's delay or padding.
        return all(_agree(a, b) for number, (a, b) in pairs if number == 0 or min(len(a), len(b)) > _LENGTH_TOLERANCE)


def _agree(a: Samples, b: Samples) -> bool:
    """Whether they correlate in every second that is not quiet, once one is moved by a codec's delay."""
    length = min(len(a), len(b))
    reach, size = min(_CODEC_DELAY, length // 4), scipy.fft.next_fast_len(length + _CODEC_DELAY, real=True)
    by_lag = scipy.fft.irfft(scipy.fft.rfft(a[:length], size) * scipy.fft.rfft(b[:length], size).conj(), size)
    lag = int(by_lag[np.arange(-reach, reach + 1)].argmax()) - reach
    a, b = a[max(lag, 0) : length + min(lag, 0)], b[max(-lag, 0) : length - max(lag, 0)]
    starts = np.linspace(0, len(a), max(1, len(a) // SAMPLE_RATE), endpoint=False, dtype=int)
    ab, aa, bb = (np.add.reduceat(product, starts) for product in (a * b, a * a, b * b))
    quiet = (aa <= _QUIET * aa.mean()) & (bb <= _QUIET * bb.mean())
    return bool((quiet | (ab > _SAME_SOUND_CORRELATION * np.sqrt(aa * bb))).all())
