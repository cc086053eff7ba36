import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.rehearsal
def test_the_cpu_command_runs_both_sides_and_they_agree():
    command = [sys.executable, "-m", "benchmarks.cpu", "videos", "sounds", "--seed", "3"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert [line.split(":")[0] for line in finished.stdout.splitlines()] == ["videos", "sounds"]
