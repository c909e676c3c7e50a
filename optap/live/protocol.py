"""What both ends of the control socket share: where it is, who may use it, and how a message looks.

A message is one JSON object on one line. Every process that listens loads this, so it keeps to the cheapest
parts of the standard library.
"""

# ruff: noqa: PTH100, PTH102, PTH108, PTH117, PTH118, PTH208
from __future__ import annotations

import os
import socket
import stat
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from optap.live.safeguards import OwnSocket, ignored

VERSION = 1
FOLDER_VARIABLE = "OPTAP_CONTROL_DIR"
MAX_REQUEST_BYTES = 16 * 2**10
MAX_REPLY_BYTES = 16 * 2**20

_SUFFIX = ".sock"
_MAX_PID_DIGITS = 9

TIMES, RANGES, NAN, TOP = KINDS = "times", "ranges", "nan", "top"

SHORT_HASH = 8


class RequestError(Exception):
    """A message that cannot be served. Its text is fit to show to the user."""


def private_folder(known: str | None = None) -> str:
    """Return the folder of this user's sockets, made if need be. Raise OSError unless it is theirs alone."""
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("this system has no Unix sockets")
    # Neither TMPDIR nor XDG_RUNTIME_DIR: a service and its owner's shell seldom agree on those.
    folder = os.path.abspath(known or os.environ.get(FOLDER_VARIABLE) or f"/tmp/optap-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(
            f"{folder} must be a folder of your own with mode 700, and not a link;"
            f" make it so, or set {FOLDER_VARIABLE} to another"
        )
    return folder


def socket_path(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{pid}{_SUFFIX}")


def sweep(folder: str) -> list[int]:
    """Remove the sockets of processes that are gone, and return the ids of the others."""
    pids = []
    for name in os.listdir(folder):
        stem = name.removesuffix(_SUFFIX)
        if stem == name or not stem.isdecimal() or len(stem) > _MAX_PID_DIGITS:
            continue
        try:
            os.kill(int(stem), 0)
            pids.append(int(stem))
        except (ProcessLookupError, PermissionError):
            with ignored(OSError):
                _remove_if_dead(os.path.join(folder, name))
    return sorted(pids)


def _remove_if_dead(path: str) -> None:
    """A process in another container that shares the folder has no id here, but it still answers."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                os.unlink(path)


def is_same_user(connection: socket.socket | OwnSocket) -> bool:
    """Ask the kernel who is at the other end. Where it cannot say, the folder's mode is the only guard."""
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)  # pid, uid, gid
    elif hasattr(socket, "LOCAL_PEERCRED"):
        credentials = connection.getsockopt(0, socket.LOCAL_PEERCRED, 128)  # version, uid, groups
    else:
        return True
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


class Channel:
    """Messages over a connected socket."""

    def __init__(self, connection: socket.socket | OwnSocket, max_received_bytes: int) -> None:
        import json  # here, so that a process that only listens does without it

        self.connection, self._json = connection, json
        self._max_received_bytes = max_received_bytes
        self._unread = bytearray()

    def send(self, message: dict[str, Any]) -> None:
        line = self._json.dumps(message).encode() + b"\n"
        # Without the flag, a peer that is gone would kill a program that has restored SIGPIPE's default.
        self._checked().sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> dict[str, Any]:
        """Raise ConnectionError once the peer has gone, and RequestError for what is not a message."""
        while (end := self._unread.find(b"\n", 0, self._max_received_bytes)) < 0:
            if len(self._unread) >= self._max_received_bytes:
                raise RequestError(f"a message may have at most {self._max_received_bytes} bytes")
            if not (received := self._checked().recv(2**16)):
                raise ConnectionResetError("the other end has gone")
            self._unread += received
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        try:
            message = self._json.loads(line)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise RequestError("a message is one JSON object on one line")
        return message

    def _checked(self) -> socket.socket | OwnSocket:
        return self.connection.checked() if isinstance(self.connection, OwnSocket) else self.connection


def is_model(wanted: str, name: str, hash: str) -> bool:
    """A model goes by its name or, since many files are called model.onnx, by the start of its hash."""
    return wanted == name or (len(wanted) >= SHORT_HASH and hash.startswith(wanted))


def model_label(name: str, hash: str) -> str:
    return f"{name} ({hash[:SHORT_HASH]})" if hash else name


class Recipe(NamedTuple):
    """An observer, its sink and its sampler, as data that a client can send."""

    kind: str
    out: str | None = None
    """The absolute path of the log, of the ranges, or of the inputs that led to NaN. A log may be a URI."""
    model: str | None = None
    """The one model to observe: see `is_model`."""
    every: int | None = None
    budget: float | None = None
    runs: int | None = None
    """How many runs to observe, in all the processes that are given the same `tally`."""
    tally: str | None = None
    """The name of a file beside the sockets, in which those processes count their runs."""
    max_bytes: int | None = None
    group: str | None = None
    """With `max_bytes`, the log's limit, as an ArrowSink takes it."""

    def checked(self) -> Recipe:
        """Return the recipe, or raise RequestError."""
        if self.kind not in KINDS:
            raise RequestError(f"kind must be one of {', '.join(KINDS)}")
        for name in "out", "model", "tally", "group":
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"{name} must be text")
        for name in "every", "runs", "max_bytes":
            count = getattr(self, name)
            if count is not None and (type(count) is not int or not 0 < count < 2**63):
                raise RequestError(f"{name} must be a whole number of at least 1")
        if self.budget is not None and (type(self.budget) not in (int, float) or not 0 < self.budget <= 1):
            raise RequestError("budget must be a share above 0 and at most 1, such as 0.02")
        if self.every and self.budget:
            raise RequestError("give --every or --budget, not both")
        if self.out is None and self.kind in (TIMES, RANGES):
            raise RequestError(f"give --out, to say where the {self.kind} go")
        if self.out is not None and not (
            os.path.isabs(self.out) or (self.kind == TIMES and "://" in self.out)
        ):
            raise RequestError("out must be an absolute path or, for a log, a URI")
        if (self.runs is None) != (self.tally is None):
            raise RequestError("runs and tally go together")
        if self.tally is not None and (os.sep in self.tally or not self.tally.endswith(".tally")):
            raise RequestError("tally must be a file's name that ends in .tally, without a folder")
        return self

    @classmethod
    def from_json(cls, data: Any) -> Recipe:
        names = cls._fields
        if not isinstance(data, dict) or "kind" not in data or not data.keys() <= set(names):
            raise RequestError(f"a recipe is an object with a kind, and no keys but {', '.join(names)}")
        return cls(**data).checked()
