"""The (data, tensor, context) mesh and every named layout.

A layout lists, for each leading dimension, the mesh axes meant for it. Where a size does not divide over them, fewer
are used, so every mesh serves every shape.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from omni_jax.batch import Batch
from omni_jax.errors import UserError

type Axes = tuple[str, ...]
type Layout = tuple[Axes, ...]

DATA, TENSOR, CONTEXT = AXES = ("data", "tensor", "context")
# `context` is the major axis of time, so that trading `tensor` between time and heads moves nothing along `context`.
TIME = (CONTEXT, TENSOR)
EVERY_AXIS = (DATA, *TIME)

REPLICATED: Layout = ()
ROWS: Layout = ((DATA,),)
TOKENS: Layout = ((DATA,), TIME)  # [rows, time, ...]: the residual stream, patches, audio lanes, the batch
WHOLE_TIME: Layout = ((DATA,), (), TIME)  # [rows, time, heads or width, ...]: attention and gathers along time
SCAN: Layout = ((DATA,), (CONTEXT,), (TENSOR,))  # [rows, time, heads, groups or channels, ...]
SCAN_STATE: Layout = ((DATA,), (TENSOR,))  # [rows, heads, ...]
HISTORY: Layout = ((DATA,), (), (TENSOR,))  # [rows, taps, channels]
FIRST_AXIS: Layout = (EVERY_AXIS,)  # [experts or vocabulary, ...]


@dataclass(frozen=True)
class MeshShape:
    """How many devices each axis has."""

    data: int | None = None
    """Splits the rows. By default it takes the accelerators that the other axes leave."""
    tensor: int = 1
    """Splits the heads. It must divide the model's Mamba groups."""
    context: int = 1
    """Splits each row's time."""

    def __post_init__(self) -> None:
        for axis in AXES:
            if (size := getattr(self, axis)) is not None and size < 1:
                raise UserError(f"--mesh.{axis} is {size}; it must be at least 1.")

    def sizes(self, devices: int) -> tuple[int, int, int]:
        return self.data or max(1, devices // (self.tensor * self.context)), self.tensor, self.context


def make_mesh(shape: MeshShape, devices: Sequence[Any] | None = None) -> Mesh:
    every_device, devices = devices is None, devices or jax.devices()
    one_cpu = devices[0].platform == "cpu" and jax.process_count() == 1  # its virtual devices are no reason to shard
    sizes = shape.sizes(1 if one_cpu else len(devices))
    needed = math.prod(sizes)
    if needed > len(devices) or (needed < len(devices) and every_device and jax.process_count() > 1):
        raise UserError(f"The mesh {'x'.join(map(str, sizes))} takes {needed} devices, but there are {len(devices)}.")
    # jax.make_mesh refuses several GPU nodes. `tensor` moves far more than `context`, so it gets the nearest devices.
    data, tensor, context = sizes
    grid = mesh_utils.create_device_mesh((data, context, tensor), devices[:needed], allow_split_physical_axes=True)
    return Mesh(grid.swapaxes(1, 2), AXES, axis_types=(AxisType.Explicit,) * len(AXES))


def filled_rows(rows: int, mesh: Mesh, parts: int = 1) -> int:
    """With empty rows added until each of `parts` splits over `data`. Otherwise every device would take every row."""
    return rows + -rows % (parts * mesh.shape[DATA])


def on_cpu() -> bool:
    """Asked of the current mesh, which may be of absent hardware."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is None or device.platform == "cpu"


def axis_size(axes: Axes) -> int:
    sizes = jax.sharding.get_abstract_mesh().shape
    return math.prod(sizes[axis] for axis in axes)


def dividing(size: int, axes: Axes) -> Axes:
    """The subset of `axes` that splits `size` evenly into the most parts."""
    axes = tuple(axis for axis in axes if axis_size((axis,)) > 1)
    subsets = (subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count))
    return max((subset for subset in subsets if size % axis_size(subset) == 0), key=axis_size)


def spec(shape: Sequence[int], layout: Layout) -> PartitionSpec:
    return PartitionSpec(*(dividing(size, axes) or None for size, axes in zip(shape, layout, strict=False)))


def _axes_of(partition: PartitionSpec) -> Layout:
    return tuple((entry,) if isinstance(entry, str) else entry or () for entry in partition)


def shard(array: jax.Array, layout: Layout) -> jax.Array:
    """Gather the axes that go, move those that stay, then split by the new ones. Asked for all three at once, XLA's
    partitioner replicates the whole array."""
    final = spec(array.shape, layout)
    source, target = _axes_of(jax.typeof(array).sharding.spec), _axes_of(final)
    staying = set(itertools.chain(*source)) & set(itertools.chain(*target))
    for stage in (source, target) if staying else ():
        array = jax.reshard(array, PartitionSpec(*(tuple(a for a in axes if a in staying) or None for axes in stage)))
    return jax.reshard(array, final)


def storage_spec(shape: Sequence[int], dimensions: Sequence[int]) -> PartitionSpec:
    """Fully shard a weight at rest: each of `dimensions` in turn takes what it can of the axes that are left."""
    entries: list[Axes | None] = [None] * len(shape)
    left: Axes = EVERY_AXIS
    for dimension in dimensions:
        taken = dividing(shape[dimension], left)
        entries[dimension] = taken or None
        left = tuple(axis for axis in left if axis not in taken)
    return PartitionSpec(*entries)


def batch_shardings(batch: Batch, mesh: Mesh) -> Batch:
    """Where each array of a batch lives."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.tree.map(lambda array: NamedSharding(mesh, spec(array.shape, TOKENS)), batch)
