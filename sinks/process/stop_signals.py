"""Stands in for the default action of SIGTERM and SIGINT, so that work is finished before they kill."""

from __future__ import annotations

import functools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sinks.process.sentry import Sentry, native_handler, set_native_handler
from sinks.process.threads import unpatched

_STOPS = signal.SIGTERM, signal.SIGINT
_MAIN_THREAD_GRACE_S = 1.0
_FINISH_LIMIT_S = 25.0

# `signal.signal` and `signal.getsignal` call into this module, under whatever name a program holds them.
_core: Any = sys.modules["_signal"]


class _Noted:
    """Stands for the program's own handler of SIGTERM, to learn that the signal has come."""

    def __init__(self, handler: Any, signals: StopSignals) -> None:
        self.handler, self._signals = handler, signals

    @property
    def __call__(self) -> Any:
        """Python looks this up and then calls the result, so no frame of ours lies under the handler."""
        self._signals.terminated_pid = os.getpid()
        return self.handler


class StopSignals:
    """The program sees its own handlers, which run as usual, and SIG_DFL where ours stands."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        self._handler = self._finish_and_die
        self._set_handler, self._get_handler = _core.signal, _core.getsignal
        self._has_hooks = False
        self._pid = 0
        """The process that wants the signals caught, if any."""
        self._caught: dict[int, int | None] = {}
        """Each signal that we stand in for, with the address of its native handler."""
        self._sentry: Sentry | None = None
        self._stop: int | None = None
        self.terminated_pid = 0
        """The process that has had a SIGTERM, if any."""

    def catch(self) -> None:
        """Stand in wherever the default action applies, now or later. Any thread may call it."""
        if os.name != "posix" or os.getpid() == 1:  # a container's first process ignores these by default
            return
        self._install_hooks()
        self._forget_parent()
        self._pid = os.getpid()
        for number in _STOPS:
            self._stand_in(number)

    def release(self) -> None:
        """Give the signals their default action back."""
        if self._stop is not None:
            return
        self._pid = 0
        for number, address in list(self._caught.items()):
            if native_handler(number) == address:  # or else native code has set its own, and may call ours
                self._stand_down(number)
                set_native_handler(number, None)
                with suppress(ValueError):  # this is not the main thread
                    self._set_handler(number, _core.SIG_DFL)

    def die_if_stopped(self) -> None:
        """A program must not outrun a signal that has arrived, and exit as if all were well."""
        if self._stop is None and self._sentry and self._sentry.has_seen_signal():
            self._stop = signal.SIGTERM
        if self._stop is not None:
            _die(self._stop)

    def _stand_in(self, number: int) -> None:
        if native_handler(number) is not None:  # Python does not know of the handlers that native code sets
            return
        self._stand_down(number)
        try:
            self._set_handler(number, self._handler)
            grace_s = _MAIN_THREAD_GRACE_S
        except ValueError:  # only the main thread may set a handler, so the sentry acts alone
            grace_s = 0
        if number == signal.SIGTERM:
            try:
                self._sentry = Sentry(functools.partial(self._step_in, grace_s), chain=bool(grace_s))
            except (AttributeError, OSError, RuntimeError) as error:  # it needs Linux, a socket and a thread
                if not _is_from_this_package(error):
                    raise
        self._caught[number] = native_handler(number)

    def _stand_down(self, number: int) -> None:
        self._caught.pop(number, None)
        if number == signal.SIGTERM and (sentry := self._sentry):
            self._sentry = None
            sentry.dismiss()

    def _finish_and_die(self, number: int, frame: object = None) -> None:
        if self._stop is None:  # a repeated signal, such as `timeout` sends, must not cut the first one short
            self._stop, self.terminated_pid = number, os.getpid()
            try:
                self._finish()
            finally:
                _die(number)

    def _step_in(self, grace_s: float) -> None:
        """Python runs handlers on the main thread alone, which may be stuck in a native call."""
        sleep = unpatched("time", "sleep")
        sleep(grace_s)
        self._finish_and_die(signal.SIGTERM)
        sleep(_FINISH_LIMIT_S)  # the main thread is at it
        _die(signal.SIGTERM)

    def _forget_parent(self) -> None:
        if self._pid != os.getpid():
            self._stop = None
            self.release()

    def _install_hooks(self) -> None:
        had_hooks, self._has_hooks = self._has_hooks, True
        if not had_hooks:
            self._follow_handlers()
            self._follow_forks()

    def _follow_handlers(self) -> None:
        """Standing in once would not do: uvicorn ends by restoring SIG_DFL and raising the signal."""

        def as_seen(handler: Any) -> Any:
            if isinstance(handler, _Noted):
                return handler.handler
            return _core.SIG_DFL if handler is self._handler else handler

        @functools.wraps(self._set_handler)
        def set_instead(number: int, handler: Any, /) -> Any:
            if number == signal.SIGTERM and callable(handler):
                handler = _Noted(handler, self)
            previous = self._set_handler(number, handler)
            if number in _STOPS:
                self._stand_down(number)
                if self._pid == os.getpid():
                    self._stand_in(number)
            return as_seen(previous)

        @functools.wraps(self._get_handler)
        def get_instead(number: int, /) -> Any:
            return as_seen(self._get_handler(number))

        _core.signal, _core.getsignal = set_instead, get_instead

    def _follow_forks(self) -> None:
        """Python forgets a handled signal that reaches a child just after the fork, so forks hold it back."""
        masks = unpatched("_thread", "_local")()

        def hold() -> None:
            masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def let_through() -> None:
            if (before := vars(masks).pop("before", None)) is not None:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

        os.register_at_fork(after_in_child=self._forget_parent)
        os.register_at_fork(before=hold, after_in_parent=let_through, after_in_child=let_through)


def _is_from_this_package(error: BaseException) -> bool:
    """An error that was raised anywhere else is a signal handler's, and belongs to the program."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    return place is None or place.tb_frame.f_code.co_filename.startswith(__file__.rpartition(os.sep)[0])


def _die(number: int) -> None:
    set_native_handler(number, None)
    os.kill(os.getpid(), number)
