"""The places that onnxruntime writes one run's profile to, and from which it is taken at once."""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime.engines.onnxruntime.switch import ProfilingSwitch

_FOLDER_PREFIX = "optap-profile-"


class Capture(ABC):
    """Gets the profiles of the runs that use its `options`, one run at a time."""

    def __init__(self, switch: ProfilingSwitch, options: Any) -> None:
        self.options, self.pid, self._switch = options, os.getpid(), switch

    def begin(self) -> None:  # noqa: B027
        """Call this before each run. It raises OSError if there is no room for a profile."""

    @abstractmethod
    def take(self) -> bytes:
        """Return what the run wrote, which may be cut short or empty, and leave nothing of it behind."""


class MemoryCapture(Capture):
    """Uses a file in memory that has no name, so not even a kill leaves anything. It needs Linux."""

    def __init__(self, switch: ProfilingSwitch, options: Any) -> None:
        super().__init__(switch, options)
        # The functions of `os` give the interpreter lock up, and beside a busy thread each then waits 5 ms.
        self._libc = libc = ctypes.PyDLL(None)
        libc.lseek.restype = libc.pread.restype = ctypes.c_long
        self._descriptor = os.memfd_create("optap-profile")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        switch.enable_at(options, f"/proc/self/fd/{self._descriptor}")

    def take(self) -> bytes:
        libc, start = self._libc, ctypes.c_long(0)
        size_bytes = max(0, libc.lseek(self._descriptor, start, os.SEEK_END))
        buffer = ctypes.create_string_buffer(size_bytes)
        libc.pread(self._descriptor, buffer, ctypes.c_size_t(size_bytes), start)
        libc.ftruncate(self._descriptor, start)
        return buffer.raw


class FolderCapture(Capture):
    """Uses a private temporary folder that lasts for one run. `sweep_folders` removes what a kill leaves."""

    def begin(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix=f"{_FOLDER_PREFIX}{os.getpid()}-"))
        self._switch.enable(self.options, str(self._folder / "run"))

    def take(self) -> bytes:
        try:
            return b"".join(path.read_bytes() for path in self._folder.iterdir())
        except OSError:
            return b""
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def sweep_folders() -> None:
    """Remove the folders of this user's processes that were killed during a profiled run."""
    import psutil  # slow to import, and an idle tap never comes here

    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
            with suppress(OSError, ValueError, OverflowError):
                pid = int(folder.name.removeprefix(_FOLDER_PREFIX).partition("-")[0])
                if folder.lstat().st_uid == os.getuid() and not psutil.pid_exists(pid):
                    shutil.rmtree(folder)
