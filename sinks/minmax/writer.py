"""MinMaxSink: a recorder's runs, appended to a minmax.bin."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from instrument import Extremes, ModelInfo
from sinks.delivery.queue import OnFull, Output, QueuedSink
from sinks.errors import FormatError
from sinks.files import StrPath, local_path, open_for_writing, write_all
from sinks.minmax import layout
from sinks.minmax.batch import ExtremesBatch, position_of
from sinks.process.descriptors import OwnFile


class MinMaxSink(QueuedSink):
    """Appends to the file `path`, as other processes may too. A foreign or damaged file is refused.

    The queue holds `capacity` tensors' extremes. A run that does not fit, or that the disk refuses, is
    counted in `statistics` and logged at close; with `on_full="block"` a request waits for room.
    """

    def __init__(self, path: StrPath, *, capacity: int = 4_000_000, on_full: OnFull = "drop") -> None:
        self._hashes: dict[int, str] = {}
        self._last_model: ModelInfo | None = None
        self.path = local_path(path)
        super().__init__(str(self.path), capacity, on_full)

    def write_extremes(self, parts: Sequence[Extremes]) -> None:
        """Queue one run's extremes. Raise FormatError if the file holds another model's."""
        tensors = 0
        for part in parts:
            tensors += len(part.group.tensors)
            if part.model is not self._last_model and part.model:
                layout.claim_model(self._hashes, position_of(part.model), part.model.hash, self.path)
                self._last_model = part.model
        self._put(parts, 1, tensors)

    def _open(self, *, is_child: bool) -> _RangesOutput:
        output = _RangesOutput(self.path)
        if not is_child:
            with output.caught_up():
                self._hashes.update(output.hashes)
        return output


class _RangesOutput(Output[ExtremesBatch]):
    batch_rows = 65_536  # a write takes milliseconds of Python, however few its runs
    _runs: int
    _end: int
    _was_deleted: bool

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock_path = path.with_name(f".{path.name}.lock")
        self._companion = layout.companion_of(path)
        self._start_over(None)

    def new_batch(self) -> ExtremesBatch:
        return ExtremesBatch()

    def write(self, batch: ExtremesBatch) -> None:
        with self.caught_up() as (own, file):
            runs, notes = batch.encode(self._runs)
            lines = [*self._descriptions(batch), *notes]
            if lines:  # first, so that no run is ever there without them
                with open_for_writing(self._companion, os.O_WRONLY | os.O_APPEND) as companion:
                    write_all(companion, "".join(f"{json.dumps(line)}\n" for line in lines).encode())
            try:
                file.seek(self._end)
                write_all(own, runs)
                file.seek(0)
                file.write(layout.header(self._runs + batch.runs))
            except OSError:
                file.truncate(self._end)
                raise
            self._runs, self._end = self._runs + batch.runs, self._end + len(runs)

    def tend(self, dropped_runs: int) -> None:
        if self._was_deleted:
            self._was_deleted = False
            raise FileNotFoundError("it was deleted, with the runs written so far; starting it again")

    def finish(self) -> None:
        """Nothing stays open between two writes."""

    @contextmanager
    def caught_up(self) -> Iterator[tuple[OwnFile, BinaryIO]]:
        """Lock and open the file, take in what others appended, and cut off any run that a kill tore."""
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock_path)
        with lock, open_for_writing(path, os.O_RDWR) as own:
            file = os.fdopen(own.fileno(), "r+b", buffering=0, closefd=False)
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._end:
                self._start_over(status.st_ino, was_deleted=self._runs > 0)
            if not status.st_size:
                self._companion.unlink(missing_ok=True)  # it spoke of a file that is gone
                file.write(layout.header(0))
            runs, end = self._runs, self._end
            for offset, operators, inputs in layout.walk_runs(file, path, runs=runs, offset=end):
                runs += 1
                end = offset + layout.RUN_HEADER.size + (operators + inputs) * layout.RECORD.itemsize
            self._runs, self._end = runs, end
            self._read_companion()
            if status.st_size > end:
                file.truncate(end)
            yield own, file

    def _start_over(self, inode: int | None, *, was_deleted: bool = False) -> None:
        self._inode, self._was_deleted = inode, was_deleted
        self._runs, self._end, self._companion_end = 0, layout.HEADER.size, 0
        self._named: set[tuple[int, ...]] = set()
        self.hashes: dict[int, str] = {}

    def _read_companion(self) -> None:
        companion = self._companion
        try:
            for entry, end in layout.walk_companion(self._path, self._companion_end):
                if entry.get("run", -1) >= self._runs:
                    break
                if "model" in entry:
                    layout.claim_model(self.hashes, entry["model"], entry["hash"], self._path)
                    self._named.update((entry["model"], *tensor[:3]) for tensor in entry["tensors"])
                self._companion_end = end
        except (KeyError, TypeError) as error:
            raise FormatError(f"{companion} is damaged: {error!r}") from error
        if companion.exists() and companion.stat().st_size > self._companion_end:
            os.truncate(companion, self._companion_end)

    def _descriptions(self, batch: ExtremesBatch) -> list[dict[str, Any]]:
        models: dict[int, dict[str, Any]] = {}
        for model, key, name in batch.tensors():
            hash = model.hash if model else ""
            layout.claim_model(self.hashes, key.model, hash, self._path)
            if key not in self._named:
                line = {"version": layout.COMPANION_VERSION, "model": key.model, "hash": hash, "tensors": {}}
                models.setdefault(key.model, line)["tensors"][key] = [*key[1:], name]
        return [{**line, "tensors": list(line["tensors"].values())} for line in models.values()]
