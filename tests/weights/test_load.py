import csv
import itertools
import json
import math
import re

import jax
import numpy as np
import pytest
from flax import nnx

from omni_jax.config import OmniConfig
from omni_jax.errors import UserError
from omni_jax.model.layers import Execution
from omni_jax.model.omni import Omni
from omni_jax.model.state import variables, weights_of
from omni_jax.weights.names import UNUSED, tensors
from omni_jax.weights.source import Source
from tests.goldens.family import write_sibling
from tests.support import CHECKPOINT, RELEASED, on_mesh
from tests.weights.runs import assert_same_bits, read_tensors, write_variant

EXPERT = "language_model.backbone.layers.1.mixer.experts.7.up_proj.weight"
DT_BIAS = "language_model.backbone.layers.0.mixer.dt_bias"


def released_tensors():
    """Each row of the table with its placeholders filled in."""
    for row in csv.DictReader((RELEASED / "checkpoint-tensors.tsv").read_text().splitlines(), delimiter="\t"):
        indices = {
            key: range(int(values.split("..")[0]), int(values.split("..")[1]) + 1)
            if ".." in values
            else values.split(",")
            for key, values in re.findall(r"(\w+)=([\d.,]+)", row["indices"])
        }
        for values in itertools.product(*indices.values()):
            yield (
                row["name"].format(**dict(zip(indices, values, strict=True))),
                tuple(json.loads(row["shape"])),
                row["kind"],
            )


def test_the_released_config_accounts_for_every_released_tensor_without_allocating():
    model, table = Omni(OmniConfig.from_folder(RELEASED)), list(released_tensors())
    weights = weights_of(model)
    kinds = {path: "param" if isinstance(v, nnx.Param) else "buffer" for path, v in variables(model).items()}
    assert all(isinstance(weight, jax.ShapeDtypeStruct) for weight in weights.values())
    assert sum(math.prod(w.shape) for path, w in weights.items() if kinds[path] == "param") == 33_015_546_816
    assert len(table) == 7349
    ours = [(tensor.name, tensor.shape, kinds[tensor.path]) for tensor in tensors(weights)]
    assert sorted(ours) == sorted(row for row in table if row[2] != "unused")
    assert all(bool(UNUSED.fullmatch(name)) == (kind == "unused") for name, _, kind in table)


@pytest.mark.parametrize(("mesh", "seed"), [((1, 1, 1), 0), ((2, 2, 2), 1)])
def test_every_load_holds_the_files_own_bits(mesh, seed, monkeypatch):
    monkeypatch.setattr("omni_jax.weights.load._READ_BYTES", 5000)  # so that a tensor takes several reads
    source = Source.open(str(CHECKPOINT))
    with on_mesh(*mesh):
        weights = jax.device_get(source.read(source.targets(source.build(Execution()), jax.sharding.get_mesh()), seed))
    expected = {name: value for name, value in read_tensors(CHECKPOINT).items() if not UNUSED.fullmatch(name)}
    assert_same_bits({tensor.name: tensor.of(weights[tensor.path]) for tensor in tensors(weights)}, expected)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        (EXPERT, None, "missing tensor {}"),
        (DT_BIAS, None, "missing tensor {}"),
        ("mlp1.2.weight", np.ones(3), "unexpected tensor {}"),
        ("mtp.layers.0.enorm.weight", np.ones(64), "unexpected tensor {}"),
        (EXPERT, np.ones((64, 24), np.float32), r"{} has shape \(64, 24\).*\(24, 64\)"),
        (EXPERT, np.ones((24, 32), np.uint8), "{} is quantised to U8"),
        ("vision_model.radio_model.model.blocks.0.layer_scale1.lambda1", np.full(32, 0.5), "{} is not all ones"),
        (DT_BIAS.replace("backbone", "model"), np.ones(8, np.float32), "is there again.*{}|{}.*is there again"),
    ],
)
def test_a_missing_stray_or_misshapen_tensor_is_named(name, value, problem, tmp_path):
    folder = write_variant(tmp_path / "model", {name: value})
    with pytest.raises(UserError, match=problem.replace("{}", name)):
        Source.open(str(folder)).load(Execution())


def test_a_partly_missing_mtp_head_is_named_in_a_text_only_checkpoints_own_spelling(tmp_path):
    missing = dict.fromkeys(["backbone.norm_f.weight", "mtp.layers.1.final_layernorm.weight"])
    folder = write_variant(tmp_path / "model", missing, write_sibling(tmp_path / "super", "super"))
    with pytest.raises(UserError, match="\n  ".join(f"missing tensor {name}" for name in missing)):
        Source.open(str(folder)).load(Execution())
