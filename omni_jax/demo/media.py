"""Pictures, videos and sounds whose content answers a question."""

import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from jaxtyping import UInt8
from PIL import Image

from omni_jax.inputs.audio import SAMPLE_RATE

type Random = np.random.Generator

_COLOURS = {"red": (220, 40, 40), "green": (40, 190, 60), "blue": (50, 80, 230), "yellow": (230, 210, 40)}
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_SOUNDS = ("rising", "falling", "beeping", "hissing")


def _disc(
    size: tuple[int, int], centre: np.ndarray, radius: float, colour: np.ndarray, random: Random
) -> UInt8[np.ndarray, "height width 3"]:
    inside = np.linalg.norm(np.moveaxis(np.indices(size), 0, -1) - centre, axis=-1) < radius
    return (np.where(inside[..., None], colour, 60) + random.normal(0, 6, (*size, 3))).clip(0, 255).astype(np.uint8)


def write_image(path: Path, colour: str, random: Random) -> None:
    height, width = random.integers(40, 90, 2).tolist()
    centre, tint = random.uniform(0.3, 0.7, 2) * (height, width), _COLOURS[colour] + random.normal(0, 12, 3)
    Image.fromarray(_disc((height, width), centre, random.uniform(12, 20), tint, random)).save(path)


def write_video(path: Path, direction: str, random: Random) -> None:
    start, step = random.uniform(28, 36, 2), random.uniform(6, 8) * np.array(_DIRECTIONS[direction])
    radius, colour = random.uniform(9, 12), random.uniform(170, 255, 3)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=64, pix_fmt="yuv420p")
        for time in range(4):
            frame = av.VideoFrame.from_ndarray(_disc((64, 64), start + time * step, radius, colour, random), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_sound(path: Path, kind: str, random: Random) -> None:
    progress = np.linspace(0, 1, int(random.uniform(0.5, 0.8) * SAMPLE_RATE))
    low, high = random.uniform(200, 400), random.uniform(2500, 4000)
    pitch = low * (high / low) ** {"rising": progress, "falling": 1 - progress}.get(kind, np.full_like(progress, 0.5))
    loudness: Any = {"beeping": np.sin(2 * np.pi * random.uniform(3, 5) * progress) > 0, "hissing": 0}.get(kind, 1)
    samples = 0.5 * loudness * np.sin(2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE) + random.normal(
        0, 0.01, len(progress)
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


class Task(NamedTuple):
    question: str
    answers: tuple[str, ...]
    suffix: str
    write: Callable[[Path, str, Random], None]


TASKS = {
    "image": Task("What colour is the disc?", tuple(_COLOURS), "png", write_image),
    "video": Task("Which way does it move?", tuple(_DIRECTIONS), "mp4", write_video),
    "audio": Task("What is this sound doing?", _SOUNDS, "wav", write_sound),
}
