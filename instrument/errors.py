"""The root of every error that optap raises on purpose."""


class OptapError(Exception):
    """The message names the cause and, where there is one, the fix."""


class UsageError(OptapError, ValueError):
    """An argument is out of range, or a call came at the wrong time."""
