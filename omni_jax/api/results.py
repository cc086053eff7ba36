"""Writing a command's results as JSONL."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import jax
from etils import epath

from omni_jax.config import Json
from omni_jax.errors import UserError
from omni_jax.weights.source import absolute_path


def write_results(rows: Iterable[Json], output: str | None, *, data: str | None) -> None:
    """To `output`, which is replaced only once every row is there, or else to standard output."""
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if jax.process_index() > 0:  # it must still take its part in the work
        for _ in lines:
            pass
    elif output is None:
        sys.stdout.writelines(lines)
    else:
        target = epath.Path(output) if str(output).startswith("/dev/") else absolute_path(output)
        if target.is_dir() or (data and target == absolute_path(data)):
            raise UserError(
                f"--output {output} is {'a folder' if target.is_dir() else 'the data file'}. Name a new file."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        if "://" not in str(output) and target.exists() and not Path(target).is_file():  # a pipe or a device
            with target.open("w") as file:
                return file.writelines(lines)
        draft = target.with_name(f"{target.name}.partial")
        with draft.open("w") as file:
            file.writelines(lines)
        draft.replace(target)
