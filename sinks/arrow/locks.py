"""File locks that end with their process, and that a forked child does not keep."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from instrument import call_after_fork
from sinks.arrow.schema import WRITERS
from sinks.files import open_for_writing
from sinks.process.descriptors import OwnFile

_PATIENCE_S = 5.0
_RETRY_S = 0.002
_NUMBER_BYTES = 8


def try_lock(descriptor: int, *, is_shared: bool = False) -> bool | None:
    """Return whether the lock was taken, or None if this file system has no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


class LockFile:
    """An open file that forked children close, since their copy would keep its lock after we die."""

    def __init__(self) -> None:
        self.file: OwnFile | None = None
        call_after_fork(self.close)

    def open(self, path: Path) -> OwnFile:
        self.close()
        self.file = open_for_writing(path, os.O_RDWR)
        return self.file

    def is_lost(self) -> bool:
        """Return whether the program has closed the file, and so let go of its lock."""
        return self.file is not None and not self.file.is_intact()

    def release(self) -> None:
        """Unlock first, in case a fork got a copy in the moment before the file was known."""
        if self.file and self.file.is_intact() and sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        file, self.file = self.file, None
        if file:
            file.close()


class FolderLock:
    """Lets one process at a time seal or delete a log's files. It also keeps one number for them all."""

    def __init__(self, log: Path | None) -> None:
        self._path = log and log / WRITERS / "_lock"
        self._file = LockFile()
        self._patience_s = _PATIENCE_S

    @contextmanager
    def held(self) -> Iterator[None]:
        """Go on without the lock if its holder is stuck, so that a stopped process cannot stop the others."""
        if self._path is None or self._file.file:
            yield
            return
        try:
            with suppress(PermissionError):  # another user's
                self._wait(self._file.open(self._path))
            yield
        finally:
            self._file.release()

    def _wait(self, file: OwnFile) -> None:
        deadline_s = time.monotonic() + self._patience_s
        while (is_taken := try_lock(file.fileno())) is False and time.monotonic() < deadline_s:
            time.sleep(_RETRY_S)
        self._patience_s = _PATIENCE_S if is_taken else 0.0

    def read_number(self) -> int | None:
        if (file := self._file.file) is None:
            return None
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        stored = os.read(file.fileno(), _NUMBER_BYTES)
        return int.from_bytes(stored, "little") if stored else None

    def write_number(self, number: int) -> None:
        if file := self._file.file:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            os.write(file.fileno(), number.to_bytes(_NUMBER_BYTES, "little"))
