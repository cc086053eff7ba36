import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def ask_peer(tmp_path_factory):
    """Runs jobs of torch_side.py in one process. Each keyword is a function's name followed by its arguments."""
    if not (python := os.environ.get("PEER_PYTHON")):
        pytest.fail(
            "Set PEER_PYTHON to a Python with torch, torchvision, transformers, peft, librosa and av.", pytrace=False
        )

    def ask(**jobs):
        file = tmp_path_factory.mktemp("peer") / "jobs.json"
        file.write_text(json.dumps(jobs, default=str))
        subprocess.run([python, "-m", "tests.peers.torch_side", file], cwd=Path(__file__).parents[2], check=True)
        return json.loads(file.read_text())

    return ask
