"""Video files: finding their frames from the packets, and decoding only those that are wanted."""

import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from av.video.stream import VideoStream
from jaxtyping import Int, UInt8

from omni_jax.inputs.example import Frame
from omni_jax.inputs.source import Source, open_container, require_span
from omni_jax.inputs.timeline import Timeline

MAX_FRAME_PIXELS = 36_000_000  # 8K
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
_PHOTO_BRANDS = ("heic", "heix", "mif1", "avif")  # FFmpeg would give one tile of the photo as a video
_EXACT_SEEKING = ("mov", "matroska")  # other containers may land past the keyframe asked for


@dataclass(frozen=True, eq=False)
class Footage:
    """Every frame of a file, or of a span of it."""

    size: tuple[int, int]  # height and width, when upright
    timeline: Timeline
    timestamps: Int[np.ndarray, " frames"]
    seek_points: Int[np.ndarray, " keyframes"]
    has_sound: bool

    def frame(self, number: int) -> Frame:
        timestamp = int(self.timestamps[number])
        passed = np.searchsorted(self.seek_points, timestamp, side="right")
        return Frame(timestamp, int(self.seek_points[passed - 1]) if passed else None)


def _video_stream(container: InputContainer) -> VideoStream:
    if container.metadata.get("major_brand") in _PHOTO_BRANDS:
        raise ValueError("it is a photo; give it as an image")
    decodable = (stream for stream in container.streams.video if stream.codec_context)
    streams = [stream for stream in decodable if Disposition.attached_pic not in stream.disposition]
    if not streams:
        raise ValueError("it has no video stream")
    stream = next((stream for stream in streams if stream.frames != 1), streams[0])  # a still may come first
    if (pixels := stream.codec_context.width * stream.codec_context.height) > MAX_FRAME_PIXELS:
        raise ValueError(f"its frames have {pixels:,} pixels, and the limit is {MAX_FRAME_PIXELS:,}")
    return stream


def scan_video(source: Source, start: float = 0.0, end: float | None = None) -> Footage:
    """From a pass over the packets."""
    with open_container(source) as container:
        stream = _video_stream(container)
        durations, keyframes = {}, []  # by timestamp
        first: list[VideoFrame] = []
        for packet in container.demux(stream):
            # PyAV tells a video's rotation only on a decoded frame.
            first = first or stream.decode(packet)
            if packet.pts is not None and not packet.is_discard:
                durations[packet.pts] = packet.duration or 0
                if packet.is_keyframe:
                    keyframes.append(packet.pts)
        timestamps = np.array(sorted(durations), np.int64)
        if first and first[0].pts is not None:  # a cut may start with frames that refer to what was cut off
            timestamps = timestamps[timestamps >= first[0].pts]
        if not (first and len(timestamps) and stream.time_base):
            raise ValueError("it has no frames with timestamps")

        tick = float(stream.time_base)
        seconds = (timestamps - timestamps[0]) * tick
        duration = seconds[-1] + durations[int(timestamps[-1])] * tick
        rates = tuple(float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate)
        timeline = Timeline(seconds, duration, rates, _stated_frames(container, stream, rates))
        if start or end is not None:
            require_span(start, end, duration)
            shown, timeline = timeline.span(start, np.inf if end is None else end)
            timestamps = timestamps[shown]

        size = (first[0].height, first[0].width)
        seek_points = keyframes if container.format.name.startswith(_EXACT_SEEKING) else []
        return Footage(
            size[::-1] if round(first[0].rotation / 90) % 2 else size,
            timeline,
            timestamps,
            np.unique(seek_points)[1:],
            bool(container.streams.audio),
        )


def _stated_frames(container: InputContainer, stream: VideoStream, rates: Sequence[float]) -> int:
    """As OpenCV counts them for vLLM. Matroska states only a duration, which a longer sound track stretches."""
    if stream.frames or not (rates and container.duration):
        return stream.frames
    return int(container.duration / av.time_base * rates[0] + 0.5)


def decode_frames(source: Source, frames: Sequence[Frame]) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
    """The given frames, in order, decoding as few others as the codec allows."""
    with open_container(source) as container:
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
            yield _as_shown(found)


@functools.lru_cache(maxsize=16)
def _tone_mapper(*_: object) -> tuple[VideoReformatter, "threading.Lock"]:
    """One for each kind of frame, since FFmpeg takes seconds to build its tables. vLLM's decoder uses the same ones."""
    return VideoReformatter(), threading.Lock()


def _as_shown(frame: VideoFrame) -> UInt8[np.ndarray, "height width 3"]:
    """Upright RGB from 0 to 255."""
    if frame.color_trc in _HDR_TRANSFERS:
        mapper, lock = _tone_mapper(frame.width, frame.height, frame.format.name, frame.color_trc)
        with lock:
            shown = mapper.reformat(
                frame, format="rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709
            )
        picture = shown.to_ndarray()
    else:
        picture = frame.to_ndarray(format="rgb24")
    return np.rot90(picture, round(frame.rotation / 90))
