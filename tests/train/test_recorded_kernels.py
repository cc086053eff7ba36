"""A run's record of its kernels."""

import dataclasses
import json
import shutil

import pytest

from omni_jax.api.session import open_session
from omni_jax.api.train import TrainSettings, fine_tune
from omni_jax.errors import UserError
from omni_jax.ops.selection import KernelRequest
from tests.support import text_chats, write_jsonl
from tests.train.test_training import CONSTANT  # the same step, so that the two files share their compiles


@pytest.fixture(scope="module")
def started(small_model, tmp_path_factory):
    """Two steps with a scan that the CPU would not choose."""
    folder = tmp_path_factory.mktemp("started")
    data = str(write_jsonl(folder / "chats.jsonl", text_chats(22)))
    settings = TrainSettings(
        model=small_model, data=data, output=str(folder / "run"), seq_len=64, batch_size=4, optimizer=CONSTANT
    )
    fine_tune(dataclasses.replace(settings, steps=2, kernels=KernelRequest(scan="pallas_tpu_interpret")))
    return settings


def copy_of(started, tmp_path, *without, **changes):
    """The settings that resume a copy of the run, whose record lacks some fields or has others."""
    folder = shutil.copytree(started.output, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text()) | changes
    (folder / "run.json").write_text(json.dumps({name: record[name] for name in record.keys() - without}))
    return dataclasses.replace(started, output=str(folder), steps=3)


def recorded(tmp_path):
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    return record["format_version"], record["device_kind"], record["kernels"]["scan"]


def test_a_resumed_run_keeps_its_kernels(started, tmp_path):
    assert fine_tune(copy_of(started, tmp_path))[-1]["step"] == 3
    assert recorded(tmp_path) == (2, "cpu", "pallas_tpu_interpret")


def test_a_run_without_the_record_resumes_and_gains_one(started, tmp_path):
    assert fine_tune(copy_of(started, tmp_path, "kernels", "device_kind"))[-1]["step"] == 3
    assert recorded(tmp_path) == (2, "cpu", "xla")


def test_other_hardware_chooses_again_and_says_so(started, tmp_path, caplog):
    with open_session(copy_of(started, tmp_path, device_kind="TPU v4")) as session:
        assert session.execution.kernels.scan == "xla"
    assert "ran on TPU v4" in caplog.text


def test_a_damaged_record_is_named(started, tmp_path):
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        fine_tune(copy_of(started, tmp_path, kernels=["xla"]))
