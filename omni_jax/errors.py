"""The exceptions that commands show without a traceback."""

import math
import re


class UserError(Exception):
    """A mistake in the user's settings, data or checkpoint. The message names the cause."""


class Interrupted(Exception):
    """A signal stopped a run, after it had saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require_positive(settings: object, *names: str) -> None:
    """Refuse a setting that is given but is not a finite number above zero."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"--{name} is {value}; it must be above 0, and finite.")


def first_cause(error: BaseException) -> str:
    """What began a library's chain of errors, in one line and without TensorStore's [key='value'] details."""
    while error.__cause__:
        error = error.__cause__
    return re.split(r"\n| \[[\w ]+='", str(error) or repr(error))[0].rstrip(".")
