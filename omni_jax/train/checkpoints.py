"""Saving a run."""

import collections
import contextlib
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Self

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from omni_jax.claims import claim
from omni_jax.errors import UserError, first_cause
from omni_jax.hosts import on_first_host
from omni_jax.model.state import weights_of
from omni_jax.train.resume import Progress
from omni_jax.train.trainer import Trainer
from omni_jax.weights.checksums import write_checksums
from omni_jax.weights.run import CHECKPOINTS, DAMAGED, INHERITED, RunRecord, latest_step, saved_steps

log = logging.getLogger(__name__)


def claim_run(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {folder} is a file; training needs a folder.")
    return claim(folder, folder / ".claim")


def _set_aside_after(folder: epath.Path, start: int) -> None:
    """The checkpoints that the resume passed over. Their steps will be saved again."""
    for step in saved_steps(folder):
        if step > start:
            (folder / DAMAGED).mkdir(exist_ok=True)
            places = (folder / DAMAGED / f"{step}.{number}" for number in itertools.count(1))
            place = next(place for place in places if not place.exists())
            (folder / CHECKPOINTS / str(step)).rename(place)
            log.warning("The damaged checkpoint of step %d is now in %s.", step, place)


@contextlib.contextmanager
def _saving(place: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore raises in a plain Exception
        raise UserError(f"Cannot save {place}: {first_cause(error)}. Earlier checkpoints are kept.") from None


def _list_when_saved(checkpoint: epath.Path, saved: Future[None]) -> None:
    """The checkpoint is whole without its checksums, so a failure here does not stop the run."""
    if saved.exception():
        return
    try:
        write_checksums(checkpoint)
    except Exception as error:  # gcsfs's errors are no OSErrors
        log.warning("%s is saved without checksums: %s.", checkpoint, first_cause(error))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs the failure that it then raises."""
    return not record.exc_info


class Checkpoints:
    """Saves in the background, under the caller's claim. Leaving the `with` block waits for the last save.

    A checkpoint's checksums are taken after it is complete, and may overlap the next save.
    """

    def __init__(self, folder: epath.Path, record: RunRecord, trainer: Trainer, start: int) -> None:
        """`start` is the step of the checkpoint that the trainer was loaded from, or 0."""

        def prepare() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            kind, kernels = jax.local_devices()[0].device_kind, trainer.frozen.execution.kernels
            replace(record, device_kind=kind, kernels=kernels).write(folder)
            _set_aside_after(folder, start)

        on_first_host(prepare)
        if record.inherited and latest_step(folder) is None:
            frozen = weights_of(trainer.frozen)
            inherited = {"weights": {path: frozen[path] for path in record.inherited}}
            with _saving(folder / INHERITED):
                ocp.save_checkpointables(folder / INHERITED, inherited, overwrite=True)
                write_checksums(folder / INHERITED)
        self.newest = start
        self._trainer, self._folder = trainer, folder / CHECKPOINTS
        self._checkpointer = ocp.training.Checkpointer(
            self._folder,
            preservation_policy=ocp.training.preservation_policies.LatestN(record.keep_checkpoints),
            cleanup_tmp_directories=True,
        )
        self._keep = record.keep_checkpoints or 1
        self._watcher, self._lister = ThreadPoolExecutor(1, "save"), ThreadPoolExecutor(1, "checksums")
        self._pending: Future[None] | None = None
        self._lists = collections.deque[Future[None]]()  # the oldest first

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_has_no_traceback)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._watcher.shutdown(wait=False)
        self._lister.shutdown(wait=False)
        if kind is None or jax.process_count() == 1:  # after a failure, other hosts may never reach the barrier
            self.wait()
            self._checkpointer.close()
            logging.getLogger("absl").removeFilter(_has_no_traceback)

    def wait(self, unlisted: int = 0) -> None:
        """For the last save, and for the checksums of all but the newest `unlisted` checkpoints."""
        if self._pending:
            self._pending.result()
        while len(self._lists) > unlisted:
            self._lists.popleft().result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self._pending.result()

    def save(self, progress: Progress) -> None:
        self.wait(unlisted=self._keep - 1)  # this save deletes the others
        checkpoint = self._folder / str(progress.step)
        contents = {
            "weights": self._trainer.changing,
            "moments": self._trainer.state.moments._asdict(),
            "progress": asdict(progress),
        }
        with _saving(checkpoint):
            response = self._checkpointer.save_checkpointables_async(progress.step, contents, force=True)

        def finish() -> None:
            with _saving(checkpoint):
                response.result()

        self.newest, self._pending = progress.step, self._watcher.submit(finish)
        self._lists.append(self._lister.submit(_list_when_saved, checkpoint, self._pending))
