"""No adapter may be bypassed, on any path."""

import jax
import numpy as np
import pytest

from omni_jax.api.export import ExportSettings, export
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.batch import Bucket
from omni_jax.data.collate import collate, place
from omni_jax.errors import UserError
from omni_jax.generate.completion import Request
from omni_jax.generate.engine import Engine
from omni_jax.generate.sampling import Sampling
from omni_jax.inputs.example import Example
from omni_jax.inputs.tokenizer import Tokenizer
from omni_jax.model.layers import Execution
from omni_jax.model.state import weights_of, with_weights
from omni_jax.ops import ssd
from omni_jax.ops.kernels import Kernels
from omni_jax.train.step import Step, score_step
from omni_jax.weights.lora import Lora, adaptable_layers, is_adapter
from omni_jax.weights.names import tensors
from omni_jax.weights.random import write_random_weights
from omni_jax.weights.source import Source
from tests.goldens.family import CONFIGS, write_side_files
from tests.goldens.ours import assert_same_scores, batch_of, largest_gap, load_float32, prepare, scores, write_chats
from tests.support import CHECKPOINT, REFERENCE, read_jsonl
from tests.weights.runs import EVERY_LAYER, read_tensors, write_variant

OTHER_SCANS = [scan for scan in ssd.KERNELS.by_name if scan == "recurrence" or scan.endswith("_interpret")]


@pytest.fixture(scope="module")
def one_of_each(tmp_path_factory):
    """A text-only model with every kind of layer once."""
    config = CONFIGS["nano_3"] | {"hybrid_override_pattern": "M*E-", "moe_latent_size": 16, "n_routed_experts": 4}
    config |= {"mamba_num_heads": 2, "n_groups": 1, "mamba_head_dim": 64, "ssm_state_size": 128}  # as kernels need
    write_side_files(folder := tmp_path_factory.mktemp("lora") / "model", "nano_3", config)
    write_random_weights(folder)
    return folder


def adapted(model):
    return sorted(name for name, layer in adaptable_layers(model).items() if layer.adapter)


def test_a_rank_alone_adapts_every_projection_of_the_language_model_and_no_tower():
    model = Source.open(str(CHECKPOINT)).build(Execution(), Lora(2))
    projections = {t.name for t in tensors(weights_of(model)) if t.name.startswith("language") and "_proj.w" in t.name}
    assert {
        name.replace("*", str(expert)) + ".weight" for name in adapted(model) for expert in range(16)
    } == projections


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(UserError, match="'gate_proj' matches no layer"):
        Source.open(str(CHECKPOINT)).build(Execution(), Lora(2, targets=("attention", "gate_proj")))


def assert_every_adapter_gets_a_gradient(folder, ids, scan):
    recompute = "none" if scan == "pallas_gpu_interpret" else "all"  # JAX cannot recompute that interpreter's callbacks
    model = load_float32(folder, EVERY_LAYER, Execution(kernels=Kernels(scan=scan), recompute=recompute))
    weights = {path: weight for path, weight in weights_of(model).items() if is_adapter(path)}
    gradients = jax.device_get(jax.jit(Step().gradients)(model, weights, batch_of(folder, [ids]))[0])
    assert len(gradients) == 2 * len(adaptable_layers(model))
    for path, gradient in gradients.items():  # while `b` is zero, so is the gradient of `a`
        assert np.isfinite(gradient).all() and gradient.any() == path.endswith(".b"), path


@pytest.mark.parametrize("scan", ["xla", *(pytest.param(scan, marks=pytest.mark.rehearsal) for scan in OTHER_SCANS)])
def test_every_adapter_of_the_language_model_gets_a_gradient(one_of_each, scan):
    assert_every_adapter_gets_a_gradient(one_of_each, ["text-turns"], scan)


@pytest.mark.slow
def test_every_adapter_of_the_towers_and_projectors_gets_a_gradient():
    assert_every_adapter_gets_a_gradient(CHECKPOINT, ["video-audio", "image-small"], "xla")


@pytest.mark.slow
def test_each_adapter_acts_alike_in_scoring_prefill_and_decoding(one_of_each):
    base, prompt = load_float32(one_of_each, EVERY_LAYER), prepare(one_of_each, "text-short")
    engine = Engine(base, Tokenizer(one_of_each / "tokenizer.json"), slots=1, context=64)
    random, start = np.random.default_rng(0), len(prompt) - 1

    def scored(model, reply):
        ids = np.array([*prompt.token_ids, *reply], np.int32)
        batch = collate([[Example(0, ids, np.ones(len(ids), np.bool_))]], Bucket(64), base.config)
        return np.asarray(score_step(model, place(batch, jax.sharding.get_mesh())).logprobs)[0, start : len(ids) - 1]

    for path, weight in weights_of(base).items():
        if path.endswith(".adapter.b"):
            strong = jax.device_put(random.standard_normal(weight.shape, np.float32), weight.sharding)
            model = with_weights(base, {path: strong})
            engine.weights = weights_of(model)
            (reply,) = engine.complete([Request(prompt, Sampling(max_new_tokens=3, temperature=0))])
            # Prefill gives the first token, and decoding the others.
            np.testing.assert_allclose(reply.logprobs, scored(model, reply.token_ids), rtol=0, atol=2e-5, err_msg=path)
            assert np.abs(reply.logprobs - scored(base, reply.token_ids)).min() > 1e-4, path


@pytest.mark.slow
def test_lora_on_images_starts_at_the_base_models_loss_and_its_export_still_hears(tmp_path):
    images, sounds = ["image-small", "image-wide"], ["audio", "image-audio"]
    run, output = str(tmp_path / "run"), tmp_path / "export"
    lora, data = Lora(2, targets=("language", "projectors")), write_chats(tmp_path, images)
    settings = {"steps": 2, "batch_size": 2, "packing": False, "learning_rate": 1e-2, "lora": lora}
    lines = fine_tune(TrainSettings(model=str(CHECKPOINT), data=data, output=run, **settings))
    base = {row["id"]: row["logprobs"] for row in read_jsonl(REFERENCE / "expected.jsonl")}
    supervised = [np.array(base[id_])[prepare(CHECKPOINT, id_).loss_mask] for id_ in images]
    assert lines[0]["loss"] == pytest.approx(-np.concatenate(supervised).mean(), abs=2e-5)
    assert lines[1]["loss"] < lines[0]["loss"]

    export(ExportSettings(model=run, output=str(output), dtype="float32"))
    before, after = read_tensors(CHECKPOINT), read_tensors(output)
    assert before.keys() == after.keys()
    assert all((before[name] == after[name]).all() for name in before if name.startswith("sound_"))
    heard = scores(output, sounds)
    assert_same_scores(heard, scores(run, sounds), 1e-4)
    silenced = {"sound_projection.linear2.weight": 0 * after["sound_projection.linear2.weight"]}
    assert (
        largest_gap(heard["audio"], scores(write_variant(tmp_path / "deaf", silenced, output), sounds)["audio"]) > 0.1
    )
