"""Fill a model from a checkpoint. Each device's shard is read straight from the files."""

import itertools
import math
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from flax import nnx

from omni_jax.errors import UserError
from omni_jax.model.state import Weights, weights_of
from omni_jax.weights.files import FLOAT_DTYPES, Stored
from omni_jax.weights.names import UNUSED, Tensor, tensors

_NAMED_PROBLEMS = 12
_READERS = 4
_READ_BYTES = 32 << 20
_ALIGNMENT = 64


def check_tensors(model: nnx.Module, stored: Mapping[str, Stored]) -> None:
    expected = {tensor.name: tensor.shape for tensor in tensors(weights_of(model))}
    problems = [f"unexpected tensor {name}" for name in stored if name not in expected and not UNUSED.fullmatch(name)]
    for name, shape in expected.items():
        if name not in stored:
            problems.append(f"missing tensor {name}")
        elif stored[name].shape != shape:
            problems.append(f"tensor {name} has shape {stored[name].shape}, where config.json implies {shape}")
        elif stored[name].dtype not in FLOAT_DTYPES:
            problems.append(f"tensor {name} is quantised to {stored[name].dtype}")
    if problems:
        more = [f"and {len(problems) - _NAMED_PROBLEMS} more"] if len(problems) > _NAMED_PROBLEMS else []
        raise UserError("\n  ".join(["The checkpoint does not match its config:", *problems[:_NAMED_PROBLEMS], *more]))


def stored_dtypes(model: nnx.Module, stored: Mapping[str, Stored]) -> dict[str, np.dtype]:
    return {tensor.path: np.dtype(FLOAT_DTYPES[stored[tensor.name].dtype]) for tensor in tensors(weights_of(model))}


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """XLA's CPU adopts an aligned array, where it would copy another."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    return raw[offset : offset + size].view(dtype).reshape(shape)


def _read_shard(
    parts: list[Tensor],
    stored: Mapping[str, Stored],
    target: jax.ShapeDtypeStruct,
    pool: ThreadPoolExecutor,
    index: tuple[slice, ...] | None,
) -> np.ndarray:
    index = tuple(slice(*piece.indices(size)) for piece, size in zip(index or (), target.shape, strict=True))
    shard = _aligned_empty(tuple(piece.stop - piece.start for piece in index), target.dtype)
    first, rest = index[0], index[1:]

    def read_layer(row: int) -> None:
        shard[row] = stored[parts[first.start + row].name].read(rest)

    def read_rows(rows: Collection[int]) -> None:
        low, high = min(rows), max(rows) + 1
        shard[low:high] = stored[parts[0].name].read((slice(first.start + low, first.start + high), *rest))

    if parts[0].layer is not None:
        list(pool.map(read_layer, range(len(shard))))
    else:
        list(pool.map(read_rows, itertools.batched(range(len(shard)), max(1, _READ_BYTES // shard[:1].nbytes))))
    return shard


def read_weights(targets: Weights, stored: Mapping[str, Stored]) -> Weights:
    """Arrays with the dtypes and shardings of `targets`."""
    with ThreadPoolExecutor(_READERS) as pool:
        return {
            path: jax.make_array_from_callback(
                target.shape, target.sharding, partial(_read_shard, list(tensors({path: target})), stored, target, pool)
            )
            for path, target in targets.items()
        }
