"""Writes a minmax.bin and its companion: run by run as MinMaxSink, or a whole recording at once."""

from __future__ import annotations

import itertools
import os
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from instrument import Extremes, ModelInfo, TensorGroup, TensorInfo, TensorKey, UsageError
from sinks.delivery.queue import Losses, OnFull, Output, QueuedSink
from sinks.delivery.resources import OwnFile
from sinks.files import (
    FormatError,
    OutputExistsError,
    StrPath,
    local_path,
    open_for_writing,
    refuse_existing,
    write_all,
)
from sinks.minmax import reader
from sinks.minmax.reader import RECORD, RUN_HEADER

__all__ = ["RangesDraft"]

_COPY_BYTES = 2**20

Layout = tuple[tuple[ModelInfo | None, TensorGroup], ...]


def position_of(model: ModelInfo | None) -> int:
    return int(model.properties.get("position", 0)) if model else 0


@dataclass
class _Stretch:
    """Consecutive runs that published the same tensors."""

    layout: Layout
    bounds: array[float]
    runs: int
    excluded: dict[int, list[tuple[int, tuple[int, int, int]]]]
    """Maps a run to (column, counts) for each tensor that had values excluded."""


class ExtremesBatch:
    def __init__(self, records: list[Sequence[Extremes]]) -> None:
        self._stretches: list[_Stretch] = []
        for record in records:
            layout = tuple([(part.model, part.group) for part in record])
            if not self._stretches or self._stretches[-1].layout != layout:
                self._stretches.append(_Stretch(layout, array("f"), 0, {}))
            stretch, column = self._stretches[-1], 0
            for part in record:
                stretch.bounds.fromlist(part.bounds)
                for tensor, counts in part.excluded.items():
                    stretch.excluded.setdefault(stretch.runs, []).append((column + tensor, counts))
                column += len(part.group.tensors)
            stretch.runs += 1

    def tensors(self) -> Iterator[tuple[ModelInfo | None, TensorKey, str]]:
        for model, group in {part: None for stretch in self._stretches for part in stretch.layout}:
            for info in group.tensors:
                if info.phase == "forward":
                    key = TensorKey(position_of(model), info.subgraph, info.index, info.position)
                    yield model, key, info.name

    def encode(self, first_run: int) -> tuple[bytes, list[dict[str, Any]]]:
        """Return the runs' bytes, and a companion line for each run with further outputs or exclusions."""
        pieces, notes = [], []
        for stretch in self._stretches:
            keys, columns, bounds = _merged(stretch)
            is_main, is_input = keys[:, 3] <= 0, keys[:, 3] == TensorInfo.INPUT
            records = np.empty(bounds.shape[:2], RECORD)
            fields = *keys.T[:3], bounds[..., 0], bounds[..., 1]
            for name, values in zip(RECORD.names or (), fields, strict=True):
                records[name] = values
            is_there = ~np.isnan(bounds[..., 0])
            is_alike = (is_there == is_there[0]).all()
            for rows in [slice(None)] if is_alike else [slice(run, run + 1) for run in range(stretch.runs)]:
                kept = is_main & is_there[rows][0]
                counts = RUN_HEADER.pack((kept & ~is_input).sum(), (kept & is_input).sum())
                body = np.ascontiguousarray(records[rows][:, kept]).view(np.uint8)
                headers = np.tile(np.frombuffer(counts, np.uint8), (len(body), 1))
                pieces.append(np.hstack([headers, body]).tobytes())
            is_further = is_there & ~is_main
            for run in sorted({*np.flatnonzero(is_further.any(axis=1)).tolist(), *stretch.excluded}):
                present = np.flatnonzero(is_further[run])
                further = [keys[i].tolist() + bounds[run, i].tolist() for i in present]
                excluded = [[*columns[i], *n] for i, n in stretch.excluded.get(run, ()) if i in columns]
                notes.append({"run": first_run + run, "further": further, "excluded": excluded})
            first_run += stretch.runs
        return b"".join(pieces), notes


def _merged(stretch: _Stretch) -> tuple[NDArray[Any], dict[int, TensorKey], NDArray[Any]]:
    """Return the distinct keys (operators first), each column's key, and the bounds as [run, key, 2].

    A loop's body comes many times in a run. Gradients are no part of the model, and are left out.
    """
    infos = [(position_of(model), info) for model, group in stretch.layout for info in group.tensors]
    columns = {
        column: TensorKey(position, info.subgraph, info.index, info.position)
        for column, (position, info) in enumerate(infos)
        if info.phase == "forward"
    }
    order = sorted(
        columns, key=lambda column: (columns[column].position == TensorInfo.INPUT, columns[column])
    )
    starts = [i for i, column in enumerate(order) if not i or columns[column] != columns[order[i - 1]]]
    bounds = np.frombuffer(stretch.bounds, np.float32).reshape(stretch.runs, -1, 2)[:, order]
    if len(starts) < len(order):
        lows, highs = np.fmin.reduceat(bounds[..., 0], starts, 1), np.fmax.reduceat(bounds[..., 1], starts, 1)
        bounds = np.stack([lows, highs], axis=-1)
    return np.array([columns[order[i]] for i in starts], np.int64).reshape(-1, 4), columns, bounds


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
                reader.claim_model(self._hashes, position_of(part.model), part.model.hash, self.path)
                self._last_model = part.model
        self._put(parts, 1, tensors)

    def _open(self, *, is_child: bool) -> _RangesOutput:
        output = _RangesOutput(self.path)
        if not is_child:
            with output.caught_up():
                self._hashes.update(output.hashes)
        return output


class RangesDraft:
    """A recording that reaches `out` only once it is finished. As a context manager it cleans up on exit.

    `hashes` are those of its models, by position. What it could not be installed over is refused at once.
    """

    def __init__(self, out: StrPath, hashes: Mapping[int, str], *, append: bool) -> None:
        refuse_existing(out, overwrite=True)
        self._out, self._append = Path(out), append
        if self._out.suffix.lower() == ".json":
            raise UsageError(f"{out} would not be JSON; give another name, and this one to --export-json")
        is_special = self._out.exists() and not self._out.is_file()
        if is_special or (self.has_predecessor and not reader.is_minmax(self._out)):
            raise OutputExistsError(f"{out} is not a minmax.bin file; give another name")
        if append and self.has_predecessor:
            earlier = reader.read_ranges(out)
            if earlier.runs and not earlier.hashes:
                raise FormatError(f"{out} does not say which model it is of, so nothing can be added to it")
            for position, hash in hashes.items():
                reader.claim_model(earlier.hashes, position, hash, self._out)
        self._out.parent.mkdir(parents=True, exist_ok=True)
        self._folder = tempfile.TemporaryDirectory(".draft", "_", self._out.parent)
        self.path = Path(self._folder.name, self._out.name)

    def __enter__(self) -> RangesDraft:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._folder.cleanup()

    @property
    def has_predecessor(self) -> bool:
        return self._out.exists() and self._out.stat().st_size > 0

    def install(self) -> Path | None:
        """Add the runs to `out`, or else take its place. Return the new name of what was there."""
        out, aside = self._out, None
        if self._append:
            _RangesOutput(out).append_file(self.path)
            return None
        with _lock_of(out):
            if self.has_predecessor:
                names = (out.with_name(f"{out.name}.old{number}") for number in itertools.count(1))
                aside = next(name for name in names if not name.exists())
                out.rename(aside)
                _move_companion(out, aside)
            # In this order, no kill leaves one recording's runs with the other's companion.
            _move_companion(self.path, out)
            self.path.replace(out)
        return aside


def _move_companion(source: Path, target: Path) -> None:
    reader.companion_of(target).unlink(missing_ok=True)
    if reader.companion_of(source).exists():
        reader.companion_of(source).rename(reader.companion_of(target))


def _lock_of(path: Path) -> AbstractContextManager[Any]:
    return FileLock(path.with_name(f".{path.name}.lock"))


class _RangesOutput(Output):
    batch_rows = 65_536  # a write takes milliseconds of Python, however few its runs
    _runs: int
    _end: int
    _was_deleted: bool

    def __init__(self, path: Path) -> None:
        self._path = path
        self._companion = reader.companion_of(path)
        self._start_over(None)

    def write(self, records: list[Sequence[Extremes]]) -> None:
        batch = ExtremesBatch(records)
        with self.caught_up() as (own, file):
            runs, notes = batch.encode(self._runs)
            checksums = [[self._end, self._end + len(runs), zlib.crc32(runs)]]
            last = {
                "run": self._runs + len(records) - 1,
                "further": [],
                "excluded": [],
                "checksums": checksums,
            }
            self._append(own, file, [*self._descriptions(batch), *notes, last], [runs], len(records))

    def append_file(self, source: Path) -> None:
        """Add all the runs of another recording, or none."""
        with self.caught_up() as (own, file), source.open("rb") as given:
            lines = [line for line, _ in reader.walk_companion(source)]
            for line in lines:
                if "model" in line:
                    reader.claim_model(self.hashes, line["model"], line["hash"], self._path)
                else:
                    line["run"] += self._runs
                for checksum in line.get("checksums", ()):
                    checksum[:2] = (offset + self._end - reader.HEADER.size for offset in checksum[:2])
            *_, count = reader.HEADER.unpack(given.read(reader.HEADER.size))
            self._append(own, file, lines, iter(lambda: given.read(_COPY_BYTES), b""), count)

    def _append(
        self, own: OwnFile, file: BinaryIO, lines: list[dict[str, Any]], pieces: Iterable[bytes], runs: int
    ) -> None:
        if lines:  # first, so that no run is ever there without them
            with open_for_writing(self._companion, os.O_WRONLY | os.O_APPEND) as companion:
                write_all(companion, b"".join(map(reader.companion_line, lines)))
        end = self._end
        try:
            file.seek(end)
            for piece in pieces:
                write_all(own, piece)
                end += len(piece)
            file.seek(0)
            file.write(reader.header(self._runs + runs))
        except (OSError, KeyboardInterrupt):
            file.truncate(self._end)
            raise
        self._runs, self._end = self._runs + runs, end

    def tend(self, losses: Losses) -> None:
        if self._was_deleted:
            self._was_deleted = False
            raise FileNotFoundError("it was deleted, with the runs written so far; starting it again")

    @contextmanager
    def caught_up(self) -> Iterator[tuple[OwnFile, BinaryIO]]:
        """Lock and open the file, take in what others appended, and cut off any run that a kill tore."""
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock_of(path), open_for_writing(path, os.O_RDWR) as own:
            file = os.fdopen(own.fileno(), "r+b", buffering=0, closefd=False)
            status = os.fstat(file.fileno())
            if status.st_ino != self._inode or status.st_size < self._end:
                self._start_over(status.st_ino, was_deleted=self._runs > 0)
            if not status.st_size:
                self._companion.unlink(missing_ok=True)  # it spoke of a file that is gone
                file.write(reader.header(0))
            for end, _, _ in reader.walk_runs(file, path, runs=self._runs, offset=self._end):
                self._runs, self._end = self._runs + 1, end
            self._read_companion()
            if status.st_size > self._end:
                file.truncate(self._end)
            yield own, file

    def _start_over(self, inode: int | None, *, was_deleted: bool = False) -> None:
        self._inode, self._was_deleted = inode, was_deleted
        self._runs, self._end, self._companion_end = 0, reader.HEADER.size, 0
        self._named: set[tuple[int, ...]] = set()
        self.hashes: dict[int, str] = {}

    def _read_companion(self) -> None:
        companion = self._companion
        try:
            for entry, end in reader.walk_companion(self._path, self._companion_end):
                if entry.get("run", -1) >= self._runs:
                    break
                if "model" in entry:
                    reader.claim_model(self.hashes, entry["model"], entry["hash"], self._path)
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
            reader.claim_model(self.hashes, key.model, hash, self._path)
            if key not in self._named:
                line = {"version": reader.COMPANION_VERSION, "model": key.model, "hash": hash, "tensors": {}}
                if self._runs and not self._named:  # their companion is lost, or onert wrote them
                    line["unknown_runs"] = self._runs
                models.setdefault(key.model, line)["tensors"][key] = [*key[1:], name]
        return [{**line, "tensors": list(line["tensors"].values())} for line in models.values()]
