"""A model's weights as a flat dictionary by dotted path: what loaders, optimisers and checkpoints handle."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from omni_jax.sharding import storage_spec

type Weights = dict[str, Any]  # of arrays, or of their shapes


def _dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    return {_dotted(path): variable for path, variable in jax.tree.leaves_with_path(model, is_leaf=_is_variable)}


def weights_of(model: nnx.Module) -> Weights:
    return {path: variable.get_value() for path, variable in variables(model).items()}


def with_weights[M: nnx.Module](model: M, weights: Mapping[str, Any]) -> M:
    """A copy of `model` in which the given paths hold the given weights."""

    def replaced(path: jax.tree_util.KeyPath, variable: nnx.Variable) -> nnx.Variable:
        return variable.replace(weights.get(_dotted(path), variable.get_value()))

    return jax.tree.map_with_path(replaced, model, is_leaf=_is_variable)


def placed_shapes(model: nnx.Module, mesh: Mesh, dtypes: Mapping[str, DTypeLike]) -> Weights:
    """Each weight's shape and its place at rest. It is float32 unless `dtypes` says otherwise."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return {
            path: jax.ShapeDtypeStruct(
                variable.shape,
                dtypes.get(path, "float32"),
                sharding=NamedSharding(mesh, storage_spec(variable.shape, variable.split)),
            )
            for path, variable in variables(model).items()
        }
