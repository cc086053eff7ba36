"""Real processes: signals, failures, and several hosts on loopback."""

import contextlib
import shutil
import signal
import socket
import time

import pytest
from etils import epath

from omni_jax.api.score import ScoreSettings, score
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.demo.questions import write_questions
from omni_jax.train.metrics import read_metrics
from omni_jax.weights.run import latest_step
from tests.support import CHATS, CHECKPOINT, run_command, start_command, text_chats, write_jsonl

STEPS = 60


def losses(folder):
    return [line["loss"] for line in read_metrics(epath.Path(folder))]


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def wait_for(condition, *processes):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.01)


@contextlib.contextmanager
def hosts(count, settings, logs, command="train"):
    """The second starts as `omni-jax` does, so that the hosts reach each compile through different calls."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"hosts.coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "hosts.count": count} if count > 1 else {}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            log = stack.enter_context((logs / f"host{index}.log").open("w"))
            arguments = flags(settings | job | {"hosts.index": index})
            processes.append(start_command(command, *arguments, as_installed=index > 0, stdout=log))
            stack.callback(processes[-1].kill)
        try:
            yield processes
        finally:
            print(*(log.read_text()[-3000:] for log in sorted(logs.glob("host*.log"))), sep="\n")


@pytest.fixture
def job(small_model, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", text_chats(50))
    sizes = {"steps": STEPS, "seq_len": 64, "batch_size": 4, "checkpoint_every": 7, "learning_rate": 1e-3}
    return {"model": small_model, "data": str(data), "output": str(tmp_path / "run")} | sizes


def uninterrupted(job, tmp_path):
    return fine_tune(TrainSettings(**job | {"output": str(tmp_path / "whole")}))


@pytest.mark.slow
def test_a_run_killed_with_sigkill_resumes_to_the_same_losses(job, tmp_path):
    expected = [line["loss"] for line in uninterrupted(job, tmp_path)]
    with hosts(1, job, tmp_path) as (process,):
        wait_for(lambda: len(losses(job["output"])) > 16, process)
        process.kill()
        process.wait()
    assert 0 < latest_step(epath.Path(job["output"])) < STEPS
    fine_tune(TrainSettings(**job))
    assert losses(job["output"]) == expected


def test_sigterm_saves_the_current_step_and_exits(job, tmp_path):
    with hosts(1, job | {"steps": 10**5, "checkpoint_every": 10**5}, tmp_path) as (process,):
        wait_for(lambda: len(losses(job["output"])) > 2, process)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert latest_step(epath.Path(job["output"])) == len(losses(job["output"]))


def test_editing_the_data_saves_the_run_and_stops_it_naming_the_file(job, tmp_path):
    with hosts(1, job | {"steps": 10**5, "checkpoint_every": 10**5}, tmp_path) as (process,):
        wait_for(lambda: len(losses(job["output"])) > 2, process)
        good = shutil.copy(job["data"], tmp_path / "good.jsonl")
        write_jsonl(job["data"], [])
        assert process.wait(60) == 1
    log = (tmp_path / "host0.log").read_text()
    assert "chats.jsonl" in log.splitlines()[-1] and "is saved" in log and "Traceback" not in log
    assert latest_step(epath.Path(job["output"])) == len(losses(job["output"]))
    steps = latest_step(epath.Path(job["output"])) + 1
    assert fine_tune(TrainSettings(**job | {"data": str(good), "steps": steps}))[-1]["step"] == steps


@pytest.fixture
def mixed_job(job, tmp_path):
    """With two rows a step, hosts often differ in whether they have media. The evaluation ends on a short step."""
    media = [question.chat() for question in write_questions(tmp_path, "train", ["image", "audio"], each=3, seed=0)]
    write_jsonl(job["data"], text_chats(7) + media)
    held_out = write_jsonl(tmp_path / "test.jsonl", media[:1] + text_chats(2))
    return job | {"batch_size": 2, "packing": False, "eval_data": str(held_out), "max_buckets": 1}


@pytest.mark.slow
def test_two_hosts_equal_one_and_a_run_moves_between_them(mixed_job, tmp_path):
    job, run = mixed_job, epath.Path(mixed_job["output"])
    expected = uninterrupted(job, tmp_path)
    with hosts(2, job | {"mesh.data": 2, "mesh.context": 2}, tmp_path) as processes:
        wait_for(lambda: len(losses(run)) > 9, *processes)
        processes[1].terminate()  # one host's signal stops them all at the same step
        assert [process.wait(120) for process in processes] == [128 + signal.SIGTERM] * 2
    assert latest_step(run) == len(losses(run)) < STEPS
    with hosts(1, job, tmp_path) as (process,):
        stopped = latest_step(run)
        wait_for(lambda: len(losses(run)) > stopped, process)
        process.terminate()
        process.wait(120)
    assert latest_step(run) < STEPS
    with hosts(2, job | {"mesh.context": 2}, tmp_path) as processes:  # each host now holds half of every row
        assert [process.wait(400) for process in processes] == [0, 0]
    assert losses(run) == pytest.approx([line["loss"] for line in expected], rel=1e-4)
    assert read_metrics(run)[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_host_is_killed_the_other_fails_and_the_checkpoint_is_whole(job, tmp_path, victim):
    run = epath.Path(job["output"])
    with hosts(2, job | {"steps": 10**5}, tmp_path) as processes:
        wait_for(lambda: len(losses(run)) >= 14, *processes)  # as a save begins
        processes[victim].kill()
        assert processes[1 - victim].wait(200) != 0
    steps = latest_step(run) + 1
    assert fine_tune(TrainSettings(**job | {"steps": steps}))[-1]["step"] == steps


@pytest.mark.slow
def test_the_main_job_on_a_mesh_of_virtual_devices(tmp_path):
    mesh = ["--mesh.data", 2, "--mesh.tensor", 2, "--mesh.context", 2]
    run_command("train", "--model", CHECKPOINT, "--data", CHATS, "--output", tmp_path / "run", *mesh)
    rows = score(ScoreSettings(model=str(CHECKPOINT), data=str(CHATS)))
    supervised = [-p for row in rows for p, counts in zip(row["logprobs"], row["loss_mask"], strict=True) if counts]
    assert losses(tmp_path / "run") == pytest.approx([sum(supervised) / len(supervised)], rel=1e-5)
