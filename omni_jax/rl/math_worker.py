"""A program that compares mathematical answers with math-verify, a line of JSON in and a line out.

SymPy can take for ever over 9^{9^{9^9}}, in code that no thread can stop. So each question sets an alarm that ends this
whole process. It imports nothing of omni_jax, and so starts quickly.
"""

import json
import logging
import signal
import sys
from typing import Any

import math_verify
import sympy


def parse(latex: str) -> Any:
    """None if it is not mathematics."""
    found = math_verify.parse(
        rf"\boxed{{{latex}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _real_value(expression: Any) -> Any:
    """Of a constant, or of an equation's right side. None for anything else."""
    if isinstance(expression, sympy.Equality):
        expression = expression.rhs
    if isinstance(expression, sympy.Expr) and expression.is_number and (value := expression.doit()).is_real:
        return value
    return None


def equal(expected: Any, given: Any, tolerance: float) -> bool:
    if expected is None or given is None:
        return False
    ours, theirs = _real_value(expected), _real_value(given)
    if ours is None or theirs is None or isinstance(expected, sympy.Equality):
        return math_verify.verify(expected, given, timeout_seconds=None)
    # math-verify rounds to six places, which would make 1e-7 equal 0.
    both_whole = ours % 1 == 0 and theirs % 1 == 0
    return bool(abs(ours - theirs).evalf(30) <= (0 if both_whole else tolerance * abs(ours)))


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    parse(r"\frac{1}{2}")  # the first parse builds tables, which must not count against an answer
    for line in sys.stdin:
        seconds, tolerance, expected, given = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            verdict = equal(parse(expected), parse(given), tolerance)
        except Exception:  # SymPy raises many kinds, and each means that the answer has no value
            verdict = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
