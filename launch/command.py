"""What all commands share: flags over a YAML file, logging, and errors without a traceback."""

import argparse
import collections
import dataclasses
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

import jax
import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from omni_jax.errors import Interrupted, UserError
from omni_jax.paths import same_file
from omni_jax.train.compiler import still_compiling

log = logging.getLogger(__name__)

_RECIPES = resources.files("configs")
_SEVERAL_INPUTS = {
    "--data": "Write several sources as --data a.jsonl,b.jsonl.",
    "--eval_data": "Write several sources as --eval_data a.jsonl,b.jsonl.",
    "--prompt": "Put several prompts in a file, and give that as --data.",
}


class _UnknownSettings(UserError):
    """Flags or keys that do not parse."""


def _recipe(name: str) -> Traversable:
    if (file := Path(name).expanduser()).is_file():
        return file
    recipe = _RECIPES / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not recipe.is_file():
        names = sorted(file.name.removesuffix(".yaml") for file in _RECIPES.iterdir() if file.name.endswith(".yaml"))
        raise UserError(f"--config {name} is neither a file nor a recipe. The recipes are {', '.join(names)}.")
    return recipe


def _refuse_repeated_keys(node: yaml.Node, name: str) -> None:
    if isinstance(node, yaml.MappingNode):
        keys = collections.Counter(str(key.value) for key, _ in node.value)
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise UserError(f"--config {name} sets {repeated[0]} more than once.")
        for _, value in node.value:
            _refuse_repeated_keys(value, name)


def _config_text(name: str) -> str:
    """Each value stays as it is spelled, since PyYAML would take 1e-5 for a string."""
    try:
        if (settings := yaml.compose(_recipe(name).read_bytes(), yaml.SafeLoader)) is None:
            return "{}"
        _refuse_repeated_keys(settings, name)
        if not isinstance(settings, yaml.MappingNode):
            raise UserError(f"--config {name} must hold settings, each as `key: value`.")
        return yaml.serialize(settings)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read --config {name}: {' '.join(str(error).split())}") from None


def _check_repeated_flags(arguments: Sequence[str]) -> None:
    """A script may append a flag to override its own. A second input, though, is meant as well as the first."""
    flags = collections.Counter(word.partition("=")[0] for word in arguments if word.startswith("--"))
    for flag in [flag for flag, count in flags.items() if count > 1]:
        if flag in _SEVERAL_INPUTS:
            raise UserError(f"{flag} is given more than once. {_SEVERAL_INPUTS[flag]}")
        log.warning("%s is given more than once, and only its last value counts.", flag)


def _list_flags(kind: Any, prefix: str = "--") -> Iterator[str]:
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _list_flags(field.type, f"{prefix}{field.name}.")
        elif tuple in map(get_origin, (field.type, *get_args(field.type))):
            yield prefix + field.name


def _as_list(words: list[str]) -> str:
    """`--flag a b`, `--flag a --flag b` and `--flag [a,b]` all give a list."""
    return words[0] if len(words) == 1 and words[0].startswith("[") and words[0].endswith("]") else json.dumps(words)


def parse[S](kind: type[S], description: str | None, arguments: Sequence[str]) -> S:
    """Flags override --config, wherever it stands."""
    repeatable = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    repeatable.add_argument("--config", action="append", default=[])
    for flag in _list_flags(kind):
        repeatable.add_argument(flag, action="extend", nargs="*")

    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(description=description, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file of these settings, or the name of a recipe.")
    parser.add_class_arguments(kind, as_group=False)
    try:
        found, others = repeatable.parse_known_args(arguments)
        files = vars(found).pop("config")
        configs = [f"--config={_config_text(name)}" for name in files]
        lists = [f"--{name}={_as_list(words)}" for name, words in vars(found).items() if words is not None]
        values = parser.instantiate(parser.parse_args([*configs, *lists, *others]))
    except ArgumentError as error:
        raise _UnknownSettings(f"{error}\nSee --help.") from None
    _check_repeated_flags(others)
    if (output := values.get("output")) and any(same_file(output, file) for file in files):
        raise UserError(f"--output {output} is the --config file. Name a new file.")
    values.pop("config")
    return kind(**vars(values))


def parse_job[S, R](supervised: type[S], rl: type[R], description: str | None, arguments: Sequence[str]) -> S | R:
    """For a command that takes either train's settings or rl's."""
    try:
        return parse(supervised, description, arguments)
    except _UnknownSettings:
        return parse(rl, description, arguments)


def _exit(status: int) -> NoReturn:
    if still_compiling():
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _leave(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if jax.distributed.is_initialized():
        os._exit(status)  # a clean exit would wait for the other hosts, which are waiting for this one
    _exit(status)


def run(command: Callable[[Sequence[str]], object], arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    logging.basicConfig(format="%(message)s", force=True)  # an import has set one up already
    logging.getLogger("omni_jax").setLevel(logging.INFO)
    try:
        command(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:
        sys.exit(1)
    except (UserError, OSError) as error:
        _leave(1, f"error: {error}")
    except Interrupted as stop:
        print(stop, file=sys.stderr, flush=True)
        jax.distributed.shutdown()  # all hosts stop at this step; one that left abruptly would abort the others
        _exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        _leave(130, "Interrupted.")
    except Exception:
        _leave(1, traceback.format_exc())
