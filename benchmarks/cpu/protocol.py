"""What both sides share. Each task runs in a process of its own and prints one line of JSON."""

import json
import resource
import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    tokens_per_second: float
    values: Sequence[float] = ()  # that the two sides must agree on
    settings: str = ""


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def best_seconds(work: Callable[[], object], repeats: int = 2) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def serve(*tasks: Callable[[Path, Path], Result]) -> None:
    name, model, data = sys.argv[1:]
    result = next(task for task in tasks if task.__name__ == name)(Path(model), Path(data))
    print(json.dumps(result._asdict() | {"peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))
