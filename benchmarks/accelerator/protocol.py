"""What passes between the processes, and how both sides are timed. It needs neither JAX nor torch."""

import json
import math
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type Record = dict[str, Any]

# Rounding sends some tokens to other experts, which moves a model's gradients by a fifth. So the routers' biases arrive
# large enough to fix the choice, for the check, and each side zeroes them before it is timed.
ROUTER_BIAS = "e_score_correction_bias"
LEARNING_RATE, LORA_RANK = 1e-5, 16
_SAMPLES = 4096
_ROUND_SECONDS = 0.1


class Tiled(NamedTuple):
    """An array made on the device by repeating `values`. Drawing billions on the host would take minutes."""

    values: np.ndarray
    shape: tuple[int, ...]
    dtype: str = "bfloat16"


class Case(NamedTuple):
    name: str
    kind: str
    inputs: dict[str, Tiled]
    flops: float | None = None
    least_bytes: float | None = None
    pattern: str | None = None  # its layers, if they are not those of the job's config


class Job(NamedTuple):
    platform: str
    small: bool
    config: dict[str, Any]
    cases: list[Case]
    records: Path

    @staticmethod
    def given() -> "Job":
        return pickle.loads(Path(sys.argv[1]).read_bytes())

    def read(self) -> list[Record]:
        """A process that ran out of time may have left half a line."""
        return [json.loads(line) for line in self.records.read_text().split("\n")[:-1]]

    @contextmanager
    def recording(self, side: str, case: str, setting: str = "") -> Iterator[Record]:
        """Saves what is put in the record, and any failure, at once: the process may be stopped at any time."""
        record: Record = {"side": side, "case": case, "setting": setting}
        try:
            yield record
        except Exception as error:  # compilers, drivers and absent packages refuse in many ways
            record["failure"] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        with self.records.open("a") as file:
            print(json.dumps(record), file=file)


def with_layers(config: dict[str, Any], pattern: str | None) -> dict[str, Any]:
    pattern = pattern or config["hybrid_override_pattern"]
    return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def sample_places(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Where the sides' results are compared."""
    return np.unravel_index(np.random.default_rng(0).integers(math.prod(shape), size=_SAMPLES), shape)


def median_seconds(work: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    """Of a call that has run before. Short calls are queued back to back, so that launching overlaps running."""

    def mean_of(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls - 1):
            work()
        wait(work())
        return (time.perf_counter() - started) / calls

    calls = min(50, math.ceil(_ROUND_SECONDS / mean_of(1)))
    return statistics.median(mean_of(calls) for _ in range(5))
