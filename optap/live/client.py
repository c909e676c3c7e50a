"""The other end of the control socket: reaches a process, or a server's master with its workers."""

from __future__ import annotations

import logging
import os
import selectors
import signal
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from instrument import UsageError
from optap.live import protocol
from optap.live.protocol import Recipe, is_model, model_label

Reply = dict[str, Any]

_log = logging.getLogger("optap")

_ANSWER_TIMEOUT_S = 120  # attaching may build a twin of a large model
_SEARCH_PERIOD_S = 1
_REFRESH_WAIT_S = 0.5


class Peer:
    """A connection to one process. Making it raises OSError if that process does not listen."""

    def __init__(self, pid: int, timeout_s: float = _ANSWER_TIMEOUT_S) -> None:
        self.pid = pid
        self.progress: Reply = {"runs": 0}
        """What it last said of its recipe."""
        self.refusal: str | None = None
        """Why it did not answer, unless it has simply ended."""
        self.is_open = True
        self.owes_reply = False
        self.has_attached = False
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout_s)
            connection.connect(protocol.socket_path(protocol.private_folder(), pid))
            if not protocol.is_same_user(connection):
                raise PermissionError(f"the socket of process {pid} is another user's")
        except OSError:
            connection.close()
            raise
        self._channel = protocol.Channel(connection, protocol.MAX_REPLY_BYTES)

    def fileno(self) -> int:
        return self._channel.connection.fileno()

    def send(self, request: Reply) -> None:
        self.owes_reply = True
        with suppress(OSError):  # `receive` finds out why
            self._channel.send({"version": protocol.VERSION, **request})

    def receive(self) -> Reply | None:
        """If the process has ended or refuses, close the connection and return None."""
        self.owes_reply = False
        try:
            reply = self._channel.receive()
            if "error" not in reply:
                return reply
            self.refusal = str(reply["error"])
        except TimeoutError:
            self.refusal = "it does not answer; it may be stopped, or busy in a long native call"
        except protocol.RequestError as error:
            self.refusal = str(error)
        except OSError:
            pass
        self.close()
        return None

    def close(self) -> None:
        self.is_open = False
        self._channel.connection.close()


def connect(pids: Sequence[int], timeout_s: float = _ANSWER_TIMEOUT_S) -> list[Peer]:
    """Connect to those of these processes that listen."""
    peers = []
    for pid in pids:
        with suppress(OSError):
            peers.append(Peer(pid, timeout_s))
    return peers


def ask(peers: Sequence[Peer], request: Reply, wait_s: float | None = None) -> list[tuple[Peer, Reply]]:
    """Let the processes work on a request side by side. Return those that answer, with their replies.

    One that has not answered after `wait_s` still owes its reply. The next call takes that instead.
    """
    peers = [peer for peer in peers if peer.is_open]
    for peer in peers:
        if not peer.owes_reply:
            peer.send(request)
    if wait_s is not None:
        peers = _ready_within(peers, wait_s)
    return [(peer, reply) for peer in peers if (reply := peer.receive()) is not None]


def _ready_within(peers: Sequence[Peer], wait_s: float) -> list[Peer]:
    deadline_s = time.monotonic() + wait_s
    with selectors.DefaultSelector() as waiting:
        for peer in peers:
            waiting.register(peer, selectors.EVENT_READ)
        while waiting.get_map() and (events := waiting.select(deadline_s - time.monotonic())):
            for key, _ in events:
                waiting.unregister(key.fileobj)
        return [peer for peer in peers if peer not in waiting.get_map()]


def listening_pids() -> list[int]:
    return [pid for pid in protocol.sweep(protocol.private_folder()) if pid != os.getpid()]


class Family:
    """A process and its descendants, as far as they listen. As a context manager it disconnects on exit."""

    def __init__(self, pid: int) -> None:
        self.peers: list[Peer] = []
        self._pid, self._search_due_s = pid, 0.0
        self._recipe: Recipe | None = None
        try:
            self._root = psutil.Process(pid)
        except (psutil.Error, ValueError, OverflowError):
            raise UsageError(f"there is no process {pid}; `optap ps` lists those within reach") from None
        if not self._find_new_peers():
            raise UsageError(
                f"process {pid} does not listen; start it with `optap run -- COMMAND` or have it call"
                " optap.listen(), and run this command as the same user"
            )

    @property
    def runs(self) -> int:
        """How many runs have been observed, in processes that have ended too."""
        return sum(peer.progress["runs"] for peer in self.peers)

    @property
    def has_ended(self) -> bool:
        return not any(peer.is_open for peer in self.peers)

    @property
    def has_failed(self) -> bool:
        """Whether some process has lost all its observers to errors."""
        return any(peer.progress.get("has_failed") for peer in self.peers)

    @property
    def cannot_write(self) -> bool:
        """Whether some process has failed to write what it observed."""
        return any(peer.progress.get("cannot_write") for peer in self.peers)

    @property
    def problems(self) -> list[str]:
        return sorted({problem for peer in self.peers for problem in peer.progress.get("problems", ())})

    def models(self, name: str | None = None) -> list[tuple[str, str]]:
        """Return each distinct model's name and hash. A `name` picks among them, and must fit one."""
        replies = self._ask(self.peers, {"ask": "describe"})
        models = sorted({(model["name"], model["hash"]) for _, reply in replies for model in reply["models"]})
        chosen = [model for model in models if name is None or is_model(name, *model)]
        if models and not chosen:
            names = ", ".join(model_label(*model) for model in models)
            raise UsageError(f"process {self._pid} has no model {name!r}; give --model one of {names}")
        return chosen

    def attach(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._update(self.peers, {"ask": "attach", "recipe": recipe._asdict()})

    def refresh(self) -> None:
        """Fetch each process's progress, and attach to the workers that have started since.

        It does not wait for a process that is slow to answer, as a new worker is while it loads.
        """
        if self._recipe and time.monotonic() >= self._search_due_s:
            for peer in self._find_new_peers():
                peer.send({"ask": "attach", "recipe": self._recipe._asdict()})
        self._update(self.peers, {"ask": "progress"}, _REFRESH_WAIT_S)

    def leave(self) -> None:
        """Return once every process has detached and closed its files.

        One that is still attaching is not waited for. It finds the connection closed, and detaches at once.
        """
        for peer in self.peers:
            if not peer.has_attached:
                peer.close()
        self._update([peer for peer in self.peers if peer.owes_reply], {"ask": "progress"})
        self._update(self.peers, {"ask": "leave"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for peer in self.peers:
            peer.close()

    def _find_new_peers(self) -> list[Peer]:
        self._search_due_s = time.monotonic() + _SEARCH_PERIOD_S
        known = {peer.pid for peer in self.peers if peer.is_open or peer.refusal}
        found = connect([pid for pid in listening_pids() if pid not in known and self._is_kin(pid)])
        self.peers += found
        return found

    def _is_kin(self, pid: int) -> bool:
        try:
            process = psutil.Process(pid)
            return bool(process == self._root or self._root in process.parents())
        except psutil.Error:
            return False

    def _update(self, peers: Sequence[Peer], request: Reply, wait_s: float | None = None) -> None:
        for peer, reply in self._ask(peers, request, wait_s):
            peer.progress, peer.has_attached = reply, True

    def _ask(
        self, peers: Sequence[Peer], request: Reply, wait_s: float | None = None
    ) -> list[tuple[Peer, Reply]]:
        """A refusal is a warning while other processes can go on, and otherwise an error."""
        asked = [peer for peer in peers if peer.is_open]
        replies = ask(asked, request, wait_s)
        refusals = [f"process {peer.pid}: {peer.refusal}" for peer in asked if peer.refusal]
        if refusals and self.has_ended:
            raise UsageError(refusals[0])
        for refusal in refusals:
            _log.warning("%s", refusal)
        return replies


@contextmanager
def shared_count_file() -> Iterator[Path]:
    """Yield an empty file beside the sockets, for a recipe's `tally`. Those of dead clients are removed."""
    folder = Path(protocol.private_folder())
    for old in folder.glob("*-*.tally"):
        if (pid := old.name.partition("-")[0]).isdecimal() and not psutil.pid_exists(int(pid)):
            old.unlink(missing_ok=True)
    path = folder / f"{os.getpid()}-{uuid.uuid4().hex}.tally"
    path.touch(0o600)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C or SIGTERM has come. A second Ctrl-C acts as it usually does.

    An exception in the middle of an exchange would leave its reply unread. A second SIGTERM is only noted,
    since `timeout` always sends two.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in usual:
        signal.signal(number, note)
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
