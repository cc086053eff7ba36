"""Each command in a process of its own, as a user starts it. Only there is JAX not yet set up."""

import json
import os
import signal

import pytest

from omni_jax.api.generate import GenerateSettings, generate_replies, write_replies
from omni_jax.api.score import ScoreSettings, score
from omni_jax.errors import UserError
from tests.commands.test_processes import flags, hosts, wait_for
from tests.support import read_jsonl, run_command, text_chats, write_jsonl

MESH = {"mesh.data": 2}
REWARD_THAT_STARTS_JAX = """
import jax.numpy as jnp

SCALE = float(jnp.ones(()))

def reward(reply, row):
    return SCALE * len(reply)
"""


@pytest.fixture
def job(small_model, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", text_chats(12))
    return {"model": small_model, "data": str(data), "seq_len": 64, "batch_size": 4}


def assert_same_lines(lines, expected):
    for line, alone in zip(lines, expected, strict=True):
        assert line == alone | {"logprobs": pytest.approx(alone["logprobs"], abs=1e-4)}


def test_score(job, tmp_path):
    assert "Mesh 2x1x1" in run_command("score", *flags(job | MESH), "--output", tmp_path / "scores.jsonl")
    assert_same_lines(read_jsonl(tmp_path / "scores.jsonl"), score(ScoreSettings(**job)))


@pytest.mark.slow
def test_score_on_two_hosts(job, tmp_path):
    with hosts(2, job | MESH | {"output": tmp_path / "scores.jsonl"}, tmp_path, "score") as processes:
        assert [process.wait(400) for process in processes] == [0, 0]
    assert_same_lines(read_jsonl(tmp_path / "scores.jsonl"), score(ScoreSettings(**job)))


@pytest.mark.slow
def test_generate_refuses_a_second_job_and_goes_on_after_a_kill(job, tmp_path):
    write_jsonl(job["data"], text_chats(200))
    job |= {"max_new_tokens": 8, "output": str(tmp_path / "replies.jsonl")}
    draft = tmp_path / "replies.jsonl.partial"
    with hosts(1, job | MESH, tmp_path, "generate") as (process,):
        wait_for(lambda: draft.exists() and draft.read_text().count("\n") > 2, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="Another job is writing"):
            write_replies(GenerateSettings(**job))
        process.kill()
        process.wait()
    assert "Mesh 2x1x1" in (tmp_path / "host0.log").read_text()
    finished = draft.read_text().splitlines()[:2]
    write_replies(GenerateSettings(**job))
    assert set(finished) < set((tmp_path / "replies.jsonl").read_text().splitlines())
    assert_same_lines(read_jsonl(job["output"]), generate_replies(GenerateSettings(**job)))


@pytest.mark.slow
def test_check_plan_rl_and_export(job, tmp_path, monkeypatch):
    """`train` has its turn in test_processes.py. Export takes no mesh, but reads what one saved."""
    run = tmp_path / "run"
    (tmp_path / "mine.py").write_text(REWARD_THAT_STARTS_JAX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    job |= MESH | {"output": run, "reward": "mine:reward", "max_new_tokens": 3, "grpo.group_size": 2, "steps": 1}
    assert "Bad rows" in run_command("check", *flags(job))
    run_command("plan", *flags(job), "--hardware", "v6e-2")
    assert json.loads((run / "plan.json").read_text())["mesh"] == {"data": 2, "tensor": 1, "context": 1}
    assert "Mesh 2x1x1" in run_command("rl", *flags(job))
    assert read_jsonl(run / "metrics.jsonl")[0]["logprob_gap"] < 1e-4
    run_command("export", "--model", run, "--output", tmp_path / "export")
    assert (tmp_path / "export" / "model.safetensors").exists()
