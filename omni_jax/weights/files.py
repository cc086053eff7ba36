"""A checkpoint's safetensors files: what they hold, and reading any slice of it."""

import hashlib
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from omni_jax.config import read_json
from omni_jax.errors import UserError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
FLOAT_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32}


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def read(self, index: tuple[slice, ...] | None = None) -> np.ndarray:
        # Closing the file each time unmaps it, so that pages already read stop counting as this process's memory.
        with safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


def checkpoint_folder(model: str, *, weights: bool = True) -> Path:
    """A local folder as it is, or a Hub id downloaded to the Hub's cache."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if model.count("/") != 1 or model.startswith((".", "/", "~")) or folder.parent.is_dir():
        raise UserError(f"The model {model!r} is neither a folder nor a Hub id (owner/name).")
    skipped = ["*.bin", "*.pt", "*.nemo", *([] if weights else ["*.safetensors"])]
    try:
        return Path(huggingface_hub.snapshot_download(model, ignore_patterns=skipped))
    except (OSError, ValueError) as error:
        raise UserError(f"The model {model!r} is not a folder, and the Hub did not provide it: {error}") from None


def stored_tensors(folder: Path) -> dict[str, Stored]:
    names = set(read_json(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else {SINGLE_FILE}
    stored = {}
    for path in sorted(folder / name for name in names):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    stored[name] = Stored(path, name, tuple(tensor.get_shape()), tensor.get_dtype())
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {path}: {error}") from None
    return stored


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
