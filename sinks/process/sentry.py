"""A thread that learns of SIGTERM without the help of the main thread."""

from __future__ import annotations

import _socket  # gevent leaves this one alone
import ctypes
import faulthandler
import os
import signal
import sys
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from contextlib import suppress

from sinks.process.descriptors import OwnSocket
from sinks.process.threads import start_thread, unpatched

native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""Returns the address of a signal's handler as the system knows it, or None for the default action."""

set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_LEAVING_S = 1.0
_RETURN_AFTER_S = 1.0
_PID_BYTES = 4
_CREDENTIALS_BYTES = 64


class Sentry:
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
        """End the thread. A handler that was set after the sentry's stays in place."""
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
        """Return whether the sentry's handler was still the signal's."""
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
