"""PEFT's format, without PEFT. tests/peers has the real consumer."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from omni_jax.api.export import ExportSettings, export
from omni_jax.config import read_json
from omni_jax.errors import UserError
from omni_jax.model.state import weights_of
from omni_jax.weights.files import save_tensors
from omni_jax.weights.lora import Lora
from omni_jax.weights.merge import tuned_tensors
from omni_jax.weights.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from omni_jax.weights.source import Source
from tests.goldens.family import write_sibling
from tests.goldens.ours import load_float32
from tests.support import CHECKPOINT, assert_trees_close, edit_json, on_mesh
from tests.weights.runs import assert_same_bits, read_tensors, write_run
from tests.weights.stored_runs import STORED_RUNS, stored_run

QUERY = "base_model.model.language_model.model.layers.3.mixer.q_proj.lora_A.weight"


def merged(model):
    source = Source.open(str(model))
    return dict(tuned_tensors(source, source.stored))


def to_peft(model, output, layout="transformers"):
    export(ExportSettings(model=str(model), output=str(output), format="peft", adapter_layout=layout))
    return output


def edited(peft_folder, folder, tensors=lambda values: values, **settings):
    shutil.copytree(peft_folder, folder)
    save_tensors(tensors(load_file(folder / ADAPTER_WEIGHTS)), folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(read_json(folder / ADAPTER_CONFIG) | settings))
    return folder


def test_an_adapter_on_every_layer_loads_back_bit_for_bit_on_a_mesh(lora_run, peft_folder):
    with on_mesh(2, 2, 1):
        ours, theirs = load_float32(lora_run), load_float32(peft_folder)
    assert_same_bits(jax.device_get(weights_of(theirs)), jax.device_get(weights_of(ours)))
    assert Source.open(str(peft_folder)).lora.scale == 1.5


@pytest.mark.parametrize("target", ["mixer.experts.*.up_proj", "mixer.experts.*.down_proj"])
def test_one_expert_projection_alone_comes_back_on_the_same_one(target, tmp_path):
    run = write_run(tmp_path / "run", lora=Lora(2, targets=(target,)))
    assert_same_bits(merged(to_peft(run, tmp_path / "peft")), merged(run))


def test_a_text_only_out_proj_travels_as_a_whole_weight(tmp_path):
    run = write_run(tmp_path / "run", write_sibling(tmp_path / "model", "super"), Lora(2))
    folder = to_peft(run, tmp_path / "peft")
    assert read_json(folder / ADAPTER_CONFIG)["modules_to_save"] == ["model.layers.0.mixer.out_proj"]
    assert_same_bits(merged(folder), merged(run))
    assert_same_bits(merged(to_peft(folder, tmp_path / "again")), merged(run))
    loaded = weights_of(load_float32(folder))["language.layers.0.mixer.out_proj.weight"]
    np.testing.assert_array_equal(loaded, merged(run)["language_model.backbone.layers.0.mixer.out_proj.weight"])


@pytest.mark.parametrize("sibling", [None, "super"])
def test_the_default_layout_is_vllms(sibling, tmp_path):
    """vLLM 0.33 takes a pair of matrices for each expert and projection, and no whole weights."""
    run = write_run(tmp_path / "run", write_sibling(tmp_path / "model", sibling) if sibling else CHECKPOINT, Lora(2))
    folder = to_peft(run, tmp_path / "peft", layout=None)
    values, expected = load_file(folder / ADAPTER_WEIGHTS), merged(run)
    layers = {name.removesuffix(".weight").replace(".backbone.", ".model.") for name in expected}
    layers = {layer.removeprefix("language_model.") if sibling else layer for layer in layers}
    assert set(values) == {f"base_model.model.{layer}.lora_{factor}.weight" for layer in layers for factor in "AB"}
    assert any(name.endswith("mixer.experts.3.up_proj.lora_A.weight") for name in values)
    assert read_json(folder / ADAPTER_CONFIG)["modules_to_save"] is None
    assert_same_bits(merged(folder), expected)


def test_an_adapter_that_the_first_release_exported_opens_and_converts_for_vllm(tmp_path):
    folder = shutil.copytree(STORED_RUNS / "adapter", tmp_path / "adapter")
    edit_json(folder / ADAPTER_CONFIG, base_model_name_or_path=str(STORED_RUNS / "base"))
    expected = merged(stored_run(tmp_path, "lora").settings.output)
    assert_same_bits(merged(folder), expected)
    assert_same_bits(merged(to_peft(folder, tmp_path / "converted", "vllm")), expected)


def test_for_vllm_an_experts_other_projection_gets_zeros(tmp_path):
    run = write_run(tmp_path / "run", lora=Lora(2, targets=("mixer.experts.*.up_proj",)))
    ups, both = merged(run), merged(to_peft(run, tmp_path / "peft", "vllm"))
    downs = {name: value.astype(np.float32) for name, value in read_tensors(CHECKPOINT).items() if name in both}
    assert len(both) == 2 * len(ups)
    assert_same_bits(both, downs | ups)


def test_an_adapter_that_vllm_cannot_serve_is_laid_out_for_transformers(lora_run, peft_folder, tmp_path):
    assert read_json(peft_folder / ADAPTER_CONFIG)["target_parameters"]
    with pytest.raises(UserError, match="vLLM adapts only the language model"):
        to_peft(lora_run, tmp_path / "peft", "vllm")


def test_a_run_that_starts_from_an_adapter_exports_against_the_checkpoint(peft_folder, tmp_path):
    run = write_run(tmp_path / "run", peft_folder, change=lambda _, weight: 2 * weight)
    folder = to_peft(run, tmp_path / "peft")
    assert read_json(folder / ADAPTER_CONFIG) == read_json(peft_folder / ADAPTER_CONFIG)
    doubled = {name: 2 * value for name, value in load_file(peft_folder / ADAPTER_WEIGHTS).items()}
    assert_same_bits(load_file(folder / ADAPTER_WEIGHTS), doubled)


def test_an_adapter_on_a_few_layers_in_the_checkpoints_own_names_changes_only_those(peft_folder, tmp_path):
    random, expert = np.random.default_rng(0), "language_model.backbone.layers.1.mixer.experts.5.up_proj"
    block = "vision_model.encoder.layer.1.attention"
    shapes = {expert: (24, 64), f"{block}.q_proj": (32, 32), f"{block}.v_proj": (32, 32)}
    a, b = (
        {n: random.random(s(*shapes[n]), np.float32) for n in shapes}
        for s in (lambda _, i: (2, i), lambda o, _: (o, 2))
    )
    values = {f"base_model.model.{n}.lora_{letter}.weight": f[n] for letter, f in (("A", a), ("B", b)) for n in shapes}
    actual = merged(edited(peft_folder, tmp_path / "peft", lambda _: values, use_rslora=True))

    expected = {name: value.astype(np.float32) for name, value in read_tensors(CHECKPOINT).items() if name in actual}
    routed, query, value = (3 / 2**0.5 * b[name] @ a[name] for name in shapes)
    expected[f"{expert}.weight"] += routed
    expected["vision_model.radio_model.model.blocks.1.attn.qkv.weight"] += np.concatenate([query, 0 * query, value])
    assert_trees_close(actual, expected, 1e-6)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("language_model.model.layers.3", "language_model.modle.layers.3"),
        lambda name: name.replace("layers.3.mixer.q_proj", "layers.2.mixer.q_proj"),
        lambda name: name.replace("layers.3.mixer.q_proj", "layers.1.mixer.gate"),
        lambda name: name.replace("3.mixer.q_proj.lora_A", "3.mixer.q_proj.lora_magnitude_vector"),
    ],
)
def test_a_tensor_that_matches_no_layer_is_refused_by_name(peft_folder, rename, tmp_path):
    folder = edited(peft_folder, tmp_path / "peft", lambda values: {rename(name): values[name] for name in values})
    with pytest.raises(UserError, match=re.escape(rename(QUERY).partition(".mixer")[0]) + ".* matches no layer"):
        Source.open(str(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tensors": lambda values: {}}, "holds no tensors"),
        ({"tensors": lambda values: {QUERY: values[QUERY]}}, f"{QUERY}.*not one of a pair"),
        ({"tensors": lambda values: values | {QUERY: values[QUERY].T}}, f"{QUERY}.*do not make 128 x 64"),
        ({"r": 4}, "at rank 4"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": str(CHECKPOINT / "moved")}, "moved, which is gone"),
    ],
)
def test_an_adapter_that_cannot_be_applied_never_leaves_the_base_model(peft_folder, changes, named, tmp_path):
    with pytest.raises(UserError, match=named):
        Source.open(str(edited(peft_folder, tmp_path / "peft", **changes)))


def test_only_a_model_that_differs_by_adapters_alone_becomes_an_adapter(tmp_path):
    full = write_run(tmp_path / "full", write_sibling(tmp_path / "model", "nemotron_h"))
    with pytest.raises(UserError, match="has none"):
        to_peft(full, tmp_path / "peft")
    with pytest.raises(UserError, match="also changed"):
        to_peft(write_run(tmp_path / "both", full, Lora(2)), tmp_path / "peft")
    with pytest.raises(UserError, match="out_proj alone"):
        to_peft(write_run(tmp_path / "out", tmp_path / "model", Lora(2, targets=("out_proj",))), tmp_path / "peft")
    assert not (tmp_path / "peft").exists()
