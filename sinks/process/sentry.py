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

from sinks.process.threads import start_thread

native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""Returns the address of a signal's handler as the system knows it, or None for the default action."""

set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_LEAVING_S = 1.0
_PID_BYTES = 4
_CREDENTIALS_BYTES = 64


class Sentry:
    """Calls `act` on a thread of its own when SIGTERM arrives. With `chain`, the present handler runs too.

    `faulthandler` is the standard library's only way to act in the native handler. It writes a traceback to a
    socket, and the thread takes that as its cue.
    """

    def __init__(self, act: Callable[[], None], *, chain: bool) -> None:
        self._pid, self._act = os.getpid(), act
        self._departure: SimpleQueue[None] = SimpleQueue()
        option = _socket.SO_PASSCRED
        self._reader, self._writer = _socket.socketpair()
        self._reader.setsockopt(_socket.SOL_SOCKET, option, 1)
        self._reader.setblocking(True)
        self._writer.setblocking(False)  # a signal handler must never wait
        self._inode = os.fstat(self._writer.fileno()).st_ino
        start_thread(self._watch)
        faulthandler.register(signal.SIGTERM, self._writer.fileno(), all_threads=False, chain=chain)
        self._address = native_handler(signal.SIGTERM)

    def has_seen_signal(self) -> bool:
        return self._pid == os.getpid() and self._sender(_socket.MSG_DONTWAIT) == self._pid

    def dismiss(self) -> None:
        """End the thread. A handler that was set after the sentry's stays in place."""
        handler = native_handler(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if handler != self._address:
            set_native_handler(signal.SIGTERM, handler)
        if self._pid == os.getpid() and self._is_intact():
            self._writer.shutdown(_socket.SHUT_WR)
            with suppress(Empty):  # so that no descriptor outlasts the last sink
                self._departure.get(timeout=_LEAVING_S)
        else:
            self._close()

    def _close(self) -> None:
        is_intact = self._is_intact()
        for end in self._reader, self._writer:
            end.close() if is_intact else end.detach()

    def _is_intact(self) -> bool:
        """A daemon may close every descriptor, and then get these numbers for files of its own."""
        try:
            return os.fstat(self._writer.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _watch(self) -> None:
        # A signal that the kernel gave to this thread would not wake the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while sender := self._sender():
            if sender == self._pid:
                self._act()
            self._reader.recv(1)  # it came from a child that native code forked
        self._close()
        self._departure.put(None)

    def _sender(self, flags: int = 0) -> int | None:
        """Return the process whose text is next in the socket, and leave the text there."""
        with suppress(OSError):
            text, notes, *_ = self._reader.recvmsg(1, _CREDENTIALS_BYTES, flags | _socket.MSG_PEEK)
            if text and notes:
                return int.from_bytes(notes[0][2][:_PID_BYTES], sys.byteorder)
        return None
