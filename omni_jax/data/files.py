"""The files that one name stands for: a file, a glob, a folder or a Hub dataset, perhaps with a split."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml

from omni_jax.data.containers import ArrayRecords, Container, JsonLines, JsonValues
from omni_jax.data.outputs import is_output
from omni_jax.data.parquet import Parquet
from omni_jax.data.shards import Shard
from omni_jax.errors import UserError
from omni_jax.inputs.finder import hub_snapshot, lies_within

log = logging.getLogger(__name__)

# A folder is read as the first of these that it holds: the later ones are then its notes or its media.
_CONTAINERS: dict[str, type[Container]] = {
    r"\.parquet$": Parquet,
    r"\.array_?record(-\d+-of-\d+)?$": ArrayRecords,
    r"\.(jsonl|ndjson)$": JsonLines,
    r"\.json$": JsonValues,
    r"\.tar$": Shard,
}
_FORMATS = ".jsonl, .json, .parquet, .tar or .array_record"
_NOTES = ("dataset_info.json", "dataset_infos.json", "state.json", "features.json")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd|lz4|zip)$", re.IGNORECASE)
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test",),
}
_ENERGON = ".nv-meta"
_HUB = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)/?(.*)")


def read_yaml(path: Path) -> Any:
    """Plain values only: nothing that the file names is built or imported."""
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    except RecursionError:
        raise UserError(f"Cannot read {path}: it is nested too deeply.") from None


def local_path(name: str, base: Path) -> Path:
    return base / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on an unknown user)


def find_containers(name: str, base: Path, usual_split: str) -> list[Container]:
    """`usual_split` is taken from a folder whose files name splits, unless `name` ends in :SPLIT."""
    split = None
    if not local_path(name, base).exists() and (parts := re.fullmatch(r"(.+):(\w+)", name)):
        name, split = parts.groups()
    path = local_path(name, base)
    looks_like_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not (path.parent.exists() or _kind(path))
    if hub := _HUB.fullmatch(f"hf://{name}" if looks_like_hub_id else name):
        snapshot = _download(hub[1], hub[2], split)
        found = _containers(snapshot / hub[2], Path(glob.escape(str(snapshot)), hub[2]), split, usual_split)
        return [_downloaded(container, snapshot) for container in found]
    if "://" in name:
        raise UserError(f"The data {name} is neither local nor on the Hub. Copy it, or mount its bucket.")
    found = _containers(path, local_path(name, Path(glob.escape(str(base)))), split, usual_split)
    return [_downloaded(container, hub_snapshot(path) or hub_snapshot(container.path)) for container in found]


def _downloaded(container: Container, snapshot: Path | None) -> Container:
    if snapshot and not lies_within(container.path, [snapshot]):
        raise UserError(f"{container.path} leads outside the downloaded dataset's folder.")
    return replace(container, download=snapshot)


def _containers(path: Path, pattern: Path, split: str | None, usual_split: str) -> list[Container]:
    """`pattern` is matched if there is nothing at `path`."""
    if path.is_dir():
        return _in_folder(path, split, usual_split)
    if split:
        raise UserError(f"The split {split!r} can be taken only from a folder, and {path} is not one.")
    files = [path] if path.exists() else [file for one in _expand_ranges(str(pattern)) for file in _matches(one)]
    return [_container(file) for file in files]


def _kind(path: Path) -> type[Container] | None:
    """Compressed files count, so that they are refused and not passed over."""
    name = _COMPRESSED.sub("", re.sub(r"\.tgz$", ".tar", path.name.lower()))
    return next((kind for ending, kind in _CONTAINERS.items() if re.search(ending, name)), None)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".tgz" or bool(_COMPRESSED.search(path.name))


def _data_files(paths: Iterable[Path]) -> list[Path]:
    """In name order, without compressed files that have been unpacked beside themselves."""
    files = {path for path in paths if _kind(path)}
    return sorted(
        file
        for file in files
        if not (_is_compressed(file) and files & {file.with_suffix(""), file.with_suffix(".tar")})
    )


def _container(path: Path) -> Container:
    if not (kind := _kind(path)) or _is_compressed(path):
        raise UserError(f"{path} is not a data file: its name must end in {_FORMATS}, and it must not be compressed.")
    return _energon_shard(path) if kind is Shard else kind(path)


def _expand_ranges(pattern: str) -> list[str]:
    """WebDataset's shard-{000..009}.tar."""
    if not (found := re.fullmatch(r"(.*?)\{(\d+)\.\.(\d+)\}(.*)", pattern)):
        return [pattern]
    head, first, last, tail = found.groups()
    numbers = range(int(first), int(last) + 1)
    return [f"{head}{number:0{len(first)}}{rest}" for number in numbers for rest in _expand_ranges(tail)]


def _matches(pattern: str) -> list[Path]:
    files = _data_files(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (the pattern is absolute)
    fixed = Path(re.split(r"[*?]", pattern)[0] + "_").parent
    if not (files := _without_outputs([file for file in files if file.is_file()], fixed)):
        raise UserError(f"Cannot read {pattern}: No such file of {_FORMATS}.")
    return files


def _without_outputs(files: list[Path], folder: Path) -> list[Path]:
    """So that a job may write into its data's folder, and find the same data there when it resumes."""
    outputs = {file for file in files if is_output(file, folder)}
    if outputs:
        log.info("Passing over what earlier jobs wrote in %s, such as %s.", folder, min(outputs))
    return [file for file in files if file not in outputs]


def _split_names(split: str) -> tuple[str, ...]:
    return next((names for names in _SPLITS.values() if split in names), (split,))


def _walk(folder: Path) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up or to one already read."""
    seen = set(folder.resolve().parents)
    for parent, folders, names in folder.walk(follow_symlinks=True):
        if (real := parent.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (parent / name for name in names if not name.startswith(".") and name not in _NOTES)


def _in_folder(folder: Path, split: str | None, usual_split: str) -> list[Container]:
    if (listing := folder / _ENERGON / "split.yaml").exists():
        return _energon_split(listing, split or usual_split)
    kinds = {file: _kind(file) for file in _without_outputs(_data_files(_walk(folder)), folder)}
    if not kinds:
        raise UserError(f"{folder} holds no {_FORMATS} file.")
    first = next(kind for kind in _CONTAINERS.values() if kind in kinds.values())
    files = sorted(file for file, kind in kinds.items() if kind is first)

    def of_split(name: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({'|'.join(_split_names(name))})(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(str(file.relative_to(folder)))]

    present = [name for name in _SPLITS if of_split(name)]
    if split or present:
        split = split or usual_split
        if not (files := of_split(split)):
            raise UserError(
                f"{folder} has no {split} split. It has: {', '.join(present) or 'none'}. "
                f"Write {folder}:{present[0] if present else 'SPLIT'} to read one, or name the files themselves."
            )
    log.info("Reading %d of the %d data files in %s, from %s on.", len(files), len(kinds), folder, files[0].name)
    return [_container(file) for file in files]


def _energon_notes(path: Path) -> dict[str, Any]:
    notes = read_yaml(path) if path.exists() else {}
    return notes if isinstance(notes, dict) else {}


def _energon_split(listing: Path, split: str) -> list[Container]:
    notes = _energon_notes(listing)
    parts = notes.get("split_parts") or {}
    patterns: list[str] = next((parts[name] for name in _split_names(split) if parts.get(name)), [])
    names = [
        name for pattern in patterns for name in _expand_ranges(pattern) if name not in (notes.get("exclude") or ())
    ]
    if not names:
        raise UserError(f"{listing} has no shards in a {split} split.")
    return [_energon_shard(listing.parents[1] / name) for name in names]


def _energon_shard(path: Path) -> Shard:
    root = next((folder for folder in path.parents if (folder / _ENERGON).is_dir()), None)
    if root is None:
        return Shard(path)
    field_map = _energon_notes(root / _ENERGON / "dataset.yaml").get("field_map") or {}
    fields = [field.partition("[")[0] for choices in field_map.values() for field in str(choices).split(",")]
    prefix, excluded = f"{path.relative_to(root)}/", _energon_notes(root / _ENERGON / "split.yaml").get("exclude") or ()
    return Shard(path, tuple(fields), tuple(name.removeprefix(prefix) for name in excluded if name.startswith(prefix)))


def _download(repository: str, inside: str, split: str | None) -> Path:
    """Tables of other splits are left on the Hub."""
    others = [names[0] for names in _SPLITS.values() if split and not any(name in split for name in names)]
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository,
            repo_type="dataset",
            allow_patterns=[inside, f"{inside.rstrip('/')}/*"] if inside else None,
            ignore_patterns=[f"{folder}{name}-*.parquet" for name in others for folder in ("", "*/")],
        )
    except (OSError, ValueError) as error:
        raise UserError(f"The data {repository!r} is not here, and the Hub did not provide it: {error}") from None
    return Path(snapshot)
