"""The control socket of a process, and its answers. Until a client connects, it is one sleeping thread."""

# ruff: noqa: PTH101, PTH108, PTH110, PTH120
# pathlib is slow to import.
from __future__ import annotations

import atexit
import os
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from optap.live import protocol
from optap.live.hooks import known_engines
from optap.live.isolation import PACKAGES, PRIVATE, ROOT
from optap.live.protocol import TIMES, TOP, VERSION, Channel, Recipe, RequestError
from optap.live.safeguards import (
    OwnSocket,
    forks_held_back,
    guard_forks,
    raise_if_interruption,
    start_thread,
    unpatched,
)

if TYPE_CHECKING:
    from instrument import Bus
    from optap.live.attachment import Attachment


_MAX_CLIENTS = 16
_MAX_SILENCE_S = 300  # a client that was suspended does not keep its observers for ever
_CHECK_PERIOD_S = 1
_SEARCH_PERIOD_S = 2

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
            channel = Channel(connection, protocol.MAX_REQUEST_BYTES)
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

    def _serve(self, connection: OwnSocket, channel: Channel) -> None:
        try:
            with suppress(Exception):  # nothing that a client does may show in the program's output
                _Handler(channel).serve()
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


class _Handler:
    """Answers one client's requests. Whatever that attaches stays only as long as its connection."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._recipe: Recipe | None = None
        self._attachment: Attachment | None = None
        self._search_due_s = 0.0

    def serve(self) -> None:
        """Answer until the client goes, which raises OSError, or sends something that is not a message."""
        try:
            while True:
                self._channel.send(self._answer(self._channel.receive()))
        except RequestError as error:
            self._channel.send({"error": str(error)})
        finally:
            if self._attachment:
                self._attachment.leave()

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request.get("version") != VERSION:
                raise RequestError(f"it speaks version {VERSION} of the protocol; use the optap that it uses")
            match request.get("ask"):
                case "describe":
                    with forks_held_back():
                        return {"pid": os.getpid(), "models": _models()}
                case "attach":
                    return self._attach(Recipe.from_json(request.get("recipe")))
                case "progress":
                    return self._progress()
                case "leave":
                    return self._leave()
            raise RequestError("ask must be describe, attach, progress or leave")
        except Exception as error:
            return {"error": str(error) or repr(error)}

    def _attach(self, recipe: Recipe) -> dict[str, Any]:
        if self._recipe:
            raise RequestError("this connection has attached already; leave first")
        self._recipe, self._search_due_s = recipe, 0
        try:
            return self._progress()
        except Exception:
            self._leave()
            raise

    @forks_held_back()
    def _progress(self) -> dict[str, Any]:
        if self._recipe is None:
            raise RequestError("nothing is attached; attach first")
        buses = []
        # Finding the buses may walk the whole heap, so that stops once there is traffic to disturb.
        if not (self._attachment and self._attachment.runs) and time.monotonic() >= self._search_due_s:
            buses = _buses()
            self._search_due_s = time.monotonic() + _SEARCH_PERIOD_S * bool(buses)
        if buses and not self._attachment:
            from optap.live.agent import load_engines
            from optap.live.attachment import Attachment

            load_engines(times_operators=self._recipe.kind in (TIMES, TOP))
            self._attachment = Attachment(self._recipe)
        if not self._attachment:
            return {"runs": 0}
        self._attachment.spread(buses)
        return self._attachment.progress()

    def _leave(self) -> dict[str, Any]:
        attachment, self._attachment, self._recipe = self._attachment, None, None
        if not attachment:
            return {"runs": 0}
        attachment.leave()
        return attachment.progress()


def _models() -> list[dict[str, str]]:
    if not (buses := _buses()):
        return []
    from optap.live.attachment import publishers

    models = [publisher.model for bus in buses for publisher in publishers(bus)]
    return [{"name": model.name, "hash": model.hash} for model in models if model]


def _buses() -> list[Bus]:
    """A process that can have no model yet, such as a server's master, is not made to load anything."""
    if PRIVATE not in sys.modules:
        _refuse_namesakes()
    watched = [module for entry in known_engines() for module in entry.watches]
    if not any(name in sys.modules for name in (*watched, "instrument.bus", f"{PRIVATE}.instrument.bus")):
        return []
    from optap.live.agent import agent

    return agent().buses()


def _refuse_namesakes() -> None:
    """Find out, without running them, whether the program has modules with the names of optap's packages."""
    import importlib.util

    for name in PACKAGES:
        module = sys.modules.get(name)
        origin = getattr(module, "__file__", None) or getattr(
            None if module else importlib.util.find_spec(name), "origin", None
        )
        if not origin or os.path.dirname(os.path.realpath(origin)) != os.path.realpath(ROOT + name):
            raise RequestError(
                f"the program's own module {name!r} hides optap's package of that name;"
                " rename it, or move it into a package"
            )
