"""How tokens meet a large weight that is split along its first axis, such as the experts or the output head.

Devices form groups of neighbours. A group shares its tokens, and each member applies its part of the weight to all of
them. With one group no weight moves, which is expert or vocabulary parallelism. With groups of one no token moves,
which is FSDP. Every shape is static, so the traffic does not depend on the routing.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from omni_jax.hardware import GPUS_A_NODE
from omni_jax.sharding import Axes, axis_size

_BETWEEN_NODES = 6  # how much slower a GPU's network card is than its NVLink


@dataclass(frozen=True)
class DeviceGroups:
    """Its methods are for use inside `shard_map`."""

    axes: Axes  # over which the weight is split
    size: int  # the devices in one group

    @classmethod
    def cheapest(cls, axes: Axes, token_values: int, weight_values: int) -> Self:
        """The groups that move least, given the size of one device's tokens and of the whole weight."""
        devices, device = axis_size(axes), jax.sharding.get_abstract_mesh().abstract_device
        weights_cross_nodes = device is not None and device.platform == "gpu" and devices > GPUS_A_NODE

        def traffic(size: int) -> int:
            weights = weight_values // size - weight_values // devices
            return (size - 1) * token_values + weights * (_BETWEEN_NODES if weights_cross_nodes else 1)

        largest_first = (size for size in range(devices, 0, -1) if devices % size == 0)
        return cls(axes, min(largest_first, key=traffic))

    @property
    def _grid(self) -> Int[np.ndarray, "groups members"]:
        return np.arange(axis_size(self.axes)).reshape(-1, self.size)

    @property
    def _member(self) -> Int[Array, ""] | int:
        return jax.lax.axis_index(self.axes) % self.size if self.size > 1 else 0

    def gather(self, tokens: Shaped[Array, "tokens ..."]) -> Shaped[Array, "group_tokens ..."]:
        if self.size == 1:
            return tokens
        return jax.lax.all_gather(tokens, self.axes, axis_index_groups=self._grid.tolist(), tiled=True)

    def sum_scatter(self, parts: Float[Array, "group_tokens ..."]) -> Float[Array, "tokens ..."]:
        """The members' parts summed, for this device's own tokens."""
        if self.size == 1:
            return parts
        return jax.lax.psum_scatter(parts, self.axes, axis_index_groups=self._grid.tolist(), tiled=True)

    def own(self, tokens: Shaped[Array, "group_tokens ..."]) -> Shaped[Array, "tokens ..."]:
        count = len(tokens) // self.size
        return jax.lax.dynamic_slice_in_dim(tokens, self._member * count, count)

    def weight_part(self, shard: Float[Array, "stored ..."], dtype: DTypeLike) -> Float[Array, "held ..."]:
        """This member's part: the shards of the same member of every group. What moves is cast to `dtype` first."""
        if len(self._grid) == 1:
            return shard
        return jax.lax.all_gather(shard.astype(dtype), self.axes, axis_index_groups=self._grid.T.tolist(), tiled=True)

    def index_in_part(self, index: Int[Array, "*shape"], held: int) -> Int[Array, "*shape"]:
        """Where entries of the whole weight lie in a part of `held` entries; `held` for those that lie elsewhere."""
        stored = held // len(self._grid)
        device, place = jnp.divmod(index, stored)
        group, member = jnp.divmod(device, self.size)
        return jnp.where(member == self._member, group * stored + place, held)
