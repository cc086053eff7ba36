"""Videos: their sampled frames as tubelets, with a grid and labels."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from jaxtyping import Float, Real

from omni_jax.batch import MERGE, PATCHES_PER_TOKEN
from omni_jax.config import FrameRule, VisionConfig
from omni_jax.inputs.example import Clip, Frame, Grid, Tubelet, round_up
from omni_jax.inputs.footage import Footage, decode_frames, scan_video
from omni_jax.inputs.image import image_size, read_image
from omni_jax.inputs.pixels import RESIZING_THREADS, to_patches
from omni_jax.inputs.source import Media, Source
from omni_jax.inputs.timeline import whole_milliseconds

type Sample = tuple[tuple[Frame, ...], tuple[float, ...]]  # frames, and the times that the model is told


@dataclass(frozen=True)
class Video:
    """The sampled frames of a file, or of a list of pictures."""

    source: Source
    grid: Grid
    frames: tuple[Frame, ...]
    seconds: tuple[float, ...]
    sample: Callable[[int], Sample]  # anew, with at most so many frames
    has_sound: bool = False
    sound: tuple[Clip, ...] = ()  # its track, where that is to be heard

    def thinned(self, most: int) -> Self:
        if most >= len(self.frames):
            return self
        frames, seconds = self.sample(most)
        return replace(self, frames=frames, seconds=seconds)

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


def sample_video(media: Media, config: VisionConfig, rule: FrameRule) -> Video:
    """Choose its frames, without decoding them."""
    if media.frames:
        sizes = [image_size(picture) for picture in media.frames]  # all of them, so that a bad one is found now
        size, has_sound = sizes[0], False
        sample = partial(_sample_pictures, media.frames, media.frame_rate or rule.fps)
    else:
        footage = scan_video(media.source, media.start, media.end)
        size, has_sound = footage.size, footage.has_sound
        sample = partial(_sample_footage, footage, rule)
    return Video(media.source, video_grid(*size, config), *sample(rule.most), sample, has_sound)


def _sample_footage(footage: Footage, rule: FrameRule, most: int) -> Sample:
    chosen, seconds = footage.timeline.choose(rule, most)
    return tuple(map(footage.frame, chosen)), tuple(seconds.tolist())


def _sample_pictures(pictures: Sequence[Source], rate: float, most: int) -> Sample:
    """The row's author has sampled them already, so all are kept that there is room for."""
    chosen = np.linspace(0, len(pictures) - 1, min(most, len(pictures)), dtype=int)
    frames = tuple(Frame(number, None, pictures[number]) for number in chosen.tolist())
    return frames, tuple(whole_milliseconds(chosen, rate).tolist())


def _pictures(source: Source, frames: Sequence[Frame]) -> Generator[tuple[Frame, Real[np.ndarray, "height width 3"]]]:
    yield from ((frame, read_image(frame.picture)) for frame in frames if frame.picture is not None)
    if in_file := sorted((frame for frame in frames if frame.picture is None), key=lambda frame: frame.timestamp):
        yield from zip(in_file, decode_frames(source, in_file), strict=True)


def read_tubelets(tubelets: Sequence[Tubelet], config: VisionConfig) -> list[Float[np.ndarray, "patches values"]]:
    """The patches, each (frame, channel, y, x), of tubelets that share a source and a grid."""
    source, grid = tubelets[0].source, tubelets[0].grid
    pixels = np.empty((len(tubelets), grid.patches, config.tubelet_frames, config.patch_values), np.float32)
    places: dict[Frame, list[tuple[int, int]]] = {}
    for index, tubelet in enumerate(tubelets):
        for offset, frame in enumerate(tubelet.frames):
            places.setdefault(frame, []).append((index, offset))

    def cut(frame: Frame, picture: Real[np.ndarray, "height width 3"]) -> None:
        patches = to_patches(picture, grid, config, threads=1)
        for index, offset in places[frame]:
            pixels[index, :, offset] = patches

    # Frames are resized while the next are decoded. Only a few wait, since they are large.
    jobs: deque[Future[None]] = deque()
    with closing(_pictures(source, list(places))) as pictures, ThreadPoolExecutor(RESIZING_THREADS) as pool:
        for frame, picture in pictures:
            jobs.append(pool.submit(cut, frame, picture))
            if len(jobs) > RESIZING_THREADS:
                jobs.popleft().result()
    for job in jobs:
        job.result()
    return list(pixels.reshape(len(tubelets), grid.patches, -1))
