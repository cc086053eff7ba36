import threading
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import pytest

from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.hardware import GIB
from omni_jax.train.compiler import Compiler, compiles_at_once
from tests.support import random_chats, text_chats, write_jsonl


@pytest.fixture
def compiled():
    """The name and thread of each program that is compiled, or read from the disk's cache."""
    programs = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            programs.append((fun_name, threading.current_thread()))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield programs
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.slow
def test_each_bucket_of_random_sizes_and_modalities_compiles_once_and_ahead(
    small_model, tmp_path, caplog, monkeypatch, compiled
):
    monkeypatch.setattr("omni_jax.data.buckets._LEAST_WORK", 0)  # or so short a run would get a single bucket
    caplog.set_level("INFO", "omni_jax")
    settings = TrainSettings(
        model=small_model,
        data=str(write_jsonl(tmp_path / "chats.jsonl", random_chats(200, tmp_path))),
        eval_data=str(write_jsonl(tmp_path / "test.jsonl", text_chats(2))),
        output=str(tmp_path / "run"),
        seq_len=317,
        batch_size=2,
        packing=False,
        max_buckets=2,
    )
    assert len(fine_tune(settings)) == 100
    assert caplog.text.count("Bucket(") == 2
    for program, count in (("train_step", 2), ("score_step", 1)):
        threads = [thread for name, thread in compiled if program in name]
        assert len(threads) == count and threading.current_thread() not in threads


def program(compile_):
    return lambda: SimpleNamespace(lower=lambda: SimpleNamespace(compile=compile_))


def test_programs_compile_side_by_side_and_a_failure_reaches_whoever_needs_the_program(monkeypatch):
    monkeypatch.setattr("omni_jax.train.compiler.compiles_at_once", lambda *_: 2)
    both = threading.Barrier(2, timeout=30)
    with Compiler("tpu", nullcontext) as compiler:
        for name, compile_ in {"first": both.wait, "second": both.wait, "broken": lambda: 1 / 0}.items():
            compiler.start(name, program(compile_))
        compiler.clear_devices()
        compiler.wait_for("first")
        with pytest.raises(ZeroDivisionError):
            compiler.wait_for("broken")


def test_a_gpu_takes_no_step_while_a_program_compiles():
    done = threading.Event()
    with Compiler("gpu", nullcontext) as compiler:
        compiler.start("late", program(lambda: done.wait(0.1) or done.set()))
        compiler.clear_devices()
        assert done.is_set()


@pytest.mark.parametrize(
    ("platform", "hosts", "cores", "gib", "expected"),
    [("gpu", 1, 16, 960, 8), ("tpu", 4, 200, 96, 4), ("gpu", 2, 200, 960, 1), ("cpu", 1, 1, 4, 1)],
)
def test_cores_memory_and_shared_autotuning_bound_the_compiles(platform, hosts, cores, gib, expected):
    assert compiles_at_once(platform, hosts, cores, gib * GIB) == expected
