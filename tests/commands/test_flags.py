import importlib
from importlib import resources

import pytest

from launch.__main__ import COMMANDS
from launch.command import parse, run
from omni_jax.api.generate import GenerateSettings
from omni_jax.api.rl import RlSettings
from omni_jax.api.train import TrainSettings
from tests.support import CHATS, CHECKPOINT


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"launch.{name}").main(["--help"])
    assert "--model" in capsys.readouterr().out


def test_flags_override_the_file_wherever_it_stands(tmp_path):
    (tmp_path / "mine.yaml").write_text("steps: 7\nlearning_rate: 1e-5\nmesh: {tensor: 2}\nfreeze: [audio]\n")
    flags = ["--steps", "9", "--config", str(tmp_path / "mine.yaml"), "--mesh.context", "4", "--packing", "false"]
    settings = parse(TrainSettings, "", flags)
    assert (settings.steps, settings.learning_rate, settings.packing, settings.freeze) == (9, 1e-5, False, ("audio",))
    assert (settings.mesh.tensor, settings.mesh.context) == (2, 4)


@pytest.mark.parametrize("flags", [["--image", "a", "b"], ["--image", "a", "--image=b"], ["--image", "[a,b]"]])
def test_a_list_can_be_given_in_any_usual_way(flags):
    assert parse(GenerateSettings, "", flags).image == ("a", "b")


@pytest.mark.parametrize("text", ["null", "12", "a: b", "[1]", " x # y"])
def test_a_prompt_stays_text(text):
    assert parse(GenerateSettings, "", ["--prompt", text]).prompt == text


@pytest.mark.parametrize(
    "recipe", sorted(f.name for f in resources.files("configs").iterdir() if f.name.endswith(".yaml"))
)
def test_every_recipe_parses_from_any_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind = RlSettings if "grpo" in recipe or "rl" in recipe else TrainSettings
    assert parse(kind, "", ["--config", recipe.removesuffix(".yaml")]) != kind()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stpes", "3"], "stpes"),
        (["--config", "typo.yaml"], "lerning_rate"),
        (["--config", "nope"], "sft_h100_8"),
        (["--steps", "0"], "--steps is 0"),
        (["--dtype", "float8"], "bfloat16"),
        (["--mesh.data", "0"], "--mesh.data is 0"),
        (["--mesh.data", "64"], "64 devices"),
        (["--accumulation", "3"], "does not divide"),
        (["--model", "./nowhere"], "neither a folder"),
        (["--data", "nowhere.jsonl"], "nowhere.jsonl"),
        (["--seq_len", "40"], "line 2"),
        (["--kernels.scan", "pallas_tpu"], "cannot run"),
        (["--lora.rank", "2", "--lora.targets", "gate_proj"], "matches no layer"),
    ],
)
def test_a_mistake_gives_one_message_and_no_traceback(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)  # leave pytest's handlers
    monkeypatch.setattr("launch.command.still_compiling", lambda: False)  # an earlier test's must not end this process
    (tmp_path / "typo.yaml").write_text("lerning_rate: 1\n")
    usual = ["--model", str(CHECKPOINT), "--data", str(CHATS), "--output", "run"]
    with pytest.raises(SystemExit, match="1"):
        run(importlib.import_module("launch.train").main, [*usual, *flags])
    error = capsys.readouterr().err
    assert cause in error and "Traceback" not in error
    assert not (tmp_path / "run").exists()
