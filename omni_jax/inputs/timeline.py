"""When a video's frames are shown, and which of them the model sees."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from omni_jax.config import FrameRule

_CLOCK_TOLERANCE = 0.0015  # seconds; Matroska rounds times to milliseconds
_JITTER = 0.05  # seconds; a phone's frames stray from their clock, and now and then it drops one


@dataclass(frozen=True, eq=False)
class Timeline:
    seconds: Float[np.ndarray, " frames"]  # of every frame, from 0
    duration: float
    rates: tuple[float, ...]  # frames a second as the file states them, the likeliest first
    stated_frames: int = 0  # how many frames the header implies, if it does

    def span(self, start: float, end: float) -> tuple[slice, Self]:
        """Which frames are shown from `start` to `end`, and their timeline as if they were a file of their own."""
        first, stop = np.searchsorted(self.seconds, np.array([start, end]) - _CLOCK_TOLERANCE).tolist()
        if first == stop:  # no frame starts within it, so the one before stays on the screen
            first, stop = max(first - 1, 0), max(stop, 1)
        seconds = self.seconds[first:stop] - self.seconds[first]
        duration = min(end, self.duration) - start
        return slice(first, stop), replace(self, seconds=seconds, duration=duration, stated_frames=0)

    def choose(self, rule: FrameRule, most: int) -> tuple[Int[np.ndarray, " chosen"], Float[np.ndarray, " chosen"]]:
        """The frames that the model sees, and the times that it is told. `most` thins them to fit a row."""
        rate = self._constant_rate(rule)
        if rule.spacing == "even":
            chosen = self._even(rate, rule.fps, min(rule.most, most))
        else:
            chosen = _thinned(_thinned(self._nearest(rule.fps), rule.most), most)
        return chosen, whole_milliseconds(chosen, rate) if rate else self.seconds[chosen]

    def _constant_rate(self, rule: FrameRule) -> float | None:
        index = np.arange(len(self.seconds))
        for rate in self.rates:
            tolerance = min(_JITTER, 1 / rate) if rule.spacing == "even" else _CLOCK_TOLERANCE
            if np.abs(self.seconds - index / rate).max() <= max(tolerance, _CLOCK_TOLERANCE):
                return rate
        return None

    def _even(self, rate: float | None, fps: float, most: int) -> Int[np.ndarray, " chosen"]:
        """vLLM's frames. It believes a header that counts one frame too many or too few, and so may miss the last."""
        frames = len(self.seconds)
        total = self.stated_frames if rate and self.stated_frames and abs(self.stated_frames - frames) <= 1 else frames
        duration = total / rate if rate else self.duration
        count = max(1, math.floor(min(total, most, duration * fps)))
        chosen = np.linspace(0, total - 1, count, dtype=int)
        return chosen[chosen < frames]

    def _nearest(self, fps: float) -> Int[np.ndarray, " chosen"]:
        """The frames that are nearest to some tick of a clock."""
        borders = np.append((self.seconds[1:] + self.seconds[:-1]) / 2, self.seconds[-1] + _CLOCK_TOLERANCE)
        ticks_so_far = np.floor(borders * fps) + 1
        return np.flatnonzero(np.diff(ticks_so_far, prepend=0))


def whole_milliseconds(numbers: Int[np.ndarray, " frames"], rate: float) -> Float[np.ndarray, " frames"]:
    """The times of frames at a constant rate, as the model was trained on them: frame 30 at 30 a second is 0.99."""
    return numbers * int(1000 / rate) / 1000


def _thinned(chosen: Int[np.ndarray, " chosen"], most: int) -> Int[np.ndarray, " fewer"]:
    return chosen[np.linspace(0, len(chosen) - 1, min(most, len(chosen))).round().astype(int)]
