"""A checkpoint's safetensors files: what they hold, and reading any slice of it."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from omni_jax.config import read_json
from omni_jax.errors import UserError
from omni_jax.weights.names import released_name

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
FLOAT_DTYPES: dict[str, DTypeLike] = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}


class Stored(NamedTuple):
    file: Path
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self, index: tuple[slice, ...] | None = None) -> np.ndarray:
        # Closing the file each time unmaps it, so that pages already read stop counting as this process's memory.
        with safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


class Located(NamedTuple):
    name: str  # an absolute folder, or a Hub id
    folder: Path
    revision: str | None = None  # the commit, if it came from the Hub


def locate(model: str, *, weights: bool = True, revision: str | None = None) -> Located:
    """A local folder as it is, or a Hub id downloaded to the Hub's cache. The id may end in @REVISION."""
    if (folder := Path(model).expanduser()).is_dir():
        return Located(str(folder.resolve()), folder.resolve())
    name, _, named_revision = model.partition("@")
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or folder.parent.is_dir():
        raise UserError(f"The model {model!r} is neither a folder nor a Hub id (owner/name).")
    skipped = ["*.bin", "*.pt", "*.nemo", *([] if weights else ["*.safetensors"])]
    try:
        snapshot = huggingface_hub.snapshot_download(name, revision=named_revision or revision, ignore_patterns=skipped)
    except (OSError, ValueError) as error:
        raise UserError(f"The model {model!r} is not a folder, and the Hub did not provide it: {error}") from None
    return Located(name, Path(snapshot), Path(snapshot).name)


def metadata_of(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def tensors_in(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return [Stored(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the weights in {path}: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    if not (weight_map := read_json(folder / INDEX).get("weight_map")):
        raise UserError(f"{folder / INDEX} has no `weight_map`, which says what file holds each tensor.")
    return sorted(folder / name for name in set(weight_map.values()))


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """By name in the released Omni layout."""
    stored: dict[str, Stored] = {}
    for tensor in itertools.chain.from_iterable(map(tensors_in, weight_files(folder))):
        if (first := stored.setdefault(released_name(tensor.name), tensor)) is not tensor:
            raise UserError(f"{first.name} in {first.file} is there again, as {tensor.name} in {tensor.file.name}.")
    return stored


def save_tensors(values: Mapping[str, np.ndarray], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """safetensors writes an array's memory whatever its strides, to a file that only its owner can read."""
    contiguous = {name: np.require(value, requirements="C") for name, value in values.items()}
    try:
        save_file(contiguous, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise UserError(f"Cannot write {path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)


def fingerprint(stored: dict[str, Stored]) -> str:
    """Tells checkpoints apart by every small tensor and three rows of every large one, wherever the files lie."""
    digests = {}
    for path, in_file in itertools.groupby(stored.values(), lambda tensor: tensor.file):
        with safe_open(path, "numpy") as file:
            for _, name, shape, _ in in_file:
                if math.prod(shape) <= 2**16:
                    samples = [file.get_tensor(name)]
                else:
                    samples = [file.get_slice(name)[row : row + 1] for row in sorted({0, shape[0] // 2, shape[0] - 1})]
                digests[name] = hashlib.sha256(b"".join(sample.tobytes() for sample in samples)).hexdigest()
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()
