import json
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import launch.export
from omni_jax.api.export import ExportSettings, export
from omni_jax.config import read_json
from omni_jax.errors import UserError
from omni_jax.model.state import weights_of
from omni_jax.weights import export as writing
from omni_jax.weights import merge
from omni_jax.weights.files import INDEX, save_tensors
from omni_jax.weights.lora import Lora
from omni_jax.weights.names import tensors
from omni_jax.weights.random import write_random_weights
from omni_jax.weights.run import SavedRun
from tests.goldens.family import CONFIGS, write_sibling, write_side_files
from tests.goldens.ours import assert_same_scores, largest_gap, load_float32, scores
from tests.support import CHECKPOINT, REFERENCE, edit_json, read_jsonl
from tests.weights.runs import assert_same_bits, read_tensors, write_run, write_variant

ROUTER_BIAS = "language_model.backbone.layers.1.mixer.gate.e_score_correction_bias"
QUERY = "language_model.backbone.layers.3.mixer.q_proj.weight"


def exported(model, output, **settings):
    export(ExportSettings(model=str(model), output=str(output), **settings))
    return output


def test_import_then_export_gives_the_same_bits_and_side_files_and_runs_no_code(tmp_path, caplog):
    source = shutil.copytree(CHECKPOINT, tmp_path / "source")
    source.chmod(0o755)
    own = {"modeling.py", "radio/layers.py", "evs.py", "mapped.py", "LICENSE"}
    private = {".env", "chats.jsonl", "keys.json", "upload.py", "radio/notes.txt", "pytorch_model.bin"}
    for name in (*own, *private, ".git/HEAD", "run/run.json", "../home/secret.py"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("raise SystemExit")
    (source / "linked").symlink_to(tmp_path / "home")
    (source / "modeling.py").write_text("from .radio.layers import A\nfrom . import evs\nfrom .linked import secret")
    edit_json(source / "processor_config.json", auto_map={"AutoProcessor": "mapped.Processor"})
    launch.export.main(["--model", str(source), "--output", str(output := tmp_path / "new" / "export")])

    assert_same_bits(read_tensors(output), read_tensors(CHECKPOINT))
    files = {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()}
    assert files == {path.name for path in CHECKPOINT.iterdir()} | own | {"processor_config.json"}
    assert all(name in caplog.text for name in (*private, "linked/", "run/"))
    assert all((output / name).read_bytes() == (source / name).read_bytes() for name in files if "safet" not in name)
    assert read_json(output / INDEX) == read_json(source / INDEX)
    assert len({(output / name).stat().st_mode for name in files}) == 1


@pytest.mark.parametrize(("name", "resaved"), [("super", False), ("super_vl", True), ("nano_v2_vl", False)])
def test_a_sibling_keeps_its_own_names_and_bits(name, resaved, tmp_path):
    source = write_sibling(tmp_path / name, name, resaved=resaved)
    assert_same_bits(read_tensors(exported(source, tmp_path / "export")), read_tensors(source))


def test_a_full_run_from_a_mesh_is_rounded_once_and_read_a_few_weights_at_a_time(tmp_path, monkeypatch):
    run, reads, read = write_run(tmp_path / "run", mesh=(2, 1, 1)), [], SavedRun.read_weights
    weights, expected = jax.device_get(weights_of(load_float32(run))), read_tensors(CHECKPOINT)
    expected |= {t.name: t.of(weights[t.path]).astype(expected[t.name].dtype) for t in tensors(weights)}
    monkeypatch.setattr(merge, "_READ_BYTES", 400_000)
    monkeypatch.setattr(SavedRun, "read_weights", lambda run, targets: reads.append(targets) or read(run, targets))

    assert_same_bits(read_tensors(exported(run, tmp_path / "export")), expected)
    assert (expected[QUERY] != read_tensors(CHECKPOINT)[QUERY]).any()
    assert 0 < max(sum(target.nbytes for target in targets.values()) for targets in reads) <= 400_000


@pytest.mark.slow
def test_a_merged_float32_export_scores_as_its_adapters_do(lora_run, tmp_path):
    output, ids = exported(lora_run, tmp_path / "export", dtype="float32"), ["video-audio", "image-small"]
    assert {value.dtype.name for value in read_tensors(output).values()} == {"float32", "int64"}
    assert read_json(output / "config.json") == read_json(CHECKPOINT / "config.json") | {"torch_dtype": "float32"}
    assert_same_scores(scores(output, ids), unmerged := scores(lora_run, ids), 1e-4)
    base = next(row for row in read_jsonl(REFERENCE / "expected.jsonl") if row["id"] == "image-small")
    assert largest_gap(unmerged["image-small"], base) > 0.1


def test_an_update_finer_than_bfloat16_is_reported_as_lost(tmp_path, caplog):
    source = write_variant(tmp_path / "model", {QUERY: np.ones((128, 64), jnp.bfloat16)})
    lora, factors = Lora(1, 1.0, ("mixer.q_proj",)), {"a": 1, "b": 1e-3}
    run = write_run(tmp_path / "run", source, lora, lambda path, weight: np.full_like(weight, factors[path[-1]]))

    rounding = export(ExportSettings(model=str(run), output=str(tmp_path / "rounded")))
    assert (rounding.share, rounding.worst_tensor, rounding.changed_tensors) == (1, QUERY, 1)
    assert rounding.largest_error == pytest.approx(1e-3, rel=1e-3)
    assert "--dtype float32 keeps it" in caplog.text
    assert export(ExportSettings(model=str(run), output=str(tmp_path / "exact"), dtype="float32")).share == 0
    assert (read_tensors(tmp_path / "exact")[QUERY] == np.float32(1.001)).all()


@pytest.mark.parametrize("stored_as", [np.float32, jnp.bfloat16])
def test_a_routers_bias_keeps_its_bits_through_a_run_and_a_bfloat16_export(stored_as, tmp_path):
    bias = np.linspace(7.001, 7.016, 16, dtype=np.float32)
    source = write_variant(tmp_path / "model", {ROUTER_BIAS: bias.astype(stored_as)})
    if stored_as is not np.float32:
        source = write_run(tmp_path / "run", source, change=lambda path, w: bias if "correction" in path else w)
    assert (
        read_tensors(exported(source, tmp_path / "export", dtype="bfloat16"))[ROUTER_BIAS].tobytes() == bias.tobytes()
    )


def test_a_large_file_is_split_and_never_held_whole(tmp_path):
    write_side_files(source := tmp_path / "model", "nano_3", CONFIGS["nano_3"] | {"moe_intermediate_size": 2048})
    write_random_weights(source)
    tracemalloc.start()
    output = exported(source, tmp_path / "export", shard_gigabytes=2e-3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (source / "model.safetensors").stat().st_size / 4
    assert_same_bits(read_tensors(output), read_tensors(source))


def test_a_failure_leaves_nothing_and_a_finished_export_is_never_overwritten(tmp_path, monkeypatch):
    def fail_on_the_last(values, path, metadata):
        assert not (tmp_path / "export").exists()
        if "00002-of" in path.name:
            raise OSError("No space left on device")
        save_tensors(values, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(writing, "save_tensors", fail_on_the_last)
        exported(CHECKPOINT, tmp_path / "export")
    assert not list(tmp_path.iterdir())
    output = exported(CHECKPOINT, tmp_path / "export")
    for taken in (output, output / "config.json"):
        with pytest.raises(UserError, match="never overwrites"):
            exported(CHECKPOINT, taken)


@pytest.mark.parametrize("format_", ["hf", "peft"])
def test_weights_that_are_not_finite_are_not_exported(format_, tmp_path):
    run = write_run(tmp_path / "run", lora=Lora(1, targets=("q_proj",)), change=lambda _, weight: weight + np.nan)
    with pytest.raises(UserError, match=r"checkpoints/1 gives .*q_proj.* NaN"):
        exported(run, tmp_path / "export", format=format_)


def test_an_incomplete_source_is_not_exported(tmp_path):
    with pytest.raises(UserError, match=f"missing tensor {QUERY}"):
        exported(write_variant(tmp_path / "model", {QUERY: None}), tmp_path / "export")


def test_a_run_whose_base_has_changed_is_not_exported(tmp_path):
    source = write_variant(tmp_path / "model", {})
    run = write_run(tmp_path / "run", source, Lora(1, targets=("attention",)))
    other = write_variant(tmp_path / "other", {QUERY: np.ones((128, 64), np.float32)})
    (run / "run.json").write_text(json.dumps(read_json(run / "run.json") | {"base": str(other)}))
    with pytest.raises(UserError, match="have changed"):
        exported(run, tmp_path / "export")
