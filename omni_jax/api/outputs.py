"""A command's output never replaces what the command reads, or a file of a model or a run."""

from collections.abc import Iterator
from pathlib import Path

from omni_jax.api.session import SourceSettings
from omni_jax.data.mixture import read_mixture
from omni_jax.errors import UserError
from omni_jax.inputs.source import MEDIA_KINDS
from omni_jax.paths import absolute_path, in_bucket, same_file
from omni_jax.train.metrics import METRICS
from omni_jax.weights.files import weight_files
from omni_jax.weights.run import CHECKPOINTS, INHERITED, RECORD
from omni_jax.weights.side_files import own_files


def _inputs(settings: SourceSettings) -> Iterator[tuple[str, str | Path]]:
    """What each is, and its path. Commands differ in which of these settings they have."""
    for flag, split in (("data", "train"), ("eval_data", "validation")):
        if data := getattr(settings, flag, None):
            yield "the data file", data
            for ingredient in read_mixture(str(data), usual_split=split):
                yield from (("the data file", container.path) for container in ingredient.containers)
    for kind in MEDIA_KINDS:
        yield from ((f"the --{kind} file", file) for file in getattr(settings, kind, ()))
    if settings.chat_template:
        yield "the --chat_template file", settings.chat_template
    source = settings.source(weights=False)
    files = [*own_files(source.folder), *weight_files(source.folder)]
    if source.adapter:
        files += [source.adapter.file, *own_files(source.adapter.file.parent)]
    yield from (("a file of the model", file) for file in files)


def _role(settings: SourceSettings, output: str) -> str | None:
    target = absolute_path(output)
    if not target.exists():
        return None
    if target.is_dir():
        return "a folder"
    for path in (target, *target.parents[:-2]):
        if path.name in (RECORD, METRICS, CHECKPOINTS, INHERITED) and (path.parent / RECORD).exists():
            return f"a file of the run in {path.parent}"
    if target.suffix == ".safetensors":
        return "a file of a model"
    if in_bucket(target):  # data and checkpoints are local
        return None
    return next((role for role, path in _inputs(settings) if same_file(path, target)), None)


def refuse_input(settings: SourceSettings, output: str) -> None:
    if role := _role(settings, output):
        raise UserError(f"--output {output} is {role}. Name a new file.")
