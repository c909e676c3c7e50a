"""What both ends of the control socket share: where it is, who may use it, and how a message looks.

A message is one JSON object on one line. Every process that listens loads this, so it keeps to the cheapest
parts of the standard library.
"""

# ruff: noqa: PTH100, PTH102, PTH108, PTH118, PTH208
from __future__ import annotations

import os
import socket
import stat
import sys
from contextlib import suppress
from typing import Any

from optap.live.faults import ignored
from optap.live.plumbing import OwnSocket

VERSION = 1
FOLDER_VARIABLE = "OPTAP_CONTROL_DIR"
MAX_REQUEST_BYTES = 16 * 2**10
MAX_REPLY_BYTES = 16 * 2**20

_SUFFIX = ".sock"
_MAX_PID_DIGITS = 9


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
