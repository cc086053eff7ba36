"""Runs that release 0.1.0 stored, on a base of their own and with videos in their data. See make_stored_runs.py."""

import json
import shutil
from typing import NamedTuple

from omni_jax import Lora, TrainSettings
from tests.support import FIXTURES

STORED_RUNS = FIXTURES / "stored_runs"


class StoredRun(NamedTuple):
    settings: TrainSettings  # that resume it from step 2 to step 4; `output` is its folder
    losses: list[float]  # of all four steps, when that release took them without a stop
    scores: list[dict]  # that release's, of the run at step 2 on its own data


def stored_run(folder, name):
    """A copy of "full" or "lora" in `folder`, with its base's new place in its record."""
    run = shutil.copytree(STORED_RUNS / name, folder / name)
    base = str(STORED_RUNS / "base")
    (run / "run.json").write_text((run / "run.json").read_text().replace("/moved/base", base))
    expected = json.loads((STORED_RUNS / f"{name}.json").read_text())
    settings = TrainSettings(
        model=base,
        data=str(STORED_RUNS / "chats.jsonl"),
        output=str(run),
        lora=Lora(rank=2) if name == "lora" else Lora(),
        **expected["settings"],
    )
    return StoredRun(settings, expected["losses"], expected["scores"])
