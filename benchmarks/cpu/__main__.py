"""Time omni_jax beside transformers on this machine's CPU, in float32. PEER_PYTHON names a Python that has torch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.cpu.workloads import write_model, write_workloads
from omni_jax.hardware import GIB

# name: (task, model, data)
ROWS = {
    "multimodal": ("train", "model", "multimodal"),
    "text": ("train", "model", "text"),
    "dense": ("train", "model", "dense"),
    "scoring": ("scoring", "model", "multimodal"),
    "one_request": ("generation", "model", "one_request"),
    "many_requests": ("generation", "model", "many_requests"),
    "images": ("preparation", "released", "images"),
    "videos": ("preparation", "released", "videos"),
    "sounds": ("preparation", "released", "sounds"),
}


def measure(side: str, folder: Path, task: str, model: str, data: str) -> dict:
    python = os.environ["PEER_PYTHON"] if side == "peer" else sys.executable
    command = [python, "-m", f"benchmarks.cpu.{side}", task, folder / model, folder / f"{data}.jsonl"]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout.splitlines()[-1])


def side_by_side(folder: Path, name: str) -> str:
    ours, theirs = (measure(side, folder, *ROWS[name]) for side in ("ours", "peer"))
    if expected := theirs["values"]:  # a tie between experts may move a few
        assert np.quantile(np.abs(np.subtract(ours["values"][: len(expected)], expected)), 0.95) < 2e-3, (
            "the sides disagree"
        )
    a, b = ours["tokens_per_second"], theirs["tokens_per_second"]
    memory = f"{ours['peak_bytes'] / GIB:.1f} and {theirs['peak_bytes'] / GIB:.1f} GiB"
    return f"{a:,.0f} against {b:,.0f} tokens/s: {a / b:.2f}x; {memory}; {theirs['settings']}"


def length_scaling(folder: Path, seed: int) -> str:
    write_model(folder / "no_attention", seed, hybrid_override_pattern="MEMEME", num_hidden_layers=6)
    short, long = (
        measure("ours", folder, "train", "no_attention", data)["tokens_per_second"] for data in ("wide", "long")
    )
    return f"without the attention layer, a token at 1 x 16,384 takes {short / long:.2f}x its time at 8 x 2,048"


def default_recompute(folder: Path, _seed: int) -> str:
    ours = measure("ours", folder, "train_recomputing", "model", "dense")
    return f"dense with --recompute all: {ours['tokens_per_second']:,.0f} tokens/s; {ours['peak_bytes'] / GIB:.1f} GiB"


def start_up(folder: Path, _seed: int) -> str:
    """The second of two starts finds the first one's compiled step."""
    for attempt in range(2):
        metrics, started = folder / f"run{attempt}" / "metrics.jsonl", time.perf_counter()
        flags = ["--model", folder / "model", "--data", folder / "text.jsonl", "--seq_len", "2048", "--batch_size", "1"]
        with subprocess.Popen(
            [sys.executable, "-m", "launch.train", *flags, "--output", metrics.parent], stderr=subprocess.DEVNULL
        ) as run:
            while not (metrics.exists() and metrics.stat().st_size):
                assert run.poll() is None, "training failed"
                time.sleep(0.05)
            seconds = time.perf_counter() - started
            run.kill()
    return f"{seconds:.1f} s from the command to the end of step 1, with a warm compile cache"


OURS_ALONE = {"length": length_scaling, "recomputed": default_recompute, "start": start_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*ROWS, *OURS_ALONE], help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {*ROWS, *OURS_ALONE}:
        parser.error(f"no row is named {', '.join(unknown)}; choose from {', '.join([*ROWS, *OURS_ALONE])}")
    if ROWS.keys() & arguments.rows and not os.environ.get("PEER_PYTHON"):
        parser.error("set PEER_PYTHON to a Python that has tests/peers/requirements.txt")
    os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_workloads(folder, arguments.seed)
        for name in arguments.rows:
            line = side_by_side(folder, name) if name in ROWS else OURS_ALONE[name](folder, arguments.seed)
            print(f"{name}: {line}", flush=True)


main()
