"""The control socket of a process. Until a client connects, it is one sleeping thread."""

# ruff: noqa: PTH101, PTH108, PTH110
# pathlib is slow to import.
from __future__ import annotations

import _thread
import atexit
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import Any

from optap.live import protocol

_MAX_CLIENTS = 16
_MAX_SILENCE_S = 300  # a client that was suspended does not keep its observers for ever
_RETRY_S = 0.5


def listen() -> None:
    """Let this user's `optap ps`, `record` and `top` reach this process, and the children that it forks.

    It is safe to repeat. If the socket cannot be made, that is a warning on the "optap" logger.
    """
    try:
        _LISTENER.start()
    except (OSError, RuntimeError) as error:
        import logging

        logging.getLogger("optap").warning("`optap record` cannot reach this process: %s", error)


def _unpatched(module: ModuleType, name: str) -> Any:
    """Look behind gevent's replacement. `sinks` can too, but the program may have a module of that name."""
    get_original = getattr(sys.modules.get("gevent.monkey"), "get_original", None)
    return get_original(module.__name__, name) if get_original else getattr(module, name)


class _Listener:
    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self._server: socket.socket | None = None
        self._path, self._pid, self._inode = "", 0, 0
        self._clients: set[socket.socket] = set()
        self._has_hooks = False

    def start(self) -> None:
        with self._lock:
            if self._is_intact() and os.path.exists(self._path):
                return
            self._drop_socket()
            self._open()
            if not self._has_hooks:
                self._has_hooks = True
                atexit.register(self._remove_file)
                os.register_at_fork(after_in_child=self._after_fork)

    def _open(self) -> None:
        folder = protocol.private_folder()
        protocol.sweep(folder)
        self._pid = os.getpid()
        self._path = protocol.socket_path(folder, self._pid)
        self._remove_file()  # that of an earlier process with this id
        server = _unpatched(socket, "socket")(socket.AF_UNIX)
        try:
            server.settimeout(None)  # whatever default the program has set
            server.bind(self._path)
            os.chmod(self._path, 0o600)
            server.listen(_MAX_CLIENTS)
            self._server, self._inode = server, os.fstat(server.fileno()).st_ino
            # `threading` does not list this thread, so a program that joins all of its threads still ends.
            _unpatched(_thread, "start_new_thread")(self._accept, (server,))
        except BaseException:
            self._server = None
            server.close()
            raise

    def _is_intact(self) -> bool:
        """A daemon may close every descriptor, and then get this one's number for a socket of its own."""
        try:
            return self._server is not None and os.fstat(self._server.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _drop_socket(self) -> None:
        is_intact, server, self._server = self._is_intact(), self._server, None
        if server:
            server.close() if is_intact else server.detach()

    def _accept(self, server: socket.socket) -> None:
        # A signal that the kernel gave to this thread would not wake the program's main thread.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        while server is self._server and self._is_intact():
            try:
                # `accept` would return a socket of gevent's, which only the thread that made it can use.
                descriptor, _ = server._accept()  # type: ignore[attr-defined]
                self._admit(_unpatched(socket, "socket")(fileno=descriptor))
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(_RETRY_S)

    def _admit(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_MAX_SILENCE_S)
            channel = protocol.Channel(connection, protocol.MAX_REQUEST_BYTES)
            if not protocol.is_same_user(connection):
                channel.send({"error": "it answers only the user that it runs as"})
            elif len(self._clients) >= _MAX_CLIENTS:
                channel.send({"error": f"it has {_MAX_CLIENTS} clients already; stop one of them"})
            else:
                self._clients.add(connection)
                _unpatched(_thread, "start_new_thread")(self._serve, (channel,))
                return
        except (OSError, RuntimeError):
            self._clients.discard(connection)
        connection.close()

    def _serve(self, channel: protocol.Channel) -> None:
        try:
            with suppress(Exception):  # nothing that a client does may show in the program's output
                from optap.live.conversation import Conversation

                Conversation(channel).hold()
        finally:
            self._clients.discard(channel.connection)
            channel.connection.close()

    def _after_fork(self) -> None:
        clients, self._clients, self._lock = self._clients, set(), _thread.allocate_lock()
        for connection in clients:  # or else they would not notice the parent's end
            with suppress(OSError):
                connection.close()
        with suppress(OSError, RuntimeError):
            self._drop_socket()
            self._open()

    def _remove_file(self) -> None:
        if self._pid == os.getpid():
            with suppress(OSError):
                os.unlink(self._path)


_LISTENER = _Listener()
