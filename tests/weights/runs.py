"""Checkpoints and runs for these tests. The runs are written without training, so nothing compiles."""

import shutil

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from omni_jax.model.layers import Execution
from omni_jax.train.step import Step
from omni_jax.train.trainer import Trainer
from omni_jax.weights.files import save_tensors, stored_tensors
from omni_jax.weights.lora import Lora
from omni_jax.weights.run import CHECKPOINTS, INHERITED, RunRecord
from omni_jax.weights.source import Source
from tests.support import CHECKPOINT, on_mesh

EVERY_LAYER = Lora(2, 3.0, ("*",))


def read_tensors(folder):
    return {tensor.name: tensor.read() for tensor in stored_tensors(folder).values()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        assert actual[name].tobytes() == value.tobytes(), name


def write_variant(folder, changes, source=CHECKPOINT):
    """`source` with some tensors replaced or added, or removed where `changes` has None."""
    folder.mkdir()
    for file in source.iterdir():
        if not file.name.startswith("model"):
            shutil.copyfile(file, folder / file.name)
    tensors = read_tensors(source) | changes
    save_tensors({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")
    return folder


def write_run(folder, model=CHECKPOINT, lora=None, change=None, mesh=(1, 1, 1)):
    """A run whose trained weights are `change(path, weight)`, by default the weight plus noise."""
    random, source = np.random.default_rng(0), Source.open(str(model))
    change = change or (lambda _, weight: weight + 0.03 * random.standard_normal(weight.shape, np.float32))
    lora = lora or source.lora
    with on_mesh(*mesh):
        model = source.build(Execution(), lora)
        targets = Trainer.abstract(source, model, jax.sharding.get_mesh(), Step(), ("vision", "audio")).changing
        earlier = source.run.paths if source.run else ()
        placed = source.targets(model, jax.sharding.get_mesh())
        inherited = source.read({path: placed[path] for path in earlier if path not in targets})
        weights = {
            path: jax.device_put(change(path, np.asarray(weight)), weight.sharding)
            for path, weight in source.read(targets).items()
        }
    ocp.save_checkpointables(folder / CHECKPOINTS / "1", {"weights": weights})
    if inherited:
        ocp.save_checkpointables(folder / INHERITED, {"weights": inherited})
    RunRecord(source.base, source.fingerprint, lora, tuple(weights), tuple(inherited), {}).write(epath.Path(folder))
    return folder
