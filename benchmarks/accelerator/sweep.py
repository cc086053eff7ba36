"""Run a kernel with another value in one of its tables of block sizes."""

import dataclasses
import importlib
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax

from benchmarks.accelerator.protocol import Setting


def settings(kind: str, place: str, *values: Any) -> list[Setting]:
    """`place` is `module:TABLE` or `module:TABLE:key`."""
    module, table, key, *_ = *place.split(":"), None
    return [Setting(kind, module, table, key, value) for value in values]


def in_turn(tables: Iterable[list[Setting]]) -> list[Setting]:
    """So that every table is tried before time runs out."""
    return [setting for turn in itertools.zip_longest(*tables) for setting in turn if setting]


def _changed(old: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if callable(old):  # a rule that chooses tiles
        return lambda *arguments, **options: _changed(old(*arguments, **options), value)
    return old._replace(**value) if isinstance(old, tuple) else dataclasses.replace(old, **value)


@contextmanager
def applied(setting: Setting) -> Iterator[None]:
    names = vars(importlib.import_module(f"omni_jax.ops.{setting.module}"))
    table, key = (names[setting.table], setting.key) if setting.key else (names, setting.table)
    with mock.patch.dict(table, {key: _changed(table[key], setting.value)}):
        jax.clear_caches()  # the tables are read while tracing
        yield
