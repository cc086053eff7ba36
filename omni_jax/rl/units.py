"""Which common unit a text gives its answer in."""

import re

from omni_jax.rl.answers import ANNOUNCEMENT, STYLED, Mention, boxes, conclusion, offers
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
_UNIT = "|".join(rf"(?P<{unit}>{unit}|(?i:{others}))" for unit, others in _SPELLINGS.items())
_GAP = r"(?:\\[,; )]|[~ $}*])*"


def unit_of(expression: str, text: str) -> str | None:
    """The unit that follows `expression` where it is the answer. Powers and rates, as in km/h, count as none."""
    answer = conclusion(text)
    statements = [box.start for box in boxes(answer)] + [found.start() for found in ANNOUNCEMENT.finditer(answer)]
    rest = STYLED.sub(r" \1", as_latex(answer[max(statements, default=0) :]))
    quantities = re.finditer(rf"(?<![\d.]){re.escape(expression)}(?!\.?\d)(?:{_GAP}(?:{_UNIT})\b(?![/^]| per))?", rest)
    upheld = offers(rest, [Mention(*quantity.span(), quantity.lastgroup or "") for quantity in quantities])
    if not upheld:
        return None
    return upheld[0 if statements else -1][0].content or None
