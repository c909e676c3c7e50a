"""Which of a log's writers are alive, and which ended without closing it."""

from __future__ import annotations

import enum
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from sinks.arrow.folders import LogFolder
from sinks.arrow.locks import LockFile, try_lock
from sinks.arrow.reader import Segment, read_segments
from sinks.arrow.schema import DESCRIPTIONS, SEGMENT_AGE_S, SEGMENTED, UNSEALED_SUFFIX, WRITERS
from sinks.files import write_all

LIVE_SUFFIX, DEAD_SUFFIX = ".live", ".died"
SILENCE_S = 2 * SEGMENT_AGE_S
"""A writer whose lock cannot be seen from here counts as dead once it has been silent for this long."""


class State(enum.Enum):
    ALIVE = enum.auto()
    DEAD = enum.auto()
    UNKNOWN = enum.auto()


def writer_of(table: str, file_name: str) -> str:
    stem = file_name.removeprefix("_").partition(".")[0]
    return stem.rpartition("-")[0] if table in SEGMENTED else stem


def marker_of(writer: str, suffix: str) -> str:
    return f"{WRITERS}/{writer}{suffix}"


class Presence:
    """A writer's marker. It is there, and locked, from the first write until the writer closes."""

    def __init__(self, folder: LogFolder, writer: str) -> None:
        self._folder, self._name = folder, marker_of(writer, LIVE_SUFFIX)
        self._path = folder.local and folder.local / self._name
        self._file = LockFile()
        self.is_shown = False

    def is_missing(self) -> bool:
        return bool(self.is_shown and self._path and not self._path.exists())

    def keep_locked(self) -> None:
        """Lock the marker again if the program has closed it, or this writer would pass for dead."""
        if self._file.is_lost():
            self.show()

    def show(self) -> None:
        """Make the marker, or renew its time."""
        if self._path is None:
            self._folder.put(self._name, b"")
        elif self.is_shown and not self.is_missing() and not self._file.is_lost():
            os.utime(self._path)
        else:
            draft = self._path.with_name(f"_{self._path.stem}.draft")  # so that it is never seen unlocked
            try:
                file = self._file.open(draft)
                if try_lock(file.fileno()):
                    write_all(file, "\n".join(_machine_names()).encode())
                else:
                    self._file.close()
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        self.is_shown = True

    def withdraw(self) -> None:
        if self.is_shown:
            self._folder.delete(self._name)

    def release(self) -> None:
        """From now on, a marker that was not withdrawn is a dead writer's."""
        self._file.release()


def unclosed_writers(folder: LogFolder) -> dict[str, State]:
    """Return the writers that have a live marker or an open segment."""
    last_heard_s: dict[str, float] = {}
    for table in (*SEGMENTED, WRITERS):
        for file in folder.files(table):
            if file.base_name.endswith((UNSEALED_SUFFIX, LIVE_SUFFIX)):
                writer = writer_of(table, file.base_name)
                last_heard_s[writer] = max(last_heard_s.get(writer, 0), (file.mtime_ns or 0) / 1e9)
    states = {}
    for writer, heard_s in last_heard_s.items():
        state = _state_on_this_machine(folder, writer)
        states[writer] = State.DEAD if state is State.UNKNOWN and time.time() - heard_s > SILENCE_S else state
    return states


def sealed_dead_writers(folder: LogFolder) -> set[str]:
    names = (file.base_name for file in folder.files(WRITERS))
    return {writer_of(WRITERS, name) for name in names if name.endswith(DEAD_SUFFIX)}


def _state_on_this_machine(folder: LogFolder, writer: str) -> State:
    if folder.local is None:
        return State.UNKNOWN
    path = folder.local / marker_of(writer, LIVE_SUFFIX)
    try:
        with path.open("rb") as marker:
            is_free = try_lock(marker.fileno(), is_shared=True)
            if is_free is False or not path.exists():  # or it has only just closed
                return State.ALIVE
            # A free lock proves nothing about another machine, whose locks may not reach this one.
            is_from_here = set(marker.read().decode(errors="replace").split("\n")) & set(_machine_names())
            return State.DEAD if is_free and is_from_here else State.UNKNOWN
    except FileNotFoundError:
        return _state_without_marker(folder, writer)
    except OSError:
        return State.UNKNOWN


def _state_without_marker(folder: LogFolder, writer: str) -> State:
    """Version 0.1 made no markers. Its writer is dead if it ran on this host and no process has its pid."""
    import psutil

    assert folder.local
    if not any(any(folder.local.glob(f"{table}/_{writer}-*{UNSEALED_SUFFIX}")) for table in SEGMENTED):
        return State.ALIVE  # it closed after it was listed
    if (folder.local / marker_of(writer, DEAD_SUFFIX)).exists():
        return State.DEAD
    sources = Segment(folder.filesystem, f"{folder.root}/sources", writer, True, 0)
    batches = read_segments([sources], DESCRIPTIONS["sources"], warn=lambda message: None)
    rows = [row for batch in batches for row in batch.to_pylist()]
    is_gone = [row["host"] == socket.gethostname() and not psutil.pid_exists(row["pid"]) for row in rows]
    return State.DEAD if is_gone and all(is_gone) else State.UNKNOWN


def _machine_names() -> list[str]:
    """Containers have host names of their own, but share the kernel's boot ID and its locks."""
    with suppress(OSError):
        return [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    return [socket.gethostname()]
