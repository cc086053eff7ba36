"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings, data or checkpoint. The message names the cause."""
