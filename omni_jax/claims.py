"""One job at a time writes an output. The claim of a job that dies ends by itself."""

import contextlib
import errno
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from omni_jax.errors import UserError
from omni_jax.hosts import on_first_host
from omni_jax.paths import in_bucket

log = logging.getLogger(__name__)

_RENEWAL_SECONDS, _EXPIRY_SECONDS = 15.0, 90.0
_POLL_SECONDS = 2.0  # a bucket takes one write a second to the same name
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as Lustre, NFS and FUSE say it, depending on the mount


class _Taken(Exception):
    """A living job holds the claim."""


@contextlib.contextmanager
def claim(output: epath.Path, marker: epath.Path) -> Iterator[None]:
    """Hold `output` for this job, through a `marker` file that exists only meanwhile. Every host calls this."""
    with contextlib.ExitStack() as held:

        def take() -> None:
            try:
                held.enter_context(_lease(marker) if in_bucket(marker) else _lock(Path(marker)))
            except _Taken:
                raise UserError(f"Another job is writing {output}. Wait for it, or choose another --output.") from None

        on_first_host(take)
        yield


@contextlib.contextmanager
def _lock(marker: Path) -> Iterator[None]:
    """The operating system releases it when the process ends, however that happens."""
    new_folders = [folder for folder in marker.parents if not folder.exists()]
    marker.parent.mkdir(parents=True, exist_ok=True)
    # filelock's own fallback is a file that would outlive a job killed on another machine.
    lock = filelock.FileLock(marker, thread_local=False, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        held.callback(_remove_if_empty, new_folders)
        try:
            held.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise _Taken from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            held.enter_context(_lease(epath.Path(f"{marker}.lease")))
        held.callback(marker.unlink, missing_ok=True)
        yield


def _remove_if_empty(folders: list[Path]) -> None:
    """Only a job that wrote nothing leaves them so."""
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _read(marker: epath.Path) -> str | None:
    try:
        return marker.read_text()
    except FileNotFoundError:
        return None


def _wait_for_expiry(marker: epath.Path) -> None:
    """A lease is alive while its text keeps changing, so no two machines' clocks are compared."""
    if (first := _read(marker)) is None:
        return
    log.info("%s is claimed. Waiting up to %d seconds to see whether its job is alive.", marker.parent, _EXPIRY_SECONDS)
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if (text := _read(marker)) is None:
            return
        if text != first:
            raise _Taken


@contextlib.contextmanager
def _lease(marker: epath.Path) -> Iterator[None]:
    """Where there are no locks, as in a bucket, the holder renews the marker until it ends."""
    _wait_for_expiry(marker)
    owner, ended = uuid.uuid4().hex, threading.Event()
    renewals = (f"{owner} {number:012}" for number in itertools.count())
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text(ours := next(renewals))
    time.sleep(_POLL_SECONDS)
    if _read(marker) != ours:  # of two jobs that start together, the later write wins
        raise _Taken

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # gcsfs's errors are no OSErrors. Several renewals fit in an expiry
                marker.write_text(next(renewals))

    renewing = threading.Thread(target=renew, name="lease", daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        marker.unlink(missing_ok=True)
