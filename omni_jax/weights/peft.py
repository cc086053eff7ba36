"""PEFT's adapter format, both ways.

Its names are those of transformers' modules, which split the ViT's qkv in three. transformers fuses a layer's experts
into one parameter, while vLLM wants a pair of factors for each expert, and neither reads the other's layout.
Reading takes both, and the checkpoint's own names too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from einops import rearrange
from jaxtyping import Float

from omni_jax.config import Json, OmniConfig, read_json
from omni_jax.errors import UserError
from omni_jax.model.omni import Omni
from omni_jax.model.state import Weights, weights_of
from omni_jax.weights.files import FLOAT_DTYPES, Stored, save_tensors, tensors_in
from omni_jax.weights.lora import Lora, adaptable_layers, factor_paths, layer_name
from omni_jax.weights.names import Tensor, released_name, tensors, transformers_name, unwrapped

type Layout = Literal["vllm", "transformers"]
type Factors = dict[str, tuple[np.ndarray, np.ndarray]]  # a and b, by the path of the adapted weight

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_QKV = re.compile(r"(vision_model\..+)\.attention\.([qkv])_proj")
_FUSED_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)?")
# Each of these changes what the factors mean, or what they stand on.
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "use_dora", "use_qalora", "use_bdlora", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "revision"),
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# PEFT's stacked factors: experts are the major axis of A and the minor axis of B.
_A, _FUSED_A = "experts rank inputs", "(experts rank) inputs"
_B, _FUSED_B = "experts outputs rank", "outputs (rank experts)"


class _Update(NamedTuple):
    """To some rows of one of the checkpoint's tensors."""

    a: Float[np.ndarray, "rank inputs"]
    b: Float[np.ndarray, "outputs rank"]
    third: int | None = None  # of the ViT's qkv


def adapter_base(folder: Path) -> str:
    if not isinstance(base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"), str) or not base:
        raise UserError(f"{folder / ADAPTER_CONFIG} does not name its checkpoint in base_model_name_or_path.")
    return base


def _settings(file: Path) -> Json:
    raw = read_json(file)
    refused = [key for key in _UNSUPPORTED if raw.get(key)]
    refused += ["peft_type"] * (raw.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (raw.get("init_lora_weights", True) not in _KEEPS_THE_BASE)
    refused += [key for key in ("r", "lora_alpha") if not (isinstance(raw.get(key), int | float) and raw[key] > 0)]
    if refused:
        raise UserError(f"{file} sets {refused[0]} to {raw.get(refused[0])!r}; only plain LoRA is supported.")
    return raw


def _updates(module: str, update: _Update, settings: Json, modules: Mapping[str, object]) -> dict[str, _Update]:
    """What one of PEFT's modules does, by layer of the checkpoint."""
    if match := _QKV.fullmatch(module):
        return {f"{match[1]}.attn.qkv": update._replace(third="qkv".index(match[2]))}
    rank = settings["r"]
    if (match := _FUSED_EXPERTS.fullmatch(module)) and len(update.a) == update.b.shape[1] and not len(update.a) % rank:
        # PEFT wraps up_proj first and down_proj around it, and its keys name neither.
        ends = settings.get("target_parameters") or ()
        down = transformers_name(f"{match[1]}.down_proj")
        is_down = not match[2] and (f"{module}.base_layer" in modules or any(down.endswith(end) for end in ends))
        a = rearrange(update.a, f"{_FUSED_A} -> {_A}", rank=rank)
        b = rearrange(update.b, f"{_FUSED_B} -> {_B}", rank=rank)
        return {f"{match[1]}.{i}.{'down' if is_down else 'up'}_proj": _Update(a[i], b[i]) for i in range(len(a))}
    return {module: update}


def _joined(updates: list[_Update], outputs: int) -> _Update:
    """One pair of factors for a whole tensor. Thirds that do not share `a` each take a rank of their own."""
    thirds = np.arange(outputs)[:, None] * 3 // outputs
    bs = [b if third is None else np.where(thirds == third, np.tile(b, (3, 1)), 0) for _, b, third in updates]
    if all(np.array_equal(update.a, updates[0].a) for update in updates):
        return _Update(updates[0].a, np.sum(bs, 0))
    return _Update(np.concatenate([update.a for update in updates]), np.concatenate(bs, 1))


def _stacked_factors(updates: Mapping[Tensor, _Update], shapes: Weights, rank: int) -> Weights:
    """Blocks, experts and ranks that the adapter leaves out are zero."""
    factors: Weights = {}
    for tensor, (a, b, _) in updates.items():
        (*stack, outputs, inputs), (a_path, b_path) = shapes[tensor.path].shape, factor_paths(tensor.path)
        if a_path not in factors:
            factors[a_path] = np.zeros((*stack, rank, inputs), np.float32)
            factors[b_path] = np.zeros((*stack, outputs, rank), np.float32)
        tensor.of(factors[a_path])[: len(a)], tensor.of(factors[b_path])[:, : len(a)] = a, b
    return factors


@dataclass(frozen=True, eq=False)
class PeftAdapter:
    file: Path
    base: str
    lora: Lora
    factors: Weights  # on the host
    whole: dict[str, Stored]  # tensors that it replaces (modules_to_save), by name in the released layout

    @classmethod
    def read(cls, folder: Path, config: OmniConfig) -> Self:
        settings, file, model = _settings(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS, Omni(config)
        shapes, adaptable = weights_of(model), adaptable_layers(model)
        known = {tensor.name: tensor for tensor in tensors(shapes)}

        def require(holds: object, tensor: Stored, problem: str) -> None:
            if not holds:
                raise UserError(f"The tensor {tensor.name} in {file} {problem}.")

        pairs, whole = defaultdict[str, list[Stored]](list), {}
        for stored in sorted(tensors_in(file)):
            name = released_name(stored.name.removeprefix(_PREFIX))
            require(stored.dtype in FLOAT_DTYPES, stored, f"is quantised to {stored.dtype}")
            if match := _FACTOR.fullmatch(name):
                pairs[match[1]].append(stored)
            else:
                require(name in known and known[name].shape == stored.shape, stored, "matches no layer of the model")
                whole[name] = stored
        if not (pairs or whole):
            raise UserError(f"{file} holds no tensors.")

        updates = defaultdict[Tensor, list[_Update]](list)
        for module, pair in pairs.items():
            is_pair = [(part.name[-8], len(part.shape)) for part in pair] == [("A", 2), ("B", 2)]
            require(is_pair, pair[0], "is not one of a pair of matrices, lora_A and lora_B, of a layer of the model")
            a, b = (part.read().astype(np.float32) for part in pair)
            for layer, update in _updates(module, _Update(a, b), settings, pairs).items():
                tensor = known.get(f"{layer}.weight")
                require(tensor and layer_name(tensor.path) in adaptable, pair[0], "matches no layer of the model")
                assert tensor
                outputs, inputs = tensor.shape[0] // (1 if update.third is None else 3), tensor.shape[1]
                fits = (update.a.shape, update.b.shape) == ((settings["r"], inputs), (outputs, settings["r"]))
                require(fits, pair[0], f"and its lora_B do not make {outputs} x {inputs} at rank {settings['r']}")
                updates[tensor].append(update)

        joined = {tensor: _joined(parts, tensor.shape[0]) for tensor, parts in updates.items()}
        rank = max((len(update.a) for update in joined.values()), default=0)
        alpha = settings["lora_alpha"] * rank / settings["r"] ** (0.5 if settings.get("use_rslora") else 1)
        lora = Lora(rank, alpha, tuple(sorted({layer_name(tensor.path) for tensor in joined}))) if rank else Lora()
        return cls(file, adapter_base(folder), lora, _stacked_factors(joined, shapes, rank), whole)


def needs_whole_weight(path: str, config: OmniConfig) -> bool:
    """PEFT refuses LoRA on a text-only model's out_proj, since transformers' fused Mamba kernel would bypass it."""
    return path.endswith(".out_proj.weight") and not (config.vision or config.audio)


def with_both_projections(factors: Factors) -> Factors:
    """vLLM needs an expert's up_proj and down_proj together, so one that has no adapter gets zeros."""
    zeros = {}
    for path, (a, b) in factors.items():
        if ".experts." in path:
            kind, other = ("up_proj", "down_proj") if "up_proj" in path else ("down_proj", "up_proj")
            zeros[path.replace(kind, other)] = np.zeros_like(b.swapaxes(1, 2)), np.zeros_like(a.swapaxes(1, 2))
    return zeros | factors


def _modules(path: str, a: np.ndarray, b: np.ndarray, layout: Layout) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    name = transformers_name(f"{layer_name(path)}.").removesuffix(".")
    if ".experts." in name and layout == "transformers":
        yield name.replace(".*.", "."), rearrange(a, f"{_A} -> {_FUSED_A}"), rearrange(b, f"{_B} -> {_FUSED_B}")
    elif "*" in name:
        for block in range(len(a)):
            parts = [name.replace("attn.qkv", f"attention.{part}_proj") for part in "qkv"] if "qkv" in name else [name]
            for part, rows in zip(parts, np.split(b[block], len(parts)), strict=True):
                yield part.replace("*", str(block)), a[block], rows
    else:
        yield name, a, b


def write_adapter(
    folder: Path,
    base: str,
    config: OmniConfig,
    lora: Lora,
    factors: Factors,
    whole: Mapping[str, np.ndarray],
    layout: Layout,
    metadata: Mapping[str, str],
) -> None:
    """`whole` is by name in the released layout."""
    modules = {unwrapped(name, config): ab for path in factors for name, *ab in _modules(path, *factors[path], layout)}
    values = {unwrapped(transformers_name(name), config): value for name, value in whole.items()}
    of_experts = sorted(name for name in modules if ".experts." in name)
    parameters = of_experts if layout == "transformers" else []
    targets = set(modules) - set(parameters)
    if layout == "vllm":
        # PEFT would skip these factors with a mere warning. Asked to adapt transformers' fused module, it refuses.
        targets |= {name.partition(".experts.")[0] + ".experts" for name in of_experts}
    settings = {
        "peft_type": "LORA",
        "task_type": None,  # so that PEFT passes every input through, pixels and sound included
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.scale * (lora.rank or 0),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(targets),
        "target_parameters": parameters or None,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in values}) or None,
    }
    for name, (a, b) in modules.items():
        if name in parameters:
            experts, _, kind = name.rpartition(".")
            name = f"{experts}.base_layer" if kind == "up_proj" and f"{experts}.down_proj" in modules else experts
        values |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))
    save_tensors({_PREFIX + name: value for name, value in values.items()}, folder / ADAPTER_WEIGHTS, metadata)
