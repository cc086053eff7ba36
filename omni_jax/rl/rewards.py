"""Reward functions. Each takes the reply's text and the prompt's row of the data, and returns a number."""

import importlib
import math
import numbers
import string
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from omni_jax.cache import code_digest
from omni_jax.config import Json
from omni_jax.data.dataset import Dataset
from omni_jax.errors import UserError
from omni_jax.rl import mathematics
from omni_jax.rl.answers import final_words
from omni_jax.rl.choices import chosen_letters, stated_letters
from omni_jax.rl.expressions import final_expressions
from omni_jax.rl.units import unit_of

type Reward = Callable[[str, Json], float]


def _answer(row: Json) -> object:
    return next((row[key] for key in ("answer", "expected_answer") if row.get(key) is not None), None)


def _expected(row: Json) -> str | int | float:
    if (answer := _answer(row)) is None:
        raise UserError('the row has no "answer"')
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if not isinstance(answer, str | int | float):
        raise UserError(f"the answer {answer!r:.100} is not one text or number")
    return answer


def exact_match(reply: str, row: Json) -> float:
    """Letter case, spacing, emphasis and a closing full stop aside."""
    answer = _expected(row)
    expected, *others = final_words(str(answer))
    if others or not expected:
        raise UserError(f"the answer {answer!r:.100} is {'more than one' if others else 'empty'}")
    # A column that holds 4 and 4.5 gives the first as 4.0.
    spellings = {expected, expected.removesuffix(".0")} if isinstance(answer, float) else {expected}
    return float(final_words(reply) <= spellings)


def multiple_choice(reply: str, row: Json) -> float:
    """The row's answer is a letter, or an index from 0. A reply that hedges between letters earns nothing."""
    answer = _expected(row)
    if isinstance(answer, str):
        expected = stated_letters(answer)
    else:
        is_index = not isinstance(answer, bool) and answer in range(len(string.ascii_uppercase))
        expected = {string.ascii_uppercase[int(answer)]} if is_index else set()
    if len(expected) != 1:
        raise UserError(f"the answer {answer!r:.100} is neither one letter nor an index")
    return float(chosen_letters(reply) == expected)


def number(reply: str, row: Json) -> float:
    """The same number or formula, however it is written, and not in another unit."""
    answer = _expected(row)
    expected = final_expressions(str(answer))

    def are_right(given: Sequence[str]) -> bool:
        return bool(given) and all(mathematics.equal(expected[0], expression) for expression in given)

    if not are_right(expected):
        raise UserError(f"the answer {answer!r:.100} is not one number or formula")
    given = final_expressions(reply)
    if not are_right(given):
        return 0.0
    expected_unit, given_unit = unit_of(expected[0], str(answer)), unit_of(given[-1], reply)
    return float(expected_unit is None or given_unit in (None, expected_unit))


_BUILT_IN = {reward.__name__: reward for reward in (exact_match, multiple_choice, number)}


def load_reward(name: str) -> Reward:
    """A built-in one by its name, or MODULE:FUNCTION, where MODULE may lie in the current folder."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    module, _, function = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and `omni-jax` must behave alike
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        cause = f": {error}" if module else " is unknown"
        raise UserError(f"--reward {name}{cause}. Give {', '.join(_BUILT_IN)} or MODULE:FUNCTION.") from None


def checked_reward(reward: Reward, reply: str, row: Json, sample: str) -> float:
    try:
        value = reward(reply, row)
    except Exception as error:
        raise UserError(f"{sample}: the reward function raised {error!r} on the reply {reply!r:.200}") from error
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise UserError(f"{sample}: the reward function returned {value!r:.60}, which is not a finite number")
    return float(value)


@dataclass(frozen=True)
class AnswerCheck:
    """Makes a row bad if a built-in reward cannot read its answer. Others may be costly, and are not called."""

    names: tuple[str, ...]
    # A cached index is kept while this object's repr stays the same.
    code: str = field(default_factory=lambda: code_digest(Path(__file__).parent))

    def __call__(self, row: Json) -> None:
        for name in filter(_BUILT_IN.__contains__, self.names):
            try:
                _BUILT_IN[name]("", row)
            except UserError as error:
                raise UserError(f"for --reward {name}, {error}") from None


def own_reward_failures(names: Sequence[str], dataset: Dataset) -> list[str]:
    """The rows on which one of the user's functions fails. The reply tried is the row's answer, if it has one."""
    rewards, failures = [load_reward(name) for name in names if name not in _BUILT_IN], []
    for index in range(len(dataset) if rewards else 0):
        chat = dataset.chat(index)
        reply = "I do not know." if (answer := _answer(chat.row)) is None else str(answer)
        try:
            for reward in rewards:
                checked_reward(reward, reply, chat.row, f"prompt {chat.id!r}")
        except UserError as error:
            failures.append(dataset.blame(index, str(error)))
    return failures
