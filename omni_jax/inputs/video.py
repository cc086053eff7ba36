"""Videos: which frames are sampled, their grid and their labels, and decoding only those frames."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.stream import VideoStream
from jaxtyping import Float, Int, UInt8

from omni_jax.batch import MERGE, PATCHES_PER_TOKEN
from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Clip, Frame, Grid, Tubelet, round_up
from omni_jax.inputs.pixels import RESIZING_THREADS, to_patches
from omni_jax.inputs.source import Source, open_container

FRAMES_PER_SECOND = 2
MAX_FRAMES = 256  # the most that the model card names
MAX_FRAME_PIXELS = 36_000_000  # 8K
_CLOCK_TOLERANCE = 0.0015  # seconds; Matroska rounds times to milliseconds
_EXACT_SEEKING = ("mov", "matroska")  # other containers may land past the keyframe asked for


@dataclass(frozen=True)
class Video:
    """The sampled frames of a file."""

    source: Source
    grid: Grid
    frames: tuple[Frame, ...]
    seconds: tuple[float, ...]
    has_sound: bool
    sound: tuple[Clip, ...] = ()  # its track, where that is to be heard

    def thinned(self, count: int) -> Self:
        """At most `count` frames, spread evenly from the first to the last."""
        kept = np.linspace(0, len(self.frames) - 1, min(count, len(self.frames))).round().astype(int)
        return replace(self, frames=tuple(self.frames[i] for i in kept), seconds=tuple(self.seconds[i] for i in kept))

    def tubelets(self, config: VisionConfig, pruning: float = 0.0) -> Iterator[tuple[str, Tubelet]]:
        """Each tubelet, after the text that introduces it."""
        size = config.tubelet_frames
        count, each = -(-len(self.frames) // size), self.grid.patches // PATCHES_PER_TOKEN
        later = max(0, int(count * each * (1 - pruning)) - each)
        shares = [(later + place) // (count - 1) if pruning else None for place in range(count - 1)]
        for first, share in zip(range(0, len(self.frames), size), [None, *shares], strict=True):
            frames = self.frames[first : first + size]
            times = enumerate(self.seconds[first : first + size], first + 1)
            label = " and ".join(f"frame {number} sampled at {time:.2f} seconds" for number, time in times)
            frames += frames[-1:] * (size - len(frames))
            yield f"{label.capitalize()}: ", Tubelet(self.source, self.grid, config.prefix_tokens, frames, share)


def video_grid(height: int, width: int, config: VisionConfig) -> Grid:
    target = config.video_patches
    if config.video_keeps_aspect:
        aspect = width / height
        sides = [max(1, round(math.sqrt(target / aspect))), max(1, round(math.sqrt(target * aspect)))]
    else:
        sides = [math.isqrt(target) // MERGE * MERGE] * 2
    larger = Grid(*(max(MERGE, round_up(side, MERGE)) for side in sides))
    return larger if larger.patches <= target else Grid(*(max(MERGE, side - side % MERGE) for side in sides))


def _video_stream(container: InputContainer) -> VideoStream:
    if not container.streams.video or not container.streams.video[0].codec_context:
        raise ValueError("it has no video stream")
    stream = container.streams.video[0]
    if (pixels := stream.codec_context.width * stream.codec_context.height) > MAX_FRAME_PIXELS:
        raise ValueError(f"its frames have {pixels:,} pixels, and the limit is {MAX_FRAME_PIXELS:,}")
    return stream


def _upright(frame: VideoFrame) -> UInt8[np.ndarray, "height width 3"]:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def sample_video(source: Source, config: VisionConfig) -> Video:
    """Choose frames from a pass over the packets."""
    with open_container(source) as container:
        stream = _video_stream(container)
        shown, keyframes, has_sound = [], [], bool(container.streams.audio)
        first: list[VideoFrame] = []
        for packet in container.demux(stream):
            # PyAV tells a video's rotation only on a decoded frame.
            first = first or stream.decode(packet)
            if packet.pts is not None and not packet.is_discard:
                shown.append(packet.pts)
                if packet.is_keyframe:
                    keyframes.append(packet.pts)
        if first and first[0].pts is not None:  # a cut may start with frames that refer to what was cut off
            shown = [timestamp for timestamp in shown if timestamp >= first[0].pts]
        if not (first and shown and stream.time_base):
            raise ValueError("it has no frames with timestamps")
        size = (first[0].height, first[0].width)
        height, width = size[::-1] if round(first[0].rotation / 90) % 2 else size
        timestamps = np.unique(shown)
        seconds = (timestamps - timestamps[0]) * float(stream.time_base)
        labels = _label_times(seconds, [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate])
        seek_points = np.unique(keyframes)[1:] if container.format.name.startswith(_EXACT_SEEKING) else np.empty(0)

    chosen = _nearest_frames(seconds)
    passed = np.searchsorted(seek_points, timestamps[chosen], side="right")
    frames = tuple(
        Frame(int(timestamp), int(seek_points[count - 1]) if count else None)
        for timestamp, count in zip(timestamps[chosen], passed, strict=True)
    )
    grid = video_grid(height, width, config)
    return Video(source, grid, frames, tuple(labels[chosen].tolist()), has_sound).thinned(MAX_FRAMES)


def _nearest_frames(seconds: Float[np.ndarray, " frames"]) -> Int[np.ndarray, " sampled"]:
    """The frames that are nearest to some tick of the sampling clock."""
    borders = np.append((seconds[1:] + seconds[:-1]) / 2, seconds[-1] + _CLOCK_TOLERANCE)
    ticks_so_far = np.floor(borders * FRAMES_PER_SECOND) + 1
    return np.flatnonzero(np.diff(ticks_so_far, prepend=0))


def _label_times(seconds: Float[np.ndarray, " frames"], rates: Sequence[float]) -> Float[np.ndarray, " frames"]:
    """At a constant rate the model was trained on frames of whole milliseconds: frame 30 at 30 a second is 0.99."""
    index = np.arange(len(seconds))
    for rate in rates:
        if np.abs(seconds - index / rate).max() <= _CLOCK_TOLERANCE:
            return index * int(1000 / rate) / 1000
    return seconds


def _decode(container: InputContainer, frames: Sequence[Frame]) -> Iterator[VideoFrame]:
    """The given frames, in order, decoding as few others as the codec allows."""
    stream = _video_stream(container)
    stream.codec_context.thread_type = "AUTO"
    wanted = {frame.timestamp for frame in frames}

    def onwards() -> Iterator[VideoFrame]:
        for packet in container.demux(stream):
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from stream.decode(packet)

    decoded, keyframe = onwards(), None
    for frame in frames:
        if frame.keyframe is not None and frame.keyframe != keyframe:
            container.seek(frame.keyframe, stream=stream)
            decoded, keyframe = onwards(), frame.keyframe
        found = next((candidate for candidate in decoded if candidate.pts == frame.timestamp), None)
        if found is None or found.is_corrupt:
            raise ValueError(f"its frame with timestamp {frame.timestamp} is missing or damaged")
        yield found


def read_tubelets(tubelets: Sequence[Tubelet], config: VisionConfig) -> list[Float[np.ndarray, "patches values"]]:
    """The patches, each (frame, channel, y, x), of tubelets that share a source and a grid."""
    source, grid = tubelets[0].source, tubelets[0].grid
    pixels = np.empty((len(tubelets), grid.patches, config.tubelet_frames, config.patch_values), np.float32)
    places: dict[Frame, list[tuple[int, int]]] = {}
    for index, tubelet in enumerate(tubelets):
        for offset, frame in enumerate(tubelet.frames):
            places.setdefault(frame, []).append((index, offset))
    frames = sorted(places, key=lambda frame: frame.timestamp)

    def cut(frame: Frame, picture: UInt8[np.ndarray, "height width 3"]) -> None:
        patches = to_patches(picture, grid, config, threads=1)
        for index, offset in places[frame]:
            pixels[index, :, offset] = patches

    # Frames are resized while the next are decoded. Only a few wait, since they are large.
    jobs: deque[Future[None]] = deque()
    with open_container(source) as container, ThreadPoolExecutor(RESIZING_THREADS) as pool:
        for frame, decoded in zip(frames, _decode(container, frames), strict=True):
            jobs.append(pool.submit(cut, frame, _upright(decoded)))
            if len(jobs) > RESIZING_THREADS:
                jobs.popleft().result()
    for job in jobs:
        job.result()
    return list(pixels.reshape(len(tubelets), grid.patches, -1))
