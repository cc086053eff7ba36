"""Which layers get adapters, and the adapters' first values."""

import fnmatch
import zlib
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from omni_jax.errors import UserError
from omni_jax.model.layers import Adapter, Linear
from omni_jax.model.moe import GroupedLinear
from omni_jax.model.state import Weights
from omni_jax.weights.names import tensor_name

_GROUPS = {
    "language": ("language_model.*",),
    "attention": ("mixer.[qkvo]_proj",),
    "mamba": ("mixer.in_proj", "mixer.out_proj"),
    "dense": ("mixer.up_proj", "mixer.down_proj"),
    "shared_experts": ("mixer.shared_experts.*",),
    "experts": ("mixer.experts.*", "mixer.fc[12]_latent_proj"),
    "projectors": ("mlp1.*", "sound_projection.*"),
    "vision": ("vision_model.*.blocks.*",),
    "audio": ("sound_encoder.*.layers.*",),
}


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters."""

    rank: int | None = None
    """Train adapters of this rank, and nothing else."""
    alpha: float | None = None
    """The update is scaled by alpha / rank. By default twice the rank."""
    targets: tuple[str, ...] = ()
    """Groups (language, attention, mamba, dense, shared_experts, experts, projectors, vision, audio), or wildcard
    patterns for the end of a layer's name in the checkpoint, such as q_proj or 'layers.5.*'. By default language."""

    def __post_init__(self) -> None:
        if self.rank is not None and self.rank < 1:
            raise UserError("--lora.rank must be at least 1.")
        if self.rank is None and (self.alpha is not None or self.targets):
            raise UserError("--lora.alpha and --lora.targets need --lora.rank. Without it every weight is trained.")
        if self.alpha is not None and not 0 < self.alpha < np.finfo(np.float32).max.item():
            raise UserError(
                f"--lora.alpha is {self.alpha}; it scales the adapters' update, so it must be above 0, and finite."
            )
        if self.rank and not self.targets:  # not the field's default, which could not be told from a choice
            object.__setattr__(self, "targets", ("language",))

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None or not self.rank else self.alpha / self.rank


def is_adapter(path: str) -> bool:
    return ".adapter." in path


def factor_paths(path: str) -> tuple[str, str]:
    """Where the adapter of a layer's weight keeps `a` and `b`."""
    layer = path.removesuffix(".weight")
    return f"{layer}.adapter.a", f"{layer}.adapter.b"


def layer_name(path: str) -> str:
    """The checkpoint's name for the layer of a weight, with `*` for the index of an expert or a tower's block."""
    return tensor_name(path).format("*").removesuffix(".weight")


def adaptable_layers(model: nnx.Module) -> dict[str, Linear | GroupedLinear]:
    """By name. transformers does not build the multi-token prediction head, so PEFT could not adapt that."""
    return {
        layer_name(".".join(map(str, (*path, "weight")))): layer
        for path, layer in nnx.iter_modules(model)
        if (isinstance(layer, GroupedLinear) or (isinstance(layer, Linear) and layer.adaptable)) and path[0] != "mtp"
    }


def add_adapters(model: nnx.Module, lora: Lora) -> None:
    """Give the targeted layers adapters, as shapes."""
    if not lora.rank:
        return
    layers = adaptable_layers(model)
    for target in lora.targets:
        patterns = _GROUPS.get(target, (target,))
        matched = [name for name in layers if any(fnmatch.fnmatchcase(f".{name}", f"*.{end}") for end in patterns)]
        if not matched:
            kinds = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(f"The LoRA target {target!r} matches no layer. Layer names end in: {', '.join(kinds)}.")
        for name in matched:
            layers[name].adapter = Adapter(layers[name].weight, lora.rank, lora.scale)


def initial_adapters(targets: Weights, seed: int) -> Weights:
    """`a` is uniform within inputs ** -0.5 and `b` is zero, so the model starts unchanged. No mesh alters them."""

    def initial(path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path.endswith(".b"):
            return np.zeros(shape, np.float32)
        uniform = np.random.default_rng([seed, zlib.crc32(path.encode())]).random(shape, np.float32)
        return (2 * uniform - 1) * np.float32(shape[-1] ** -0.5)

    return {
        path: jax.make_array_from_callback(target.shape, target.sharding, initial(path, target.shape).__getitem__)
        for path, target in targets.items()
    }
