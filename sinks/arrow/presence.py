"""Which of a log's writers are alive, and the sealing of what the dead ones left open.

It rests on file locks that end with their process, and that a forked child does not keep.
"""

from __future__ import annotations

import enum
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from instrument import call_after_fork
from sinks.arrow import earlier_releases
from sinks.arrow.ipc import DamageError, whole_file
from sinks.arrow.reader import LogFile, LogFolder, Warn, ignore_damage, read_rows, read_segments
from sinks.arrow.schema import DESCRIPTIONS, SEALED_SUFFIX, SEGMENT_AGE_S, SEGMENTED, WRITERS
from sinks.delivery.resources import OwnFile
from sinks.files import StrPath, open_for_writing, write_all

__all__ = ["seal_log"]

_PATIENCE_S = 5.0
_RETRY_S = 0.002
_NUMBER_BYTES = 8

LIVE_SUFFIX, DEAD_SUFFIX = ".live", ".died"
SILENCE_S = 2 * SEGMENT_AGE_S
"""A writer whose lock cannot be seen from here counts as dead once it has been silent for this long."""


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


MakeRoom = Callable[[int, str], None]
"""Called before that many bytes are written, with the name of the file that they are for."""


class State(enum.Enum):
    ALIVE = enum.auto()
    DEAD = enum.auto()
    UNKNOWN = enum.auto()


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
    last_heard_ns: dict[str, int] = {}
    for file in folder.files(*SEGMENTED, WRITERS):
        if file.is_open or file.name.endswith(LIVE_SUFFIX):
            last_heard_ns[file.writer] = max(last_heard_ns.get(file.writer, 0), file.modified_ns)
    states = {}
    for writer, heard_ns in last_heard_ns.items():
        state, silence_s = _state_on_this_machine(folder, writer), time.time() - heard_ns / 1e9
        states[writer] = State.DEAD if state is State.UNKNOWN and silence_s > SILENCE_S else state
    return states


def sealed_dead_writers(folder: LogFolder) -> set[str]:
    return {file.writer for file in folder.files(WRITERS) if file.name.endswith(DEAD_SUFFIX)}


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
    if not any(file.is_open and file.writer == writer for file in folder.files(*SEGMENTED)):
        return State.ALIVE  # it closed after it was listed
    if folder.has(marker_of(writer, DEAD_SUFFIX)):
        return State.DEAD
    described = LogFile(folder, "sources", writer + SEALED_SUFFIX)
    sources = read_rows([described], DESCRIPTIONS["sources"], ignore_damage)
    return State.DEAD if earlier_releases.has_ended(sources) else State.UNKNOWN


def _machine_names() -> list[str]:
    """Containers have host names of their own, but share the kernel's boot ID and its locks."""
    with suppress(OSError):
        return [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    return [socket.gethostname()]


@dataclass
class Sealing:
    """What was done, and what was left."""

    segments: int = 0
    dead_writers: int = 0
    live_writers: int = 0
    unknown_writers: int = 0
    """Those on other machines that were heard from lately."""
    damage: list[str] = field(default_factory=list)
    """A sentence for each segment that was left open, because sealing would discard a part of it."""


def seal_log(log: StrPath) -> Sealing:
    """Seal what dead writers left open. It is safe while others write and read the log."""
    folder = LogFolder.existing(log)
    return seal_after_the_dead(folder, FolderLock(folder.local))


def seal_after_the_dead(folder: LogFolder, lock: FolderLock, make_room: MakeRoom | None = None) -> Sealing:
    writers = unclosed_writers(folder)
    count = list(writers.values()).count
    done = Sealing(0, count(State.DEAD), count(State.ALIVE), count(State.UNKNOWN))
    if dead := {writer for writer, state in writers.items() if state is State.DEAD}:
        with lock.held():
            for writer in dead:  # first, so that a kill in the middle of this does not hide the death
                folder.put(marker_of(writer, DEAD_SUFFIX), b"")
            done.segments = seal_open_segments(folder, dead, make_room, done.damage.append)
            for file in folder.files(*SEGMENTED, *DESCRIPTIONS, WRITERS):
                if file.writer in dead and file.name.endswith((".draft", LIVE_SUFFIX)):
                    file.delete()
    return done


def seal_open_segments(
    folder: LogFolder, writers: set[str], make_room: MakeRoom | None, report_damage: Warn
) -> int:
    """Rewrite these writers' open segments with their whole batches, and return how many there were."""
    files, sealed = folder.files(*SEGMENTED), 0
    sizes_bytes = {file.place: file.size_bytes for file in files}
    for file in files:
        if file.is_open and file.writer in writers:
            try:
                # A copy of the log that was made at another time may have brought a longer, sealed one.
                if sizes_bytes.get(file.sealed().place, 0) <= file.size_bytes:
                    sealed += rewrite_sealed(file, make_room)
                file.delete()
            except DamageError as error:
                report_damage(str(error))
    return sealed


def rewrite_sealed(segment: LogFile, make_room: MakeRoom | None) -> bool:
    """Join a segment's whole batches into large ones under its sealed name, and return whether it has any.

    Raise DamageError if that would discard a part of it.
    """
    schema = SEGMENTED[segment.table]
    if segment.is_of_earlier_release():  # it stays so, since that is how its calls are found
        schema = earlier_releases.stored_schema(schema)
    if content := whole_file(read_segments([segment], schema, warn=_raise_damage)):
        if make_room:
            make_room(len(content), segment.name)
        segment.log.put(segment.sealed().place, content, segment.modified_ns)
    return bool(content)


def _raise_damage(message: str) -> None:
    raise DamageError(message)
