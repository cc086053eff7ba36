"""Whether two mathematical expressions are equal, under a time limit that holds in any thread."""

import atexit
import functools
import json
import re
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

from omni_jax.rl.expressions import NUMBER

TIME_LIMIT = 5.0  # seconds of processor time for one comparison, so that a busy machine judges alike
_RELATIVE_TOLERANCE, _LARGEST_TOLERANCE = "0.000001", "0.001"


class _Worker:
    """The process of math_worker.py. It starts when first asked, and again after the time limit has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def equal(self, expected: str, given: str) -> bool:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            question, verdict = [TIME_LIMIT, _RELATIVE_TOLERANCE, _LARGEST_TOLERANCE, expected, given], ""
            try:
                print(json.dumps(question), file=process.stdin, flush=True)
                if verdict := process.stdout.readline():
                    return json.loads(verdict)
                if (status := process.wait()) >= 0:  # a signal means that the question took too much time or memory
                    raise RuntimeError(f"the process that runs math-verify ended with status {status}")
                return False
            finally:
                if not verdict:  # also after Ctrl-C, when a late verdict would be taken for the next
                    self._stop()

    @staticmethod
    def _start() -> subprocess.Popen[str]:
        # In a session of its own, so that Ctrl-C lets the step finish. It ends when its input closes.
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_WORKER = _Worker()


def _plain_value(expression: str) -> Decimal | None:
    is_plain = len(expression) < 100 and re.fullmatch(rf"(?!.*[eE].{{5}})[-+]?{NUMBER}", expression)
    return Decimal(expression.replace(",", "")) if is_plain else None


def _for_latex(expression: str) -> str:
    return re.sub(r"(?<![\w.])(\d*\.?\d+)[eE]\+?(-?\d+)", r"(\1 \\times 10^{\2})", expression).replace("%", r"\%")


@functools.lru_cache(maxsize=2**12)  # a group's replies often agree
def equal(expected: str, given: str) -> bool:
    """Numbers must agree to one part in a million, and to 0.001. 50% is both 50 and 0.5."""
    bare_expected, bare_given = (text.removesuffix("%").strip() for text in (expected, given))
    if _equal(bare_expected, bare_given):
        return True
    if expected.endswith("%") == given.endswith("%"):
        return False
    share, percentage = (bare_given, bare_expected) if expected.endswith("%") else (bare_expected, bare_given)
    return _equal(share, rf"\frac{{{percentage}}}{{100}}")


def _equal(expected: str, given: str) -> bool:
    ours, theirs = _plain_value(expected), _plain_value(given)
    if ours is None or theirs is None:
        return _WORKER.equal(_for_latex(expected), _for_latex(given))
    return abs(ours - theirs) <= min(Decimal(_RELATIVE_TOLERANCE) * abs(ours), Decimal(_LARGEST_TOLERANCE))
