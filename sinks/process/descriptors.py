"""Descriptors that are used only while they are still optap's.

A daemon closes every descriptor, and its next files get the same numbers. So ours are moved far above the
numbers that the system gives out next, and each is compared with what it was opened as before it is used.
"""

from __future__ import annotations

import _socket  # gevent leaves this one alone
import errno
import os
import sys

__all__ = ["OwnFile", "OwnSocket"]

_USUAL_LIMIT = 1024
_FIRST_OPEN_ONLY = os.O_CREAT | os.O_EXCL | os.O_TRUNC


class _Descriptor:
    """Takes over the descriptor `number`, which must be open on `wanted`."""

    def __init__(self, number: int, wanted: os.stat_result) -> None:
        self._status = wanted
        self.number = number
        if (high := _high_copy(number)) is not None:
            is_same_file = os.path.samestat(os.fstat(high), wanted)
            self.close()
            if is_same_file:
                self.number = high
            else:
                os.close(high)

    def is_intact(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._status)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            return False

    def checked(self) -> int:
        if not self.is_intact():
            raise OSError(errno.EBADF, "the program has closed optap's descriptor")
        return self.number

    def close(self) -> None:
        is_intact, number = self.is_intact(), self.number
        self.number = -1
        if is_intact:
            os.close(number)


class OwnFile:
    """An open file, which is opened again if the program closes it. As a context manager it closes on exit.

    Its position and its locks do not survive that, so append to it, or seek before each use.
    """

    def __init__(self, path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> None:
        self._path, self._flags = path, flags | getattr(os, "O_BINARY", 0)
        self._descriptor = self._open(self._flags, mode)
        self._status = os.fstat(self._descriptor.checked())

    def fileno(self) -> int:
        """Return the descriptor, for use at once. Raise OSError if the file is out of reach."""
        if not self._descriptor.is_intact():
            self._descriptor = self._open(self._flags & ~_FIRST_OPEN_ONLY, 0)
            if not os.path.samestat(os.fstat(self._descriptor.checked()), self._status):
                self._descriptor.close()
                raise FileNotFoundError(errno.ENOENT, "the file was replaced", os.fspath(self._path))
        return self._descriptor.number

    def is_intact(self) -> bool:
        """Return whether the descriptor is still open, and so still has its lock."""
        return self._descriptor.is_intact()

    def close(self) -> None:
        self._descriptor.close()

    def __enter__(self) -> OwnFile:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _open(self, flags: int, mode: int) -> _Descriptor:
        number = os.open(self._path, flags, mode)
        try:
            wanted = os.stat(self._path)  # noqa: PTH116  # pathlib is slow to import
        except FileNotFoundError:  # it has just been deleted
            wanted = os.fstat(number)
        return _Descriptor(number, wanted)


class OwnSocket(_socket.socket):
    """Takes over a socket's descriptor. It blocks, whatever default timeout the program has set."""

    def __init__(self, number: int) -> None:
        self._descriptor = _Descriptor(number, os.fstat(number))
        super().__init__(fileno=self._descriptor.checked())
        self.settimeout(None)

    def is_intact(self) -> bool:
        return self._descriptor.is_intact()

    def checked(self) -> OwnSocket:
        """Return the socket, for use at once. Raise OSError if the program has closed it."""
        self._descriptor.checked()
        return self

    def close(self) -> None:
        self.detach()
        self._descriptor.close()

    __del__ = _socket.socket.detach  # the usual one would close the number without looking


def _high_copy(number: int) -> int | None:
    """Return None if no high number is free."""
    if sys.platform == "win32":
        return None
    import fcntl

    limit = os.sysconf("SC_OPEN_MAX")
    lowest = (limit if 0 < limit < _USUAL_LIMIT else _USUAL_LIMIT) * 3 // 4
    try:
        return fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest) if number < lowest else None
    except OSError as error:
        if error.errno is None:  # a signal handler raised it
            raise
        return None
