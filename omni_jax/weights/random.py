"""Untrained checkpoints in the released layout, for the demo, tests and benchmarks."""

from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from omni_jax.config import OmniConfig
from omni_jax.model.omni import Omni
from omni_jax.model.state import weights_of
from omni_jax.weights.files import SINGLE_FILE, save_tensors
from omni_jax.weights.names import tensors, unwrapped


def initial_value(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if name.endswith("A_log"):
        return np.log(random.uniform(1, 4, shape))
    if name.endswith("dt_bias"):
        return np.log(np.expm1(np.exp(random.uniform(np.log(1e-3), np.log(0.1), shape))))
    if len(shape) == 1:
        return np.zeros(shape) if name.endswith(("bias", "running_mean")) else np.ones(shape)
    is_table = name.endswith(("embeddings.weight", "pos_embed", "token"))
    writes_residual = name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight"))
    scale = 0.5 if is_table else float(np.prod(shape[1:])) ** -0.5 * (0.5 if writes_residual else 1)
    return random.standard_normal(shape, np.float32) * scale


def write_random_weights(folder: Path, seed: int = 0, dtype: DTypeLike = np.float32) -> None:
    """For the config that `folder` already holds."""
    random = np.random.default_rng(seed)
    model = Omni(OmniConfig.from_folder(folder))
    values = {
        unwrapped(name, model.config): initial_value(name, shape, random).astype(
            np.float32 if name.endswith("correction_bias") else dtype
        )
        for name, shape, _, _ in tensors(weights_of(model))
    }
    save_tensors(values, folder / SINGLE_FILE)
