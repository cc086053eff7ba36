"""Write a source as a checkpoint in its base's own layout, or as a PEFT adapter."""

import json
import math
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from omni_jax.config import Json, read_json
from omni_jax.errors import UserError
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of
from omni_jax.weights.files import FLOAT_DTYPES, INDEX, save_tensors
from omni_jax.weights.lora import factor_paths, is_adapter
from omni_jax.weights.merge import Rounding, groups_within, tuned_tensors
from omni_jax.weights.names import UNUSED, tensor_name
from omni_jax.weights.peft import ADAPTER_CONFIG, needs_whole_weight, write_adapter
from omni_jax.weights.run import RECORD
from omni_jax.weights.source import Source

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".nemo", ".gguf"}


def _side_files(folder: Path) -> Iterator[Path]:
    """Everything but weights, hidden folders, and runs or other models that lie inside."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            if not _WEIGHT_SUFFIXES & set(path.suffixes) and path.name != ADAPTER_CONFIG:
                yield path
        elif not path.name.startswith((".", "__pycache__")) and not any(
            (path / mark).exists() for mark in (RECORD, "config.json", ADAPTER_CONFIG)
        ):
            yield from _side_files(path)


def _with_dtype(config: Json, dtype: str) -> Json:
    """Loaders take a checkpoint's dtype from its config."""
    nested = {
        key: _with_dtype(value, dtype)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def _file_dtype(source: Source, name: str, dtype: str | None, *, tuned: bool = False) -> np.dtype | None:
    """None for a tensor of integers. A router's bias is never rounded: its last bits choose experts."""
    if (stored := FLOAT_DTYPES.get(source.stored[name].dtype)) is None:
        return None
    is_bias = name.endswith("e_score_correction_bias")
    if dtype == "float32" or (is_bias and tuned):
        return np.dtype(np.float32)
    return np.dtype(stored if dtype is None or is_bias or UNUSED.fullmatch(name) else dtype)


def _shards(source: Source, dtype: str | None, shard_bytes: int) -> dict[str, list[str]]:
    """The source's own files, unless one would be too large to hold."""
    files: dict[Path, dict[str, int]] = {}
    for name, tensor in source.stored.items():
        itemsize = (_file_dtype(source, name, dtype) or np.dtype(np.int64)).itemsize
        files.setdefault(tensor.file, {})[name] = math.prod(tensor.shape) * itemsize
    groups = [group for sizes in files.values() for group in groups_within(sizes, shard_bytes)]
    if len(groups) == len(files):
        return {file.name: group for file, group in zip(files, groups, strict=True)}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def _rounded(source: Source, names: Collection[str], dtype: str | None, rounding: Rounding) -> dict[str, np.ndarray]:
    """Those of `names` that training changed."""
    values = {}
    for name, exact in tuned_tensors(source, names):
        stored = source.stored[name]
        values[name] = exact.astype(_file_dtype(source, name, dtype, tuned=True))
        rounding.add(stored.name, stored.read(), exact, values[name])
    return values


def write_checkpoint(source: Source, folder: Path, dtype: str | None, shard_bytes: int) -> Rounding:
    """One shard is in memory at a time. Remote code is copied, never imported."""
    for path in list(_side_files(source.folder)):
        (copy := folder / path.relative_to(source.folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    if dtype:
        (folder / "config.json").write_text(json.dumps(_with_dtype(read_json(folder / "config.json"), dtype), indent=2))

    rounding, shards = Rounding(), _shards(source, dtype, shard_bytes)

    def write_shard(file: str, names: list[str]) -> int:
        values = _rounded(source, set(names), dtype, rounding)
        for name in set(names) - set(values):
            value = source.stored[name].read()
            values[name] = value.astype(_file_dtype(source, name, dtype) or value.dtype, copy=False)
        save_tensors({source.stored[name].name: value for name, value in values.items()}, folder / file)
        return sum(value.nbytes for value in values.values())

    size = sum(write_shard(*shard) for shard in tqdm(shards.items(), unit="shard", disable=None))
    has_index = (source.folder / INDEX).exists()
    if has_index or len(shards) > 1:
        index = read_json(source.folder / INDEX) if has_index else {}
        index["metadata"] = index.get("metadata", {}) | {"total_size": size}
        index["weight_map"] = {source.stored[name].name: file for file, names in shards.items() for name in names}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return rounding


def write_peft(source: Source, folder: Path, dtype: str) -> Rounding:
    if not source.lora.rank:
        raise UserError("--format peft needs a model with adapters, and this one has none. Use --format hf.")
    if others := [path for path in source.paths if not is_adapter(path)]:
        raise UserError(
            f"This run also changed {tensor_name(others[0])}, which an adapter would leave out. Use --format hf."
        )
    shapes, rounding = weights_of(source.build(Execution())), Rounding()
    held = source.read_on_host({path: shapes[path] for path in source.paths})
    adapted = [path for path in shapes if factor_paths(path)[0] in held]
    whole = {tensor_name(path) for path in adapted if needs_whole_weight(path, source.config)}
    whole |= set(source.adapter.whole if source.adapter else ())
    factors = {}
    for path in adapted:
        a, b = (held.pop(factor).astype(dtype, copy=False) for factor in factor_paths(path))
        if tensor_name(path) not in whole:
            factors[path] = a, b
    if not factors:
        raise UserError("PEFT cannot load an adapter on a text-only model's out_proj alone. Use --format hf.")
    base = source.adapter.base if source.adapter else source.base
    write_adapter(folder, base, source.config, source.lora, factors, _rounded(source, whole, dtype, rounding))
    return rounding
