"""The control socket of a process. Until a client connects, it is one sleeping thread."""

# ruff: noqa: PTH101, PTH108, PTH110, PTH120
# pathlib is slow to import.
from __future__ import annotations

import atexit
import os
import socket
from contextlib import suppress

from optap.live import protocol
from optap.live.forks import forks_held_back, guard_forks
from optap.live.plumbing import OwnSocket, raise_if_interruption, start_thread, unpatched

_MAX_CLIENTS = 16
_MAX_SILENCE_S = 300  # a client that was suspended does not keep its observers for ever
_CHECK_PERIOD_S = 1

_new_poll, _sleep = unpatched("select", "poll"), unpatched("time", "sleep")


def listen() -> None:
    """Let this user's `optap ps`, `record` and `top` reach this process, and the children that it forks.

    It is safe to repeat. If the socket cannot be made, that is a warning on the "optap" logger.
    """
    try:
        _LISTENER.start()
    except (OSError, RuntimeError) as error:
        raise_if_interruption(error)
        import logging

        logging.getLogger("optap").warning("`optap record` cannot reach this process: %s", error)


class _Listener:
    def __init__(self) -> None:
        self._lock = unpatched("_thread", "allocate_lock")()
        self._server: OwnSocket | None = None
        self._path, self._pid = "", 0
        self._clients: set[OwnSocket] = set()
        self._has_hooks = False

    def start(self) -> None:
        with self._lock:
            if self._server and self._server.is_intact() and os.path.exists(self._path):
                return
            self._open(protocol.private_folder())
            if not self._has_hooks:
                self._has_hooks = True
                guard_forks()
                atexit.register(self._remove_file)
                os.register_at_fork(after_in_child=self._after_fork)

    def _open(self, folder: str) -> None:
        """Make a new socket, with a thread of its own, in place of the present one."""
        if self._server:
            self._server.close()
        protocol.sweep(folder)
        self._pid = os.getpid()
        self._path = protocol.socket_path(folder, self._pid)
        self._remove_file()  # that of an earlier process with this id
        server = OwnSocket(unpatched("socket", "socket")(socket.AF_UNIX).detach())
        try:
            server.checked().bind(self._path)
            os.chmod(self._path, 0o600)
            server.checked().listen(_MAX_CLIENTS)
            server.checked().setblocking(False)
            start_thread(self._accept, server)
            self._server = server
        except BaseException:
            server.close()
            raise

    def _open_again(self) -> None:
        self._open(protocol.private_folder(os.path.dirname(self._path)))

    def _accept(self, server: OwnSocket) -> None:
        # Waiting in `accept` would reserve the lowest free number, and make the program's `dup2` fail.
        waiting = _new_poll()
        with suppress(OSError, ValueError):
            waiting.register(server)
        while server.is_intact():
            try:
                if waiting.poll(1000 * _CHECK_PERIOD_S):
                    descriptor, _ = server.checked()._accept()  # type: ignore[attr-defined]
                    with forks_held_back():
                        self._admit(OwnSocket(descriptor))
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                _sleep(_CHECK_PERIOD_S)
        _sleep(_CHECK_PERIOD_S)  # a daemon that has closed its descriptors expects to get 0, 1 and 2 next
        with forks_held_back(), self._lock, suppress(OSError, RuntimeError):
            if server is self._server:
                self._open_again()

    def _admit(self, connection: OwnSocket) -> None:
        try:
            connection.settimeout(_MAX_SILENCE_S)
            channel = protocol.Channel(connection, protocol.MAX_REQUEST_BYTES)
            if not protocol.is_same_user(connection):
                channel.send({"error": "it answers only the user that it runs as"})
            elif len(self._clients) >= _MAX_CLIENTS:
                channel.send({"error": f"it has {_MAX_CLIENTS} clients already; stop one of them"})
            else:
                self._clients.add(connection)
                start_thread(self._serve, connection, channel)
                return
        except (OSError, RuntimeError):
            self._clients.discard(connection)
        connection.close()

    def _serve(self, connection: OwnSocket, channel: protocol.Channel) -> None:
        try:
            with suppress(Exception):  # nothing that a client does may show in the program's output
                with forks_held_back():
                    from optap.live.conversation import Conversation

                Conversation(channel).hold()
        finally:
            self._clients.discard(connection)
            connection.close()

    def _after_fork(self) -> None:
        clients, self._clients = self._clients, set()
        self._lock = unpatched("_thread", "allocate_lock")()
        with suppress(OSError, RuntimeError):
            for connection in clients:  # or else they would not notice the parent's end
                connection.close()
            self._open_again()

    def _remove_file(self) -> None:
        if self._pid == os.getpid():
            with suppress(FileNotFoundError, PermissionError):
                os.unlink(self._path)


_LISTENER = _Listener()
