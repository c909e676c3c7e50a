"""Seals the segments that dead writers left open, so that any Arrow reader opens them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from sinks.arrow.folders import LogFolder
from sinks.arrow.ipc import DamageError, IpcEncoder
from sinks.arrow.locks import FolderLock
from sinks.arrow.presence import DEAD_SUFFIX, LIVE_SUFFIX, State, marker_of, unclosed_writers, writer_of
from sinks.arrow.reader import Segment, read_segments
from sinks.arrow.schema import DESCRIPTIONS, SEALED_SUFFIX, SEGMENTED, UNSEALED_SUFFIX
from sinks.arrow.segments import MakeRoom
from sinks.files import StrPath

__all__ = ["seal_log"]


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
            _delete_drafts(folder, dead)
            for writer in dead:
                folder.delete(marker_of(writer, LIVE_SUFFIX))
    return done


def seal_open_segments(
    folder: LogFolder, writers: set[str], make_room: MakeRoom | None, report_damage: Callable[[str], None]
) -> int:
    """Rewrite these writers' open segments with their whole batches, and return how many there were."""
    sealed = 0
    for table, schema in SEGMENTED.items():
        files = {file.base_name: file for file in folder.files(table)}
        for name, file in files.items():
            if not (name.endswith(UNSEALED_SUFFIX) and writer_of(table, name) in writers):
                continue
            stem, encoder = name[1:].removesuffix(UNSEALED_SUFFIX), IpcEncoder(schema)
            segment = Segment(folder.filesystem, f"{folder.root}/{table}", stem, False, file.size)
            try:
                content = b"".join(map(encoder.encode, read_segments([segment], schema, warn=_raise_damage)))
            except DamageError as error:
                report_damage(str(error))
                continue
            twin = files.get(stem + SEALED_SUFFIX)  # from a copy of the log that was made at another time
            if content and not (twin and twin.size > file.size):
                content += encoder.footer()
                if make_room:
                    make_room(len(content), segment.path)
                folder.put(f"{table}/{stem}{SEALED_SUFFIX}", content, file.mtime_ns)
                sealed += 1
            folder.delete(f"{table}/{name}")
    return sealed


def _raise_damage(message: str) -> None:
    raise DamageError(message)


def _delete_drafts(folder: LogFolder, writers: set[str]) -> None:
    for table in (*SEGMENTED, *DESCRIPTIONS):
        for file in folder.files(table):
            if file.extension == "draft" and writer_of(table, file.base_name) in writers:
                folder.delete(f"{table}/{file.base_name}")
