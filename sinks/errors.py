"""What can be wrong with a file."""

from instrument import OptapError


class FormatError(OptapError, ValueError):
    """The file is foreign, damaged, or of a newer format."""


class OutputExistsError(OptapError, FileExistsError):
    """Writing would destroy a file."""


class DamagedLogWarning(UserWarning):
    """A part of a log could not be read, and the rest was used."""
