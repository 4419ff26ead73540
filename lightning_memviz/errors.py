"""The one error family that callers catch."""


class MemvizError(ValueError):
    """Input that cannot be used. The message is one line, fit to show to a user."""
