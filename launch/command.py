"""What all commands share: flags over a YAML file, logging, and errors without a traceback."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import NoReturn

import jax
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from omni_jax.errors import Interrupted, UserError

_RECIPES = resources.files("configs")


def _recipe(name: str) -> str:
    if Path(name).is_file():
        return name
    recipe = _RECIPES / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if not recipe.is_file():
        names = sorted(file.name.removesuffix(".yaml") for file in _RECIPES.iterdir() if file.name.endswith(".yaml"))
        raise UserError(f"--config {name} is neither a file nor a recipe. The recipes are {', '.join(names)}.")
    return str(recipe)


def parse[S](kind: type[S], description: str | None, arguments: Sequence[str]) -> S:
    """Flags override --config, wherever it stands."""
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(description=description, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file of these settings, or the name of a recipe.")
    parser.add_class_arguments(kind, as_group=False)
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    files = []
    while "--config" in words[:-1]:
        at = words.index("--config")
        files += ["--config", _recipe(words[at + 1])]
        del words[at : at + 2]
    try:
        values = parser.instantiate(parser.parse_args([*files, *words]))
    except ArgumentError as error:
        raise UserError(f"{error}\nSee --help.") from None
    values.pop("config")
    return kind(**vars(values))


def _leave(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if jax.distributed.is_initialized():
        os._exit(status)  # a clean exit would wait for the other hosts, which are waiting for this one
    sys.exit(status)


def run(command: Callable[[Sequence[str]], object], arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("omni_jax").setLevel(logging.INFO)
    try:
        command(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:
        sys.exit(1)
    except (UserError, OSError) as error:
        _leave(1, f"error: {error}")
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        _leave(130, "Interrupted.")
    except Exception:
        _leave(1, traceback.format_exc())
