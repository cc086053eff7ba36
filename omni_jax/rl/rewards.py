"""Reward functions. Each takes the reply's text and the prompt's row of the data, and returns a number."""

import importlib
import math
import numbers
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from omni_jax.config import Json
from omni_jax.errors import UserError

type Reward = Callable[[str, Json], float]

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")  # with braces two deep inside
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d{1,30})?(?:\.\d{1,30})?(?<=\d)(?:/[1-9]\d{0,30})?")


def final_answer(reply: str) -> str:
    """What follows the reasoning, or the last \\boxed{} in that. Reasoning that never ended gives no answer."""
    answer = reply.rpartition("</think>")[2]
    if "<think>" in answer:
        return ""
    return (_BOXED.findall(answer) or [answer])[-1].strip()


def _expected(row: Json) -> Any:
    for key in ("answer", "expected_answer"):
        if row.get(key) is not None:
            return row[key]
    raise UserError('the row has no "answer"')


def exact_match(reply: str, row: Json) -> float:
    """Letter case, spacing and a closing full stop aside."""
    given, expected = (
        " ".join(str(text).casefold().split()).removesuffix(".") for text in (final_answer(reply), _expected(row))
    )
    return float(given == expected)


def multiple_choice(reply: str, row: Json) -> float:
    """The row's answer is a letter, or an index from 0. A reply that names several letters earns nothing."""
    expected, answer = _expected(row), final_answer(reply)
    letter = chr(ord("A") + expected) if isinstance(expected, int) else expected.strip(" ().").upper()
    if not re.fullmatch("[A-Z]", letter):
        raise UserError(f"the answer {expected!r} is neither one letter nor an index")
    stated = re.findall(r"(?i:answer)(?: is)?\W*([A-Z])\b(?!\W+(?:or|and)\W+[A-Z]\b)", answer)[-1:]
    # "A" and "I" before a word are English.
    named = stated or re.findall(
        r"\b(?![AI](?: (?!or\b|and\b|is\b)[a-z]|'))([A-Z])\b", answer.upper() if len(answer) <= 3 else answer
    )
    return float(set(named) == {letter})


def _value(text: str) -> Fraction:
    top, _, bottom = text.replace(",", "").partition("/")
    return Fraction(top) / Fraction(bottom or 1)


def number(reply: str, row: Json) -> float:
    """The answer's last number, to one part in a million."""
    found = _NUMBER.findall(final_answer(reply))
    expected = _value(str(_expected(row)))
    return float(bool(found) and math.isclose(_value(found[-1]), expected, rel_tol=1e-6))


def load_reward(name: str) -> Reward:
    """A function of this module by its name, or MODULE:FUNCTION, where MODULE may lie in the current folder."""
    module, _, function = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and `omni-jax` must behave alike
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module or __name__), function)
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(
            f"--reward {name}: {error}. Give exact_match, multiple_choice, number or MODULE:FUNCTION."
        ) from None


def checked_reward(reward: Reward, reply: str, row: Json, sample: str) -> float:
    try:
        value = reward(reply, row)
    except Exception as error:
        raise UserError(f"{sample}: the reward function raised {error!r} on the reply {reply!r:.200}") from error
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise UserError(f"{sample}: the reward function returned {value!r:.60}, which is not a finite number")
    return float(value)
