"""The accelerator benchmarks, rehearsed on the CPU. No test looks at a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.accelerator.ours import check
from benchmarks.accelerator.protocol import Case, Job
from benchmarks.accelerator.report import line, row


def run(*command, status=0, **environment):
    environment["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    finished = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished.stdout


def rehearse(platform, folder, *flags, python=sys.executable, **options):
    command = [python, "-m", f"benchmarks.{platform}", "--small", "--output", folder / "report.json", *flags]
    assert "not a measurement of any accelerator" in run(*command, **options)
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_on_the_oldest_versions_the_gpu_command_agrees_with_torch_and_its_kernels_lower(tmp_path):
    python = os.environ.get("BENCHMARK_PYTHON")
    assert python, "Set BENCHMARK_PYTHON to a Python 3.12 that has tests/benchmarks/requirements.txt."
    kernels = run(python, "-m", "tests.benchmarks.lower_for_hopper")
    assert "scan pallas_gpu, attention mosaic_gpu, experts mosaic_gpu" in kernels

    report = rehearse("gpu", tmp_path, "--seed", "1", python=python)
    assert [result["case"].split(" of ")[0] for result in report["table"][:2]] == ["full step", "LoRA step"]
    for result in report["table"]:
        has_torch_form = not result["case"].endswith(("documents", "attention"))
        assert bool(set(result["errors"]) - {"XLA"}) == has_torch_form, "PEER_PYTHON needs torch and transformers"
        assert ("speedup" in result) == result["case"].startswith(("full", "LoRA", "experts", "M"))
    assert [list(setting["errors"]) for setting in report["sweep"]] == [["the default"]]


@pytest.mark.rehearsal
def test_the_tpu_command_checks_every_row_against_xla(tmp_path):
    report = rehearse("tpu", tmp_path)
    assert {(result["peer"], *result["errors"]) for result in report["table"]} == {("XLA", "XLA")}
    assert [list(setting["errors"]) for setting in report["sweep"]] == [["the default"]]


@pytest.mark.slow
def test_without_a_peer_or_time_the_command_still_reports(tmp_path):
    report = rehearse("gpu", tmp_path, "--budget", "0", status=1, PEER_PYTHON=str(tmp_path / "absent"))
    assert [note.split()[:2] for note in report["notes"][1:]] == [["peer:", "missing,"], ["ours:", "stopped"]]
    assert {result["failure"] for result in report["table"]} == {"not reached"}


@pytest.mark.parametrize("wrong", [1.2, float("nan")])
def test_wrong_values_leave_a_row_without_figures(tmp_path, wrong):
    job = Job("gpu", True, {}, [], tmp_path / "records.jsonl")
    with job.recording("peer", "scan", "torch") as record:
        record["seconds"] = 1.0
    with job.recording("ours", "scan") as record:
        check(record, "scan", {"y": [1.0], "x": [wrong]}, {"torch": {"y": [1.0], "x": [1.0]}})
        record["seconds"] = 1.0
    result = row(Case("scan", "scan", {}), job.read())
    assert "differ from those of torch" in result["failure"]
    assert result["seconds"] is None and result["peer"] is None


def test_a_row_shows_plans_estimate_beside_its_time():
    records = [{"side": "ours", "seconds": 0.25}, {"side": "plan", "estimated_seconds": 0.2}]
    result = row(Case("step", "step", {}), [record | {"case": "step"} for record in records])
    assert "250.000 ms; plan estimates 200.000 ms" in line(result)
