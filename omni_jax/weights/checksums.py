"""Whether a saved checkpoint is still as it was written. Orbax itself keeps no checksum of an array's values."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import tensorstore
from etils import epath
from orbax.checkpoint import v1 as ocp

from omni_jax.errors import UserError, first_cause
from omni_jax.hosts import gather_news
from omni_jax.paths import files_in, in_bucket

_READERS = 8
_METADATA = "_CHECKPOINT_METADATA"  # Orbax writes it more than once, so it has no checksum
_WRITER = re.compile(r"ocdbt\.process_(\d+)")
_LIST = re.compile(r"checksums\.(\d+)")  # one for each host that saved

type _Listed = dict[str, tuple[int, str | None]]  # each file's size and SHA-256
type _Check = Callable[[], str | None]  # gives what is wrong


class DamagedCheckpoint(UserError):
    def __init__(self, checkpoint: epath.Path, cause: str) -> None:
        super().__init__(f"The checkpoint {checkpoint} is damaged: {cause}.")


def _sha256(file: epath.Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]


def _writer(entry: epath.Path) -> int:
    """The host that wrote a file or a folder of one of the checkpoint's parts."""
    return int(match[1]) if (match := _WRITER.fullmatch(entry.name)) else 0


def _files_of(host: int, checkpoint: epath.Path) -> Iterator[epath.Path]:
    """No host enters another's folder: on a pod, that would be thousands of requests from each."""
    for part in [path for path in checkpoint.iterdir() if path.is_dir()]:
        for entry in part.iterdir():
            if _writer(entry) == host:
                yield from files_in(entry) if entry.is_dir() else [entry]


def write_checksums(checkpoint: epath.Path) -> None:
    """Each host lists the files that it wrote. A bucket guards its own bytes, so there only sizes are listed."""

    def describe(name: str) -> tuple[int, str | None]:
        file = checkpoint / name
        return file.stat().length, None if in_bucket(file) else _sha256(file)

    names = [file.relative_to(checkpoint).as_posix() for file in _files_of(jax.process_index(), checkpoint)]
    with ThreadPoolExecutor(_READERS) as pool:
        listed = dict(zip(names, pool.map(describe, names), strict=True))
    draft = checkpoint / f"checksums.{jax.process_index()}.tmp"
    draft.write_text(json.dumps(listed, indent=1))
    draft.replace(draft.with_suffix(""))


def _read_lists(checkpoint: epath.Path) -> dict[int, _Listed]:
    """By host. Format 1 has none, and a kill or a power cut just after the save may have cost some."""
    lists = {}
    for file in sorted(checkpoint.iterdir()):
        if (host := _LIST.fullmatch(file.name)) and (text := file.read_bytes().strip(b"\0")):
            lists[int(host[1])] = {name: (size, digest) for name, (size, digest) in json.loads(text).items()}
    return lists


def _compare(checkpoint: epath.Path, name: str, size: int, digest: str | None) -> str | None:
    file = checkpoint / name
    if not file.exists():
        return f"{name} is missing"
    if (found := file.stat().length) != size:
        return f"{name} has {found:,} bytes, where {size:,} were written"
    return f"{name} has changed since it was written" if digest and digest != _sha256(file) else None


def _trial_reads(part: epath.Path) -> Iterator[_Check]:
    """Without checksums, reading every stored value at least finds files that are missing or cut short."""
    base = f"{part}/" if in_bucket(part) else {"driver": "file", "path": f"{part}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()

    def read(key: bytes) -> str | None:
        try:
            store.read(key).result()
        except ValueError:
            return f"{part.name}/{key.decode()} cannot be read"
        return None

    if not (keys := sorted(store.list().result())):
        yield lambda: f"{part.name} holds no arrays"
    yield from (partial(read, key) for key in keys)


def _checks(checkpoint: epath.Path, arrays: Collection[str], others: Collection[str]) -> Sequence[_Check]:
    lists, parts = _read_lists(checkpoint), tuple(f"{part}/" for part in (*arrays, *others))
    files = [(name, *entry) for listed in lists.values() for name, entry in listed.items() if name.startswith(parts)]
    checks: list[_Check] = [partial(_compare, checkpoint, *file) for file in files]
    writers = {_writer(entry) for part in arrays for entry in (checkpoint / part).iterdir()}
    if not (writers and writers <= set(lists)):
        checks += [check for part in arrays for check in _trial_reads(checkpoint / part)]
    return checks


def verify(checkpoint: epath.Path, arrays: Collection[str], others: Collection[str] = ()) -> None:
    """Raise DamagedCheckpoint unless these parts are whole. Every host calls this, and reads a share of the files."""
    try:
        checks = _checks(checkpoint, arrays, others)
    except (FileNotFoundError, ValueError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(checkpoint, first_cause(error)) from None
    with ThreadPoolExecutor(_READERS) as pool:
        results = pool.map(lambda check: check(), checks[jax.process_index() :: jax.process_count()])
        problem = next(filter(None, results), None)
    if problems := gather_news(problem):
        raise DamagedCheckpoint(checkpoint, problems[0])
    try:
        json.loads((checkpoint / _METADATA).read_bytes())
        for part in arrays:
            ocp.metadata(checkpoint, part)
        for part in others:
            ocp.load_checkpointables(checkpoint, {part: None})
    except Exception as error:  # Orbax raises whatever its parsers do
        raise DamagedCheckpoint(checkpoint, first_cause(error)) from None
