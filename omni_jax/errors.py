"""The exceptions that commands show without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings, data or checkpoint. The message names the cause."""


class Interrupted(Exception):
    """A signal stopped a run, after it had saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require_positive(settings: object, *names: str) -> None:
    """Refuse a setting that is given but not above zero."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not value > 0:
            raise UserError(f"--{name} is {value}; it must be above 0.")
