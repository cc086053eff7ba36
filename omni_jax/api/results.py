"""Writing a command's results as JSONL. An output is replaced only once it is whole."""

import json
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
from etils import epath
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from omni_jax.api.datasets import InputSettings
from omni_jax.api.draft import Draft
from omni_jax.api.outputs import refuse_input
from omni_jax.api.session import ModelSettings, Session, start_jax
from omni_jax.claims import claim
from omni_jax.config import Json
from omni_jax.data.dataset import Dataset
from omni_jax.errors import UserError
from omni_jax.hosts import on_first_host
from omni_jax.paths import absolute_path, in_bucket

log = logging.getLogger(__name__)

type RowResult = tuple[int, list[Json]]  # a row's index and its lines; a skipped row has none

# These change no result, rounding aside.
_FREE_TO_CHANGE = (
    *("--output", "--mesh.", "--hosts.", "--kernels.", "--compile"),
    *("--batch_size", "--packing", "--max_buckets", "--prefill_chunk", "--skip_bad_rows"),
)
# These are compared by what they resolve to, so another path to the same file is no change.
_RESOLVED = ("--model", "--data", "--media_dir", "--chat_template", "--dtype")


@dataclass(frozen=True)
class RowJob:
    """Work that gives lines for each row of a dataset."""

    session: Session
    dataset: Dataset
    results: Callable[[Collection[int]], Iterator[RowResult]]  # of all rows but those given, in any order
    facts: Json = field(default_factory=dict)  # what else decides them

    def in_order(self) -> Iterator[Json]:
        waiting, following = {}, 0
        for index, lines in self.results(()):
            waiting[index] = lines
            while following in waiting:
                yield from waiting.pop(following)
                following += 1

    def identity(self, settings: ModelSettings) -> Json:
        """All that decides the results, by the name that a change of it is reported under."""
        source, files, flags = self.session.source, self.dataset.files, settings.flags()
        root = os.path.commonpath(files)  # with several files, their names are part of the rows' default ids
        return {
            **{flag: value for flag, value in flags.items() if not flag.startswith(_FREE_TO_CHANGE + _RESOLVED)},
            "--dtype": self.session.execution.dtype,
            "the weights": [source.fingerprint, source.run and source.run.fingerprint(), source.lora.scale],
            "the model's files": asdict(source.base_files),
            "the template, thinking mode or video frames": asdict(source.conventions),
            "the data": [self.dataset.fingerprint, self.dataset.contents],
            "the data's file names": [str(file.relative_to(root)) for file in files],
            **self.facts,
        }


def skip_or_refuse(settings: InputSettings, problem: str) -> None:
    """For a row that proves bad only when its media are decoded."""
    if not settings.skip_bad_rows:
        raise UserError(f"{problem}\nFix it, or leave it out with --skip_bad_rows true.")
    log.warning("Skipped %s", problem)


def _as_text(row: Json) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def _is_stream(output: str) -> bool:
    """A pipe or a device, which cannot be replaced."""
    path = Path(output).expanduser()
    is_descriptor = str(output).startswith(("/dev/std", "/dev/fd/"))  # the shell may have led it to a file
    return is_descriptor or (not in_bucket(output) and path.exists() and not (path.is_file() or path.is_dir()))


def _stream(rows: Iterable[Json], output: str | None) -> None:
    place = output if jax.process_index() == 0 else os.devnull
    with Path(place).expanduser().open("w", encoding="utf-8") if place else nullcontext(sys.stdout) as file:
        file.writelines(map(_as_text, rows))


@contextmanager
def _claimed(settings: ModelSettings, output: str) -> Iterator[epath.Path]:
    refuse_input(settings, output)
    target = absolute_path(output)
    with claim(target, target.with_name(f".{target.name}.claim")):
        yield target


def _replace(target: epath.Path, pieces: Iterable[bytes]) -> None:
    whole = target.with_name(f".{target.name}.tmp")
    try:
        with whole.open("wb") as file:
            file.writelines(pieces)
        whole.replace(target)
    finally:
        whole.unlink(missing_ok=True)


def write_lines(settings: ModelSettings, output: str | None, make_rows: Callable[[], Iterable[Json]]) -> None:
    """A few lines, to `output` or else to standard output."""
    if output is None or _is_stream(output):
        return _stream(make_rows(), output)
    with _claimed(settings, output) as target:
        pieces = [_as_text(row).encode() for row in make_rows()]
        on_first_host(lambda: _replace(target, pieces))


def write_rows(settings: ModelSettings, output: str | None, make_job: Callable[[], RowJob]) -> None:
    """To `output`, going on from the rows that the same job finished earlier; or else to standard output."""
    start_jax(settings)
    if output is None or _is_stream(output):
        return _stream(make_job().in_order(), output)
    with _claimed(settings, output) as target, ExitStack() as exits:
        job = make_job()
        if not in_bucket(target) and target.exists() and job.dataset.reads(Path(target)):
            raise UserError(f"--output {output} is a file that the data names. Name a new file.")
        draft = exits.enter_context(Draft(target, job.identity(settings))) if jax.process_index() == 0 else None
        end, gaps = on_first_host(lambda: _as_end_and_gaps(draft.rows if draft else ()))
        done = set(range(end)) - set(gaps)
        if done:
            log.info("Going on from the %d rows of %d that are finished.", len(done), len(job.dataset))
        bar = tqdm(initial=len(done), total=len(job.dataset), unit="row", mininterval=1, disable=draft is None)
        with logging_redirect_tqdm(), bar:
            for index, lines in job.results(done):
                if draft:
                    draft.add(index, "".join(map(_as_text, lines)).encode(errors="backslashreplace"))
                bar.update()
        on_first_host(lambda: _replace(target, draft.in_order() if draft else ()))


def _as_end_and_gaps(indices: Collection[int]) -> tuple[int, list[int]]:
    """Rows finish nearly in order, so this is a short message for the other hosts."""
    end = max(indices, default=-1) + 1
    return end, [index for index in range(end) if index not in indices]
