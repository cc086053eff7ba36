import importlib
from importlib import resources

import pytest

from launch.__main__ import COMMANDS
from launch.command import parse, run
from omni_jax.api.generate import GenerateSettings
from omni_jax.api.rl import RlSettings
from omni_jax.api.train import TrainSettings
from omni_jax.errors import UserError
from omni_jax.generate.completion import Request
from omni_jax.generate.sampling import Sampling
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "mine.yaml").write_text("# mine\r\nlearning_rate: 1e-5\r\noutput: café\r\n", encoding)
    settings = parse(TrainSettings, "", ["--config", str(tmp_path / "mine.yaml")])
    assert settings == TrainSettings(learning_rate=1e-5, output="café")


def test_a_repeated_setting_overrides_and_says_so(caplog):
    assert parse(TrainSettings, "", ["--steps", "1", "--steps=2"]).steps == 2
    assert "--steps is given more than once" in caplog.text


def test_a_request_for_no_reply_is_refused():
    with pytest.raises(UserError, match="samples=0"):
        Request(None, Sampling(), samples=0)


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
        (["--config", "twice.yaml"], "sets rank more than once"),
        (["--config", "latin.yaml"], "Cannot read --config latin.yaml"),
        (["--config", "deep.yaml"], "Cannot read --config deep.yaml"),
        (["--eval_data", "a.jsonl", "--eval_data=b.jsonl"], "--eval_data a.jsonl,b.jsonl"),
        (["--optimizer.beta2", "1"], "beta2 is 1.0"),
        (["--optimizer.beta1", "0.999999999"], "below 1"),
        (["--optimizer.eps", "1e-50"], "eps is 1e-50"),
        (["--optimizer.weight_decay", ".inf"], "weight_decay is inf"),
        (["--learning_rate", "1e39"], "finite"),
        (["--lora.rank", "2", "--lora.alpha", ".inf"], "alpha is inf"),
        (["--chat_template", "nowhere.jinja"], "no such file"),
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
    (tmp_path / "twice.yaml").write_text("lora: {rank: 1, rank: 2}\n")
    (tmp_path / "latin.yaml").write_text("output: café\n", "latin-1")
    (tmp_path / "deep.yaml").write_text("[" * 2000 + "]" * 2000)
    usual = ["--model", str(CHECKPOINT), "--output", "run", *([] if "--data" in flags else ["--data", str(CHATS)])]
    with pytest.raises(SystemExit, match="1"):
        run(importlib.import_module("launch.train").main, [*usual, *flags])
    error = capsys.readouterr().err
    assert cause in error and "Traceback" not in error
    assert not (tmp_path / "run").exists()
