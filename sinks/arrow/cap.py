"""The size limit of a local log: what it counts, and in which order it deletes."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, nullcontext, suppress

from sinks.arrow import earlier_releases
from sinks.arrow.catalog import Catalog
from sinks.arrow.expiry import Expired
from sinks.arrow.presence import DEAD_SUFFIX, LIVE_SUFFIX, FolderLock
from sinks.arrow.reader import LogFile, LogFolder, ignore_damage, read_rows
from sinks.arrow.schema import DESCRIPTIONS, ROW_TABLES, SEGMENTED

SEGMENTS_UNDER_CAP = 8
_SPARE_BYTES = 1024  # for a marker, and for the lock
_DETAIL_SHARE = 1 / 4
"""Of the limit. No row is deleted while the detail takes more."""
_MOST_EXTRA_BYTES = 8 * 2**20
_LARGE_LIMIT_BYTES = 50_000_000
_ALLOWANCES = 1024
_BYTES_FOR_A_NAME = 32_768
"""The totals of what expired keep one more name apart for each such part of the limit."""
_MOST_NAMES = 500
_OF_EVENTS = "operators", "operator_facts"
"""The descriptions that only events need."""


class Cap:
    """A writer holds the folder's lock, makes room, and only then writes.

    Under a small limit it does so for each write. Under a large one it makes room for an allowance of bytes,
    which it then writes without the lock, and so no file is deleted that a live writer still uses.
    The lock keeps an upper bound on the whole folder's size, so that the folder need seldom be listed.
    """

    def __init__(
        self, folder: LogFolder, lock: FolderLock, writer: str, max_total_bytes: int, group: str | None
    ) -> None:
        assert folder.local
        self._folder, self._root, self._lock, self._writer = folder, folder.local, lock, writer
        self._group_mark = f"-{group}-" if group else ""
        """What the name of each file holds that the limit covers."""
        self._room_bytes = max_total_bytes - _SPARE_BYTES
        is_large = max_total_bytes >= _LARGE_LIMIT_BYTES
        self._allowance_bytes = max_total_bytes // _ALLOWANCES if is_large else 0
        self._allowed_bytes = 0
        self._live_writers = 1
        self._must_measure = True
        self.expired_segments = 0
        self.is_exceeded = False
        """Whether the newest rows and their descriptions alone did not fit."""

    @property
    def segment_bytes(self) -> int:
        """For all of a writer's open segments, so that all writers' are a small part of the folder."""
        return max(1, self._room_bytes // (SEGMENTS_UNDER_CAP * self._live_writers))

    def turn(self) -> AbstractContextManager[None]:
        """Return what a writer must hold while it writes."""
        return nullcontext() if self._allowance_bytes else self._lock.held()

    def distrust_size(self) -> None:
        """Measure the folder when room is next made, since other limits' writers do not report theirs."""
        self._must_measure = True
        if not self._group_mark:
            self._allowed_bytes = 0

    def make_room(self, size_bytes: int, segment: str) -> None:
        """Delete files until that much more fits. `segment` names the file that it is for."""
        if size_bytes <= self._allowed_bytes:
            self._allowed_bytes -= size_bytes
            return
        wanted_bytes = size_bytes + self._allowance_bytes
        with self._lock.held():
            used_bytes = None if self._must_measure or self._group_mark else self._lock.read_number()
            if used_bytes is None or used_bytes + wanted_bytes > self._room_bytes:
                used_bytes = self._shrink_to(self._room_bytes - wanted_bytes, segment)
            if not self._group_mark:
                self._lock.write_number(used_bytes + wanted_bytes)
        self._allowed_bytes, self._must_measure = self._allowance_bytes, False

    def _shrink_to(self, most_bytes: int, segment: str) -> int:
        """Return how much is in use afterwards. The record of what expired may grow, so it measures again."""
        while True:
            files = self._list()
            live = {file.writer for file in files if file.name.endswith(LIVE_SUFFIX)}
            self._live_writers = max(1, len(live))
            # Each of the others may be in the middle of a write, and have its allowance left.
            promised_bytes = 2 * self._allowance_bytes * len(live - {self._writer})
            used_bytes = sum(file.size_bytes for file in files) + promised_bytes
            if used_bytes <= most_bytes:
                return used_bytes
            extra_bytes = min(self._room_bytes // 16, _MOST_EXTRA_BYTES)  # so that this is not due again soon
            doomed = self._doomed(files, used_bytes - most_bytes + max(0, extra_bytes), segment, live)
            if not doomed:
                self.is_exceeded |= segment.startswith(f"_{self._writer}-")
                return used_bytes
            self._delete(doomed, files, live)

    def _list(self) -> list[LogFile]:
        """Return every file that the limit covers, oldest first."""
        files = []
        for parent, _, names in os.walk(self._root):
            table = os.path.relpath(parent, self._root)
            for name in (name for name in names if self._group_mark in name):
                with suppress(FileNotFoundError):
                    status = os.lstat(f"{parent}/{name}")
                    files.append(LogFile(self._folder, table, name, status.st_size, status.st_mtime_ns))
        return sorted(files, key=_by_age)

    def _doomed(self, files: list[LogFile], wanted_bytes: int, segment: str, live: set[str]) -> list[LogFile]:
        """Choose files that free that much. A description goes with the last segment that needs it."""
        at_work = {self._writer, *(live if self._allowance_bytes else ())}
        descriptions: dict[str, list[LogFile]] = defaultdict(list)
        for file in files:
            if _is_description(file) and file.writer not in at_work:
                descriptions[file.writer].append(file)
        segments = [file for file in files if _is_segment(file)]
        kept = Counter(file.writer for file in segments)
        kept_events = Counter(file.writer for file in _of("events", segments))
        spared = {f for f in segments if f.name == segment or (f.writer in at_work and f.is_open)}
        for table in "events", "calls":  # so that a limit too small for anything still leaves the newest
            spared.update(_of(table, segments)[-1:])
        without_segments = [own[-1] for writer, own in descriptions.items() if not kept[writer]]
        doomed: list[LogFile] = []
        for file in self._in_order_of_expiry(sorted([*segments, *without_segments], key=_by_age)):
            if wanted_bytes > 0 and file not in spared:
                kept[file.writer] -= 1
                kept_events[file.writer] -= file.table == "events"
                own = descriptions[file.writer]
                needed = [f for f in own if (kept_events if f.table in _OF_EVENTS else kept)[file.writer] > 0]
                going = [file] * _is_segment(file) + [f for f in own if f not in needed]
                descriptions[file.writer] = needed
                doomed += going
                wanted_bytes -= sum(each.size_bytes for each in going)
        return doomed

    def _in_order_of_expiry(self, files: list[LogFile]) -> list[LogFile]:
        """Old detail goes first, until little is left. Then it counts as twice as old as the rows."""
        detail = {file for file in files if _is_segment(file) and file.table not in ROW_TABLES}
        excess_bytes = sum(file.size_bytes for file in detail) - _DETAIL_SHARE * self._room_bytes
        first, others = list[LogFile](), list[LogFile]()
        for file in files:
            is_first = file in detail and excess_bytes > 0
            (first if is_first else others).append(file)
            excess_bytes -= file.size_bytes * is_first

        def lateness(file: LogFile) -> tuple[int, bool]:
            age_ns = files[-1].modified_ns - file.modified_ns
            return (-2 * age_ns, False) if file in detail else (-age_ns, True)

        return first + sorted(others, key=lateness)

    def _delete(self, doomed: list[LogFile], files: list[LogFile], live: set[str]) -> None:
        """Delete the files, and add them to the record of what expired."""
        records = _of("expired", files)[:1]
        stem = records[0].stem if records else self._writer
        totals = [each for each in _of("expired_totals", files) if each.stem == stem]
        expired = Expired.stored(records, totals, ignore_damage)
        rows = [file for file in doomed if file.table in ROW_TABLES]
        catalog, writers = Catalog(), {file.writer for file in rows}
        for table in "sources", "models":
            described = [each for each in _of(table, files) if each.stem in writers]
            catalog.merge(table, read_rows(described, DESCRIPTIONS[table], ignore_damage))
        expired.add_events(_of("events", doomed))
        expired.add_calls(_of("calls", doomed), catalog)
        expired.add_requests(_of("requests", doomed), catalog)
        # A live writer writes its own count of losses again.
        expired.add_losses([each for each in _of("drops", doomed) if each.stem not in live])
        expired.keep_names(min(max(2, self._room_bytes // _BYTES_FOR_A_NAME), _MOST_NAMES))
        expired.segments += (segments := sum(_is_segment(file) for file in doomed))
        expired.until_ns = max(expired.until_ns, *(file.modified_ns for file in doomed))
        expired.rows_until_ns = max([expired.rows_until_ns, *(file.modified_ns for file in rows)])
        self.expired_segments += segments
        for file in doomed:
            file.delete()
        expired.store(self._folder, stem)


def _by_age(file: LogFile) -> tuple[int, str, str]:
    return file.modified_ns, file.stem, file.table


def _of(table: str, files: list[LogFile]) -> list[LogFile]:
    return [file for file in files if file.table == table and file.has_rows]


def _is_segment(file: LogFile) -> bool:
    return file.table in SEGMENTED and file.has_rows


def _is_description(file: LogFile) -> bool:
    is_table = file.table in DESCRIPTIONS or file.table in earlier_releases.COUNT_TABLES
    return file.has_rows if is_table else file.name.endswith(DEAD_SUFFIX)
