"""Has the last word however a process ends, and lets it end as it would have."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_STOPS = signal.SIGTERM, signal.SIGINT


def call_at_end(finish: Callable[[], None]) -> None:
    """Call `finish` at exit, at `os._exit`, and before SIGTERM or SIGINT kills. Call from the main thread."""
    atexit.register(finish)
    exit_now = os._exit

    @functools.wraps(exit_now)
    def finish_and_exit(status: int) -> NoReturn:
        try:
            finish()
        finally:
            exit_now(status)

    finish_and_exit.__module__ = "os"  # where pickle will look for it
    os._exit = finish_and_exit
    if os.name == "posix":
        _stand_in_for_default_action(finish)
        _hold_stops_during_forks()


def _stand_in_for_default_action(finish: Callable[[], None]) -> None:
    """The program's own handlers are untouched, and where ours stands the program sees SIG_DFL.

    Setting ours once would not do: uvicorn under gunicorn ends by restoring SIG_DFL and raising the signal.
    """
    set_handler, get_handler = signal.signal, signal.getsignal

    def finish_and_die(number: int, frame: object) -> None:
        set_handler(number, signal.SIG_DFL)  # a second signal kills at once
        try:
            finish()
        finally:
            os.kill(os.getpid(), number)

    def as_seen(handler: Any) -> Any:
        return signal.SIG_DFL if handler is finish_and_die else handler

    @functools.wraps(set_handler)
    def set_instead(signalnum: int, handler: Any) -> Any:
        is_default = signalnum in _STOPS and handler is signal.SIG_DFL
        return as_seen(set_handler(signalnum, finish_and_die if is_default else handler))

    @functools.wraps(get_handler)
    def get_instead(signalnum: int) -> Any:
        return as_seen(get_handler(signalnum))

    for number in _STOPS:
        if get_handler(number) is signal.SIG_DFL:
            set_handler(number, finish_and_die)
    vars(signal).update(signal=set_instead, getsignal=get_instead)


def _hold_stops_during_forks() -> None:
    """Python forgets a handled signal that reaches a child just after the fork, which would then live on."""
    masks = threading.local()

    def hold() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)
