"""What training made of a checkpoint's tensors, on the host, and what rounding them to a file's dtype loses."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of
from omni_jax.weights.lora import factor_paths
from omni_jax.weights.names import Tensor, tensors
from omni_jax.weights.source import Source

_READ_BYTES = 1 << 30  # of a run's weights at once


@dataclass
class Rounding:
    """Errors are against the float32 weights, and shares are of the norm of what training changed."""

    changed_tensors: int = 0
    largest_error: float = 0.0
    worst_share: float = 0.0
    worst_tensor: str | None = None
    squared_error: float = 0.0
    squared_change: float = 0.0

    @property
    def share(self) -> float:
        return math.sqrt(self.squared_error / self.squared_change) if self.squared_change else 0.0

    def add(self, name: str, base: np.ndarray, exact: np.ndarray, rounded: np.ndarray) -> None:
        change = float(np.square(exact - base).sum(dtype=np.float64))
        if not change:
            return
        errors = np.abs(exact - rounded)
        error = float(np.square(errors).sum(dtype=np.float64))
        self.changed_tensors += 1
        self.largest_error = max(self.largest_error, float(errors.max()))
        self.squared_error, self.squared_change = self.squared_error + error, self.squared_change + change
        if (share := math.sqrt(error / change)) > self.worst_share:
            self.worst_share, self.worst_tensor = share, name


def groups_within(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Consecutive keys whose sizes sum to at most `limit`. A larger one goes alone."""
    groups, used = list[list[str]](), 0
    for key, size in sizes.items():
        if not groups or used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(key)
        used += size
    return groups


def tuned_tensors(source: Source, names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Those of `names` that a run or an adapter changes, in float32, with adapters merged."""
    shapes = weights_of(source.build(Execution()))
    parts = defaultdict[str, list[Tensor]](list)
    for tensor in tensors(shapes):
        if tensor.name in names:
            parts[tensor.path].append(tensor)
    needs = {
        path: {need: shapes[need] for need in (path, *factor_paths(path)) if need in source.paths} for path in parts
    }
    sizes = {path: sum(4 * shape.size for shape in needed.values()) for path, needed in needs.items()}
    for group in groups_within(sizes, _READ_BYTES):
        held = source.read_on_host({need: shape for path in group for need, shape in needs[path].items()})
        for path in group:
            trained, a, b = (held.pop(need, None) for need in (path, *factor_paths(path)))
            for tensor in parts[path]:
                stored = source.current[tensor.name]
                if needs[path] or stored != source.stored[tensor.name]:
                    value = stored.read().astype(np.float32) if trained is None else tensor.of(trained)
                    yield tensor.name, value if a is None else value + source.lora.scale * tensor.of(b) @ tensor.of(a)
