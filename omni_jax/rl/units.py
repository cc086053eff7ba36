"""Which common unit a text gives its answer in."""

import re

from omni_jax.rl.answers import STYLED, conclusion
from omni_jax.rl.notation import as_latex

_SPELLINGS = {
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "inch": "inches",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?",
    "mg": "milligrams?",
    "g": "grams?",
    "kg": "kilograms?",
    "oz": "ounces?",
    "lb": "lbs",
    "mL": "ml|millilit(?:er|re)s?",
    "L": "lit(?:er|re)s?",
    "ms": "milliseconds?",
    "s": "secs?|seconds?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "year": "years",
    "Hz": "hertz",
    "kHz": "kilohertz",
}
_UNIT = "|".join(rf"(?P<{unit}>{unit}|{others})" for unit, others in _SPELLINGS.items())
_GAP = r"(?:\\[,; )]|[~ $}*])*"


def unit_of(expression: str, text: str) -> str | None:
    """The unit after the last mention of `expression` that has one. Powers and rates, as in m/s, are left out."""
    plain = STYLED.sub(r" \1", as_latex(conclusion(text)))
    mentions = list(re.finditer(rf"(?<![\d.]){re.escape(expression)}{_GAP}(?:{_UNIT})\b", plain))
    return mentions[-1].lastgroup if mentions else None
