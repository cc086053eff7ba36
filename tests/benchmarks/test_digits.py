"""The digits run's verdict. `make digits` is the run itself, which takes minutes."""

import json

import pytest

from benchmarks.digits import ON_AN_H100, verdict
from tests.support import write_jsonl


@pytest.mark.parametrize(
    ("experts", "accuracy", "faults"),
    [
        ("mosaic_gpu/wide", 0.95, []),
        ("xla", 0.95, ["The experts ran as xla, not mosaic_gpu."]),
        ("mosaic_gpu", 0.89, ["The accuracy is below 90%."]),
    ],
)
def test_a_run_needs_every_kernel_and_its_accuracy(tmp_path, experts, accuracy, faults):
    (tmp_path / "run.json").write_text(json.dumps({"kernels": ON_AN_H100.kernels | {"experts": experts}}))
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": 400, "eval_accuracy": accuracy}])
    assert verdict(tmp_path, ON_AN_H100) == faults
