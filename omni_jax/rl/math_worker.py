"""A program that compares mathematical answers with math-verify, a line of JSON in and a line out.

SymPy can take for ever over 9^{9^{9^9}}, in code that no thread can stop. So each question sets an alarm that ends this
whole process. It imports nothing of omni_jax, and so starts quickly.
"""

import dataclasses
import json
import logging
import signal
import sys
from typing import Any

import math_verify
import sympy

_LATEX = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# Units are gone already, and it would take variables for them.
_LATEX = dataclasses.replace(_LATEX, normalization_config=dataclasses.replace(_LATEX.normalization_config, units=False))
_PLACES = 12  # to which math-verify rounds the numbers within a formula; its own 6 make 1e-7 equal 0


def parse(latex: str) -> Any:
    """None if it is not mathematics."""
    found = math_verify.parse(
        rf"\boxed{{{latex}}}",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _real_value(expression: Any) -> Any:
    """Of a constant, or of an equation's right side. None for anything else."""
    if isinstance(expression, sympy.Equality):
        expression = expression.rhs
    if not (isinstance(expression, sympy.Expr) and expression.is_number):
        return None
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    value = expression.xreplace(exact).doit()
    return value if value.is_real else None


def equal(expected: Any, given: Any, relative_tolerance: str, largest_tolerance: str) -> bool:
    if expected is None or given is None:
        return False
    ours, theirs = _real_value(expected), _real_value(given)
    if ours is None or theirs is None or isinstance(expected, sympy.Equality):
        return math_verify.verify(expected, given, float_rounding=_PLACES, timeout_seconds=None)
    tolerance = min(sympy.Rational(relative_tolerance) * abs(ours), sympy.Rational(largest_tolerance))
    return bool(abs(ours - theirs).evalf(30) <= tolerance)


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    parse(r"\frac{1}{2}")  # the first parse builds tables, which must not count against an answer
    for line in sys.stdin:
        seconds, *tolerances, expected, given = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = equal(parse(expected), parse(given), *tolerances)
        except Exception:  # SymPy raises many kinds, and each means that the answer has no value
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
