"""Write a source as a checkpoint in its base's own layout, or as a PEFT adapter."""

import json
import logging
import math
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np
from tqdm import tqdm

from omni_jax.config import Json, read_json
from omni_jax.errors import UserError
from omni_jax.inputs.template import TEMPLATE_FILE, ChatTemplate, stored_template
from omni_jax.inputs.tokenizer import Tokenizer
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of
from omni_jax.weights.files import FLOAT_DTYPES, INDEX, save_tensors, weight_files
from omni_jax.weights.lora import factor_paths, is_adapter, layer_name
from omni_jax.weights.merge import Rounding, groups_within, tuned_tensors
from omni_jax.weights.names import UNUSED, tensor_name
from omni_jax.weights.peft import ADAPTER_CONFIG, Layout, needs_whole_weight, with_both_projections, write_adapter
from omni_jax.weights.side_files import others, own_files
from omni_jax.weights.source import Source

log = logging.getLogger(__name__)

_GENERATION = "generation_config.json"
_NAMES_SHOWN = 30


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2))


def _copy_own_files(source: Path, folder: Path) -> None:
    own = own_files(source) - {source / ADAPTER_CONFIG}
    for path in own:
        (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    if left := others(source, own | set(weight_files(source))):
        more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
        log.warning("Left out of the export, as not the model's own files: %s%s", ", ".join(left[:_NAMES_SHOWN]), more)


def _write_template(source: Source, folder: Path) -> None:
    """If training used another than the base's. Older loaders read it from the JSON files, so those follow."""
    template = source.conventions.chat_template
    if not template or template == stored_template(source.folder):
        return
    (folder / TEMPLATE_FILE).write_text(template, "utf-8")
    for file in (folder / "tokenizer_config.json", folder / "processor_config.json", folder / "chat_template.json"):
        if file.exists() and "chat_template" in (settings := read_json(file)):
            _write_json(file, settings | {"chat_template": template})


def _write_end_tokens(source: Source, folder: Path) -> None:
    """Training ends each reply with the template's end of turn. A base model's settings name only its end of text."""
    if not ((source.run or source.adapter) and (source.conventions.chat_template or stored_template(source.folder))):
        return
    tokenizer = Tokenizer(source.folder / "tokenizer.json")
    template = ChatTemplate(source.folder, tokenizer, source.conventions.chat_template)
    config = read_json(source.folder / "config.json")
    generation = read_json(file) if (file := source.folder / _GENERATION).exists() else {}
    places = (generation, config, config.get("text_config") or config.get("llm_config") or {})
    named = next((place["eos_token_id"] for place in places if place.get("eos_token_id") is not None), None)
    if named is None:
        named = tokenizer.controls.get(template.named_tokens.get("eos_token", ""), [])
    ends = named if isinstance(named, list) else [named]
    if template.end_of_turn not in ends:
        _write_json(folder / _GENERATION, generation | {"eos_token_id": [*ends, template.end_of_turn]})


def _require_finite(source: Source, name: str, value: np.ndarray) -> None:
    if not np.isfinite(value).all():
        place = f"The checkpoint {source.run.checkpoint}" if source.run else source.base
        raise UserError(f"{place} gives {name} values that are NaN, infinite or too large for {value.dtype}.")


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
        _require_finite(source, stored.name, values[name])
        rounding.add(stored.name, stored.read(), exact, values[name])
    return values


def write_checkpoint(source: Source, folder: Path, dtype: str | None, shard_bytes: int) -> Rounding:
    """One shard is in memory at a time. Remote code is copied, never imported."""
    _copy_own_files(source.folder, folder)
    _write_template(source, folder)
    _write_end_tokens(source, folder)
    if dtype:
        _write_json(folder / "config.json", _with_dtype(read_json(folder / "config.json"), dtype))

    rounding, shards = Rounding(), _shards(source, dtype, shard_bytes)

    def write_shard(file: str, names: list[str]) -> int:
        values = _rounded(source, set(names), dtype, rounding)
        for name in set(names) - set(values):
            value = source.stored[name].read()
            values[name] = value.astype(_file_dtype(source, name, dtype) or value.dtype, copy=False)
        named = {source.stored[name].name: value for name, value in values.items()}
        save_tensors(named, folder / file, source.conventions.as_metadata())
        return sum(value.nbytes for value in values.values())

    size = sum(write_shard(*shard) for shard in tqdm(shards.items(), unit="shard", disable=None))
    has_index = (source.folder / INDEX).exists()
    if has_index or len(shards) > 1:
        index = read_json(source.folder / INDEX) if has_index else {}
        index["metadata"] = index.get("metadata", {}) | {"total_size": size}
        index["weight_map"] = {source.stored[name].name: file for file, names in shards.items() for name in names}
        _write_json(folder / INDEX, index)
    return rounding


def _chosen_layout(source: Source, asked: Layout | None) -> Layout:
    """vLLM's, unless vLLM could not serve this adapter."""
    if outside := sorted(path for path in source.paths if not path.startswith("language.")):
        obstacle = f"vLLM adapts only the language model, and this adapter also changes {outside[0].partition('.')[0]}."
    elif source.adapter and source.adapter.whole:
        obstacle = f"vLLM takes no whole weights, and this adapter holds {min(source.adapter.whole)}."
    else:
        return asked or "vllm"
    if asked == "vllm":
        raise UserError(f"{obstacle} Use --format hf.")
    if asked is None:
        log.warning("%s It is written for PEFT with transformers. To serve it in vLLM, use --format hf.", obstacle)
    return "transformers"


def write_peft(source: Source, folder: Path, dtype: str, layout: Layout | None) -> Rounding:
    if not source.lora.rank:
        raise UserError("--format peft needs a model with adapters, and this one has none. Use --format hf.")
    if not_adapters := [path for path in source.paths if not is_adapter(path)]:
        raise UserError(
            f"This run also changed {tensor_name(not_adapters[0])}, which an adapter would leave out. Use --format hf."
        )
    layout = _chosen_layout(source, layout)
    shapes, rounding = weights_of(source.build(Execution())), Rounding()
    held = source.read_on_host({path: shapes[path] for path in source.paths})
    adapted = [path for path in shapes if factor_paths(path)[0] in held]
    whole = {
        tensor_name(path) for path in adapted if layout == "transformers" and needs_whole_weight(path, source.config)
    }
    whole |= set(source.adapter.whole if source.adapter else ())
    factors = {}
    for path in adapted:
        a, b = (held.pop(factor).astype(dtype, copy=False) for factor in factor_paths(path))
        for factor in (a, b):
            _require_finite(source, f"the adapter of {layer_name(path)}", factor)
        if tensor_name(path) not in whole:
            factors[path] = a, b
    if not factors:
        raise UserError("PEFT cannot load an adapter on a text-only model's out_proj alone. Use --format hf.")
    base = source.adapter.base if source.adapter else source.base
    if layout == "vllm":
        if any(".experts." in path or needs_whole_weight(path, source.config) for path in factors):
            log.info("This adapter is laid out for vLLM. For PEFT, export with --adapter_layout transformers.")
        factors = with_both_projections(factors)
    rounded = _rounded(source, whole, dtype, rounding)
    write_adapter(folder, base, source.config, source.lora, factors, rounded, layout, source.conventions.as_metadata())
    _write_template(source, folder)
    _write_end_tokens(source, folder)
    return rounding
