"""Keeps optap's faults away from the program that it observes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from optap.live.plumbing import raise_if_interruption

_said: set[str] = set()


def say(message: str) -> None:
    """Write one line to stderr, which the program may have closed."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(message.split()))
    with ignored(AttributeError, OSError, ValueError, RuntimeError):
        sys.stderr.write(f"optap: {text}\n")
        sys.stderr.flush()


@contextmanager
def ignored(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but what a signal handler raises is the program's, and goes on to it."""
    try:
        yield
    except kinds as error:
        raise_if_interruption(error)


@contextmanager
def contained(consequence: str) -> Iterator[None]:
    """Turn an error in the block into a warning, which a process gives once for each consequence."""
    try:
        yield
    except Exception as error:
        raise_if_interruption(error)
        warn_once(consequence, f"{type(error).__name__}: {error}")


def leave_out_this_frame(error: BaseException) -> None:
    """Call this before a bare `raise` in a wrapper, so that the program's traceback is as without it."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def warn_once(consequence: str, cause: str) -> None:
    if consequence not in _said:
        _said.add(consequence)
        say(f"warning: {consequence}: {cause}")
