"""Finishes a process's work however it ends, and then lets it end as it would have.

That takes hooks at exit and at `os._exit`, a handler in place of the default action of SIGTERM and SIGINT,
and a thread that learns of SIGTERM without the help of the main thread.
"""

from __future__ import annotations

import _socket  # gevent leaves this one alone
import atexit
import ctypes
import faulthandler
import functools
import os
import signal
import sys
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from sinks.delivery.resources import OwnSocket, start_thread, unpatched

__all__ = ["call_at_end", "is_terminated"]

native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""Returns the address of a signal's handler as the system knows it, or None for the default action."""

set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_LEAVING_S = 1.0
_RETURN_AFTER_S = 1.0
_PID_BYTES = 4
_CREDENTIALS_BYTES = 64


_STOPS = signal.SIGTERM, signal.SIGINT
_MAIN_THREAD_GRACE_S = 1.0
_FINISH_LIMIT_S = 25.0

# `signal.signal` and `signal.getsignal` call into this module, under whatever name a program holds them.
_core: Any = sys.modules["_signal"]


class SigtermWatcher:
    """Calls `act` on a thread of its own when SIGTERM arrives. With `chain`, the present handler runs too.

    `faulthandler` is the standard library's only way to act in the native handler. It writes a traceback to a
    socket, and the thread takes that as its cue.
    """

    def __init__(self, act: Callable[[], None], *, chain: bool) -> None:
        self._pid, self._act, self._chain = os.getpid(), act, chain
        self._departure: SimpleQueue[None] = SimpleQueue()
        self._is_dismissed = False
        self._changing = unpatched("_thread", "RLock")()
        self._open()
        try:
            self._register()
            start_thread(self._watch)
        except BaseException:
            faulthandler.unregister(signal.SIGTERM)
            self._close()
            raise

    def has_seen_signal(self) -> bool:
        return self._pid == os.getpid() and self._sender(_socket.MSG_DONTWAIT) == self._pid

    def dismiss(self) -> None:
        """End the thread. A handler that was set after the watcher's stays in place."""
        if self._pid != os.getpid():
            self._unregister()
            self._close()
            return
        with self._changing:
            self._is_dismissed = True
            self._unregister()
            if not self._writer.is_intact():
                return
            self._writer.shutdown(_socket.SHUT_WR)
        with suppress(Empty):  # so that no descriptor outlasts the last sink
            self._departure.get(timeout=_LEAVING_S)

    def _open(self) -> None:
        option = _socket.SO_PASSCRED
        self._reader, self._writer = (OwnSocket(end.detach()) for end in _socket.socketpair())
        self._reader.setsockopt(_socket.SOL_SOCKET, option, 1)
        self._writer.setblocking(False)  # a signal handler must never wait

    def _close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _register(self) -> None:
        faulthandler.register(signal.SIGTERM, self._writer.fileno(), all_threads=False, chain=self._chain)
        self._address = native_handler(signal.SIGTERM)

    def _unregister(self) -> bool:
        """Return whether the watcher's handler was still the signal's."""
        handler = native_handler(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if handler != self._address:
            set_native_handler(signal.SIGTERM, handler)
        return bool(handler == self._address)

    def _watch(self) -> None:
        with suppress(OSError):
            self._listen()
            while self._start_again():
                self._listen()
        self._close()
        self._departure.put(None)

    def _listen(self) -> None:
        while sender := self._sender():
            if sender == self._pid:
                self._act()
            self._reader.checked().recv(1)  # it came from a child that native code forked

    def _start_again(self) -> bool:
        """The socket has ended. Unless that is a dismissal, the program has closed it, so make another."""
        with self._changing:
            if self._is_dismissed or not self._unregister():
                return False
            self._close()
            handler = native_handler(signal.SIGTERM)
        unpatched("time", "sleep")(_RETURN_AFTER_S)  # a daemon expects its next files to get 0, 1 and 2
        with self._changing:
            if self._is_dismissed or native_handler(signal.SIGTERM) != handler:
                return False
            self._open()
            self._register()
        return True

    def _sender(self, flags: int = 0) -> int | None:
        """Return the process whose text is next in the socket, and leave the text there."""
        with suppress(OSError):
            text, notes, *_ = self._reader.checked().recvmsg(1, _CREDENTIALS_BYTES, flags | _socket.MSG_PEEK)
            if text and notes:
                return int.from_bytes(notes[0][2][:_PID_BYTES], sys.byteorder)
        return None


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
        self._watcher: SigtermWatcher | None = None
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
        if self._stop is None and self._watcher and self._watcher.has_seen_signal():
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
        except ValueError:  # only the main thread may set a handler, so the watcher acts alone
            grace_s = 0
        if number == signal.SIGTERM:
            try:
                self._watcher = SigtermWatcher(functools.partial(self._step_in, grace_s), chain=bool(grace_s))
            except (AttributeError, OSError, RuntimeError) as error:  # it needs Linux, a socket and a thread
                if not _is_from_this_package(error):
                    raise
        self._caught[number] = native_handler(number)

    def _stand_down(self, number: int) -> None:
        self._caught.pop(number, None)
        if number == signal.SIGTERM and (watcher := self._watcher):
            self._watcher = None
            watcher.dismiss()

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


def call_at_end(finish: Callable[[], object]) -> None:
    """Call `finish` at exit, at `os._exit`, and before SIGTERM or SIGINT kills this process.

    The latest function is called first. It may be called again, even while it runs, since a signal can arrive
    during an exit. A forked child starts with no such functions.
    """
    _EXIT_HOOKS.add(finish)


def cancel_at_end(finish: Callable[[], object]) -> None:
    """Undo `call_at_end`. Once no function is left, the signals kill at once again."""
    _EXIT_HOOKS.remove(finish)


def is_terminated() -> bool:
    """Return whether a signal has told this process to stop since `call_at_end`, whoever handled it."""
    return _EXIT_HOOKS.signals.terminated_pid == os.getpid()


class _ExitHooks:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._functions: dict[Callable[[], object], None] = {}
        self.signals = StopSignals(self._finish)
        self._has_exit_hook = False
        atexit.register(self._finish_at_exit)

    def add(self, finish: Callable[[], object]) -> None:
        if self._pid != os.getpid():
            self._pid, self._functions = os.getpid(), {}
        self._functions[finish] = None
        self._hook_into_exit()
        self.signals.catch()

    def remove(self, finish: Callable[[], object]) -> None:
        self._functions.pop(finish, None)
        if not self._functions:
            self.signals.release()

    def _finish(self) -> None:
        with ExitStack() as calls:  # which makes every call, even if one raises
            for function in list(self._functions) if self._pid == os.getpid() else ():
                calls.callback(function)

    def _finish_at_exit(self) -> None:
        try:
            self._finish()
        finally:
            self.signals.die_if_stopped()

    def _hook_into_exit(self) -> None:
        """Forked workers end with `os._exit`, which skips `atexit`."""
        had_hook, self._has_exit_hook = self._has_exit_hook, True
        if had_hook:
            return
        exit_now = os._exit

        @functools.wraps(exit_now)
        def finish_and_exit(status: int) -> NoReturn:
            try:
                self._finish_at_exit()
            finally:
                exit_now(status)

        finish_and_exit.__module__ = "os"  # where pickle will look for it
        os._exit = finish_and_exit


_EXIT_HOOKS = _ExitHooks()
