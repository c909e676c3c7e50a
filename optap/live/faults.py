"""Keeps optap's faults away from the program that it observes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_said: set[str] = set()


def say(message: str) -> None:
    """Write one line to stderr, which the program may have closed."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(message.split()))
    with suppress(AttributeError, OSError, ValueError, RuntimeError):
        sys.stderr.write(f"optap: {text}\n")
        sys.stderr.flush()


@contextmanager
def contained(consequence: str) -> Iterator[None]:
    """Turn an error in the block into a warning, which a process gives once for each consequence."""
    try:
        yield
    except Exception as error:
        warn_once(consequence, f"{type(error).__name__}: {error}")


def warn_once(consequence: str, cause: str) -> None:
    if consequence not in _said:
        _said.add(consequence)
        say(f"warning: {consequence}: {cause}")
