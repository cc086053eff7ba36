"""Where a run reports: metrics.jsonl, TensorBoard and a progress bar."""

import json
import math
import re
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

import jax
from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from omni_jax.paths import in_bucket

METRICS = "metrics.jsonl"
_ON_THE_BAR = ("loss", "reward", "eval_loss", "eval_accuracy", "tokens_per_second")


def read_metrics(folder: epath.Path) -> list[dict[str, float]]:
    """What a crash leaves, a line cut short or a stretch of NUL bytes, is left out."""
    text = (folder / METRICS).read_bytes() if (folder / METRICS).exists() else b""
    lines = []
    for piece in re.split(rb"[\0\n]+", text):
        with suppress(ValueError, RecursionError):
            if isinstance(line := json.loads(piece), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines


class Reporter:
    """Only the first host writes. Objects in a bucket cannot be appended to, so those are uploaded at each `sync`."""

    def __init__(self, folder: epath.Path, first_step: int, last_step: int) -> None:
        self.history = [line for line in read_metrics(folder) if line["step"] < first_step]  # the rest runs again
        self._folder, self._writes, self._exits = folder, jax.process_index() == 0, ExitStack()
        if not self._writes:
            return
        remote = in_bucket(folder)
        self._local = Path(self._exits.enter_context(tempfile.TemporaryDirectory()) if remote else folder)
        self._exits.callback(self._upload)
        draft = self._local / f"{METRICS}.tmp"
        draft.write_text("".join(json.dumps(line) + "\n" for line in self.history))
        self._file = self._exits.enter_context(draft.replace(self._local / METRICS).open("a", buffering=1))
        # SummaryWriter writes from a thread. On a full disk that thread dies, and the run would wait for it for ever.
        (self._local / "tensorboard").mkdir(exist_ok=True)
        self._board = self._exits.enter_context(closing(EventsWriter(str(self._local / "tensorboard" / "events"))))
        start = SessionLog(status=SessionLog.START)  # TensorBoard then drops what it holds from this step on
        self._board.write_event(Event(wall_time=time.time(), step=first_step, session_log=start))
        self._exits.enter_context(logging_redirect_tqdm())
        self._bar = self._exits.enter_context(tqdm(initial=first_step - 1, total=last_step, unit="step", mininterval=1))
        self._shown: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def report(self, step: int, metrics: dict[str, float]) -> None:
        # JSON has no NaN.
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self.history.append(line)  # type: ignore[arg-type]
        if not self._writes:
            return
        self._file.write(json.dumps(line) + "\n")
        scalars = [
            Summary.Value(tag=name, simple_value=value) for name, value in metrics.items() if math.isfinite(value)
        ]
        self._board.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
        self._board.flush()
        self._shown |= {name: metrics[name] for name in _ON_THE_BAR if name in metrics}
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()

    def sync(self) -> None:
        if self._writes:
            self._upload()

    def _upload(self) -> None:
        if str(self._local) == str(self._folder):
            return
        for file in filter(Path.is_file, self._local.rglob("*")):
            target = self._folder / file.relative_to(self._local).as_posix()
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
