"""What all commands share: flags over a YAML file, logging, and errors without a traceback."""

import argparse
import dataclasses
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn, get_origin

import jax
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from omni_jax.errors import Interrupted, UserError
from omni_jax.train.compiler import still_compiling

_RECIPES = resources.files("configs")


class _UnknownSettings(UserError):
    """Flags or keys that do not parse."""


def _recipe(name: str) -> str:
    if Path(name).is_file():
        return name
    recipe = _RECIPES / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not recipe.is_file():
        names = sorted(file.name.removesuffix(".yaml") for file in _RECIPES.iterdir() if file.name.endswith(".yaml"))
        raise UserError(f"--config {name} is neither a file nor a recipe. The recipes are {', '.join(names)}.")
    return str(recipe)


def _list_flags(kind: Any, prefix: str = "--") -> Iterator[str]:
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from _list_flags(field.type, f"{prefix}{field.name}.")
        elif get_origin(field.type) is tuple:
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
        configs = [f"--config={_recipe(name)}" for name in vars(found).pop("config")]
        lists = [f"--{name}={_as_list(words)}" for name, words in vars(found).items() if words is not None]
        values = parser.instantiate(parser.parse_args([*configs, *lists, *others]))
    except ArgumentError as error:
        raise _UnknownSettings(f"{error}\nSee --help.") from None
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
