"""What `--data` names: one source, several with commas between, or a file that lists them. Each may have a weight."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_jax.data.containers import Container
from omni_jax.data.files import find_containers, local_path, read_yaml
from omni_jax.errors import UserError
from omni_jax.inputs.finder import hub_snapshot, lies_within

_KEYS = ("data", "weight", "media_dir")
_JSON_MIXTURE = re.compile(rb'\W*\{\s*"mixture"\s*:')


@dataclass(frozen=True)
class Ingredient:
    name: str
    containers: list[Container]
    weight: float | None  # its share of the examples drawn, before normalising
    media_dir: Path | None  # by default each file's own folder


def read_mixture(data: str, media_dir: Path | None = None, usual_split: str = "train") -> list[Ingredient]:
    base, path = Path.cwd(), local_path(data, Path.cwd())
    exists = os.path.exists(path)  # noqa: PTH110 (Path's own raises on a long list of names)
    if exists and path.is_file() and _lists_sources(path):
        base, entries = path.parent, _listed(path)
    else:
        entries = [{"data": data}] if exists else [_inline(text.strip()) for text in data.split(",")]
    if len({entry.get("weight") is None for entry in entries}) > 1:
        raise UserError(f"In {data}, give every source a weight, or none.")
    return [
        Ingredient(
            entry["data"],
            find_containers(entry["data"], base, usual_split),
            _weight(entry),
            local_path(str(entry["media_dir"]), base) if entry.get("media_dir") else media_dir,
        )
        for entry in entries
    ]


def _lists_sources(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (".yaml", ".yml")
    with path.open("rb") as file:
        return bool(_JSON_MIXTURE.match(file.read(256)))


def _listed(path: Path) -> list[dict[str, Any]]:
    content = read_yaml(path)
    entries = content.get("mixture") if isinstance(content, dict) else None
    if not (entries and isinstance(entries, list)):
        raise UserError(f"{path} must have `mixture`: a list of sources, each with {', '.join(_KEYS)}.")
    for number, entry in enumerate(entries, 1):
        if not (isinstance(entry, dict) and isinstance(entry.get("data"), str) and entry.keys() <= set(_KEYS)):
            raise UserError(f"{path}, source {number}: it needs `data`, and may have `weight` and `media_dir`: {entry}")
        if snapshot := hub_snapshot(path):
            for name in filter(None, (entry["data"], entry.get("media_dir"))):
                if not lies_within(local_path(str(name), path.parent), [snapshot]):
                    raise UserError(f"{path}, source {number}: {name} leads outside the downloaded dataset's folder.")
    return entries


def _inline(text: str) -> dict[str, Any]:
    if not text:
        raise UserError("--data has an empty name among its sources.")
    weighted = re.fullmatch(r"(.+)@([-+.\deE]+)", text)
    return {"data": weighted[1], "weight": weighted[2]} if weighted else {"data": text}


def _weight(entry: dict[str, Any]) -> float | None:
    if (given := entry.get("weight")) is None:
        return None
    try:
        if 0 < (weight := float(given)) < math.inf:
            return weight
    except (TypeError, ValueError):
        pass
    raise UserError(f"The weight of {entry['data']} is {given}; it must be a number above 0.")
