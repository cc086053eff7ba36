"""Fill a model from a checkpoint. Each device's shard is read straight from the files."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from flax import nnx

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of
from omni_jax.weights.files import FLOAT_DTYPES, Stored
from omni_jax.weights.names import LAYER_SCALE, UNUSED, Tensor, tensor_name, tensors, unwrapped

_NAMED_PROBLEMS = 12
_READERS = 4
_READ_BYTES = 32 << 20
_ALIGNMENT = 64


def as_stored(config: OmniConfig, stored: Mapping[str, Stored]) -> OmniConfig:
    """With what only the tensors tell. transformers saves no multi-token prediction head, yet keeps its settings."""
    if not any(name.startswith("mtp.") for name in stored):
        config = replace(config, language=replace(config.language, mtp_pattern=""))
    if config.vision and (prefix := stored.get(tensor_name("vision.patch_generator.prefix"))) and prefix.shape:
        config = replace(config, vision=replace(config.vision, prefix_tokens=prefix.shape[0]))
    return config


def check_tensors(model: Omni, stored: Mapping[str, Stored]) -> None:
    expected = {tensor.name: tensor.shape for tensor in tensors(weights_of(model))}
    problems = [f"missing tensor {unwrapped(name, model.config)}" for name in expected if name not in stored]
    for name, tensor in stored.items():
        if LAYER_SCALE.fullmatch(name) and (tensor.read() != 1).any():
            problems.append(f"tensor {tensor.name} is not all ones, and this model has no layer scale")
        elif name not in expected:
            problems += [] if UNUSED.fullmatch(name) else [f"unexpected tensor {tensor.name}"]
        elif tensor.dtype not in FLOAT_DTYPES:
            problems.append(f"tensor {tensor.name} is quantised to {tensor.dtype}")
        elif tensor.shape != expected[name]:
            problems.append(
                f"tensor {tensor.name} has shape {tensor.shape}, where config.json implies {expected[name]}"
            )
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
    first, rest, rows_a_read = index[0], index[1:], max(1, _READ_BYTES // shard[:1].nbytes)

    def read_layer(row: int) -> None:
        shard[row] = stored[parts[first.start + row].name].read(rest)

    def read_rows(low: int) -> None:
        high = min(low + rows_a_read, len(shard))
        shard[low:high] = stored[parts[0].name].read((slice(first.start + low, first.start + high), *rest))

    if parts[0].layer is not None:
        list(pool.map(read_layer, range(len(shard))))
    else:
        list(pool.map(read_rows, range(0, len(shard), rows_a_read)))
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
