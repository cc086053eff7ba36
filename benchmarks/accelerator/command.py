"""The command. Each side runs alone in a process, which frees the device and can be stopped when its time is up."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.accelerator.cases import Cases, step_cases, unit_config
from benchmarks.accelerator.protocol import Job
from benchmarks.accelerator.report import line, records_of, row

_PEER_SHARE = 0.45  # of the budget, at most
_REHEARSAL = "A small rehearsal on the CPU: not a measurement of any accelerator."


def _run(python: str, side: str, job: Path, seconds: float, small: bool) -> list[str]:
    """Notes on how it ended."""
    on_cpu = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} if small else {}
    command = [python, "-m", f"benchmarks.accelerator.{side}", job]
    try:
        subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | on_cpu, timeout=seconds, check=True)
    except subprocess.TimeoutExpired:
        return [f"{side}: stopped after {seconds:.0f} s, with settings untried. A larger --budget tries more."]
    except subprocess.CalledProcessError as error:
        return [f"{side}: ended with status {error.returncode}; what it had not measured is missing."]
    except OSError as error:
        return [f"{side}: missing, as it did not start ({error})."]
    return []


def main(platform: str, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help=_REHEARSAL)
    parser.add_argument("--output", type=argparse.FileType("w"), help="also write the results here, as JSON")
    parser.add_argument("--budget", type=float, default=900, help="seconds after which it reports what it has")
    arguments = parser.parse_args()
    small, deadline = arguments.small, time.monotonic() + arguments.budget
    jax.config.update("jax_platforms", "cpu")  # this process must not hold the device

    config, notes = unit_config(small), [_REHEARSAL] * small
    tokens = 128 if small else 16384
    cases = step_cases(config, tokens // 4, arguments.seed) if platform == "gpu" else []  # few TPU chips hold them
    cases += Cases(config, tokens, arguments.seed).all()
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(platform, small, config, cases, Path(scratch) / "records.jsonl")
        job.records.touch()
        (file := Path(scratch) / "job.pickle").write_bytes(pickle.dumps(job))
        if platform == "gpu":
            python = os.environ.get("PEER_PYTHON") or sys.executable
            notes += _run(python, "peer", file, _PEER_SHARE * arguments.budget, small)
        notes += _run(sys.executable, "ours", file, max(0, deadline - time.monotonic()), small)
        records = [{key: value for key, value in record.items() if key != "values"} for record in job.read()]

    device, rows = records_of("device", records), [row(case, records) for case in cases]
    failures = [record for record in records if record["side"] in ("peer", "xla", "plan") and "failure" in record]
    sections = {"device": device, "table": rows, "baseline_failures": failures, "sweep": records_of("sweep", records)}
    for title, section in sections.items():
        print(f"{title.replace('_', ' ')}:", *map(line, section), sep="\n  ")
    print(*notes, sep="\n")
    if arguments.output:
        with arguments.output as output:
            json.dump({"notes": notes, "seed": arguments.seed, **sections, "records": records}, output, indent=1)
    sys.exit(any(result.get("failure") for result in device + rows))
