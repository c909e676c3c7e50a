"""Reads a minmax.bin, ours or onert's, and its companion into ranges. docs/ranges.md describes both."""

from __future__ import annotations

import codecs
import json
import math
import os
import struct
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument import Extremes, TensorInfo, TensorKey, UsageError
from sinks.files import FormatError, StrPath, written_atomically
from sinks.minmax import exchange

_MAX_HELD_BYTES = 2**20


RULES = ("percentile", "absolute", "moving-average")

_PERCENTILES = 1, 99
_PIECE_BYTES = 2**18
_AVERAGED_RUNS = 16
_AVERAGE_KEEPS = 0.9


HEADER = struct.Struct("<4sII")
RUN_HEADER = struct.Struct("<II")
RECORD = np.dtype([("model", "<u4"), ("subgraph", "<u4"), ("index", "<u4"), ("min", "<f4"), ("max", "<f4")])

COMPANION_VERSION = 1
MAX_RECORDS_PER_RUN = 2**24

_MAGIC, _VERSION = b"DMMO", 1


class Columns(Mapping[TensorKey, NDArray[np.float32]]):
    """For each tensor, a row of min and max for each run. Any thread may read it once it is `finished`."""

    def __init__(self) -> None:
        self._held: dict[TensorKey, bytearray] = defaultdict(bytearray)
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._pieces: dict[TensorKey, array[int]] = {}
        """The offset and size in bytes of each of a tensor's pieces in the file."""

    def append(self, key: TensorKey, rows: NDArray[np.float32]) -> None:
        self._held[key] += rows.astype(np.float32).tobytes()
        self._held_bytes += rows.nbytes
        if self._held_bytes > _MAX_HELD_BYTES:
            self._spill()

    def finished(self) -> Mapping[TensorKey, NDArray[np.float32]]:
        """Return the columns, in the order of their keys."""
        if self._file is None:
            return {key: _as_rows(self._held[key]) for key in sorted(self._held)}
        self._spill()
        self._pieces = dict(sorted(self._pieces.items()))
        return self

    def __getitem__(self, key: TensorKey) -> NDArray[np.float32]:
        assert self._file is not None
        pieces, content = self._pieces[key], bytearray()
        for offset, size_bytes in zip(pieces[::2], pieces[1::2], strict=True):
            content += os.pread(self._file.fileno(), size_bytes, offset)
        return _as_rows(content)

    def __iter__(self) -> Iterator[TensorKey]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)  # another process cannot open a file that has no name

    def _spill(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="optap-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        for key, content in self._held.items():
            self._pieces.setdefault(key, array("q")).extend((self._file.tell(), len(content)))
            self._file.write(content)
        self._file.flush()
        self._held.clear()
        self._held_bytes = 0


def _as_rows(content: bytearray) -> NDArray[np.float32]:
    return np.frombuffer(content, np.float32).reshape(-1, 2)


class Exclusion(NamedTuple):
    """How many of one tensor's values in one run were kept out of its range."""

    key: TensorKey
    run: int
    nans: int
    infinities: int
    masks: int


@dataclass
class Recording:
    runs: int = 0
    hashes: dict[int, str] = field(default_factory=dict)
    """Each model's hash by its position in the package. It is empty unless that is known of every run."""
    names: dict[TensorKey, str] = field(default_factory=dict)
    extremes: Mapping[TensorKey, NDArray[np.float32]] = field(default_factory=dict)
    """For each tensor, a row of min and max for each run that gave it a value."""
    exclusions: list[Exclusion] = field(default_factory=list)
    _exported_ranges: dict[str, dict[TensorKey, tuple[float, float]]] = field(
        default_factory=dict, repr=False
    )
    """By each rule, if this was read from one JSON file, which may have only some of the runs."""

    def ranges(
        self, rule: str = "percentile", *, percentiles: tuple[float, float] = _PERCENTILES
    ) -> dict[TensorKey, tuple[float, float]]:
        """Return each tensor's (low, high) by one of `RULES`. Only the moving average depends on order."""
        rule = _checked_rule(rule)
        if not 0 <= percentiles[0] <= percentiles[1] <= 100:
            raise UsageError(f"percentiles must rise from 0 to 100, unlike {percentiles}")
        if rule in self._exported_ranges and tuple(percentiles) == _PERCENTILES:
            return dict(self._exported_ranges[rule])
        low, high = (0, 100) if rule == "absolute" else percentiles
        ranges = {}
        for key, rows in self.extremes.items():
            minima, maxima = rows.astype(np.float64).T
            if rule == "moving-average":
                ranges[key] = -_moving_maximum(-minima), _moving_maximum(maxima)
            else:
                ranges[key] = float(np.percentile(minima, low)), float(np.percentile(maxima, high))
        return ranges

    def export_json(self, path: StrPath, rule: str = "percentile", *, overwrite: bool = False) -> None:
        """Write the ranges by tensor name, in one file that optap, litert-quantizer and onnxruntime load."""
        rule, names = _checked_rule(rule), {self.names.get(key) for key in self.extremes}
        if None in names or len(names) < len(self.extremes):
            raise UsageError(
                "these tensors lack names of their own; give the ranges to `optap quantize` instead"
            )
        exclusions = [[*key, *numbers] for key, *numbers in self.exclusions]
        ranges = {each: self.ranges(each) for each in RULES}
        exported = exchange.Exported(self.runs, self.hashes, self.names, self.extremes, exclusions, ranges)
        with written_atomically(path, overwrite=overwrite) as draft:
            draft.write_text(exchange.encode(exported, rule), encoding="utf-8")


def _checked_rule(rule: str) -> str:
    rule = rule.lower().replace("_", "-")
    if rule not in RULES:
        raise UsageError(f"there is no rule {rule!r}; choose from {', '.join(RULES)}")
    return rule


def read_ranges(paths: StrPath | Iterable[StrPath]) -> Recording:
    """Read a minmax.bin and its companion, or exported JSON, or several files of one model together."""
    recording, parts, is_model_known = Recording(), Columns(), True
    files = list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    for path in files:
        if _is_json(path):
            exported = _read_json(path, recording, parts)
            runs, has_model = exported.runs, bool(exported.hashes)
            recording._exported_ranges = {} if files[1:] else exported.ranges
        else:
            runs, has_model = _read_minmax(path, recording, parts)
        recording.runs += runs
        is_model_known &= has_model or not runs
    if not is_model_known:  # or one file would vouch for the others
        recording.hashes.clear()
    recording.extremes = parts.finished()
    return recording


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(HEADER.size).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _read_json(path: Path, recording: Recording, parts: Columns) -> exchange.Exported:
    try:
        exported = exchange.decode(path.read_bytes())
    except ValueError as error:
        raise FormatError(f"cannot read the ranges in {path}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error!r}") from error
    for position, hash in exported.hashes.items():
        claim_model(recording.hashes, position, hash, path)
    recording.names.update(exported.names)
    for key, rows in exported.extremes.items():
        parts.append(key, rows)
    for *place, run, nans, infinities, masks in exported.exclusions:
        exclusion = Exclusion(TensorKey(*place), recording.runs + run, nans, infinities, masks)
        recording.exclusions.append(exclusion)
    return exported


def _read_minmax(path: Path, recording: Recording, parts: Columns) -> tuple[int, bool]:
    """Return the number of runs, and whether their model is known."""
    runs = _read_runs(path, recording, parts)
    try:
        return runs, _read_companion(path, runs, recording, parts)
    except FormatError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{companion_of(path)} is damaged: {error!r}") from error


def _read_runs(path: Path, recording: Recording, parts: Columns) -> int:
    """Read a few runs at a time, so that a long recording needs no more memory than a short one."""
    runs, packed, counts = 0, bytearray(), list[tuple[int, int]]()
    with path.open("rb") as file:
        for offset, operators, inputs in walk_runs(file, path):
            file.seek(offset + RUN_HEADER.size)
            packed += file.read((operators + inputs) * RECORD.itemsize)
            counts.append((operators, inputs))
            if len(packed) >= _PIECE_BYTES:
                _add_runs(path, packed, counts, recording.runs + runs, recording, parts)
                runs, packed, counts = runs + len(counts), bytearray(), []
    _add_runs(path, packed, counts, recording.runs + runs, recording, parts)
    return runs + len(counts)


def _add_runs(
    path: Path,
    packed: bytearray,
    runs: list[tuple[int, int]],
    first_run: int,
    recording: Recording,
    parts: Columns,
) -> None:
    """`packed` has the records of some runs, and `runs` the operator and input count of each."""
    operators, inputs = np.array(runs, np.int64).reshape(-1, 2).T
    records = np.frombuffer(packed, RECORD)
    run = np.repeat(np.arange(len(runs)), operators + inputs) + first_run
    position = np.repeat(
        np.tile([0, TensorInfo.INPUT], len(runs)), np.stack([operators, inputs], axis=1).ravel()
    )
    keys = np.stack([records["model"], records["subgraph"], records["index"], position], axis=1)
    bounds = np.stack([records["min"], records["max"]], axis=1)
    if not (records["min"] <= records["max"]).all():
        raise FormatError(f"{path} is damaged: a minimum is NaN or above its maximum")
    # onert lets these in, and then the tensor's true extremes in that run are unknown.
    is_infinite, is_masked = np.isinf(bounds).any(axis=1), bounds[:, 0] <= Extremes.MASK_BELOW
    for i in np.flatnonzero(is_infinite | is_masked):
        counts = 0, int(is_infinite[i]), int(not is_infinite[i])
        recording.exclusions.append(Exclusion(TensorKey(*keys[i].tolist()), int(run[i]), *counts))
    keys, bounds = keys[~(is_infinite | is_masked)], bounds[~(is_infinite | is_masked)]
    order = np.lexsort(keys.T)
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1):
        if rows.size:
            parts.append(TensorKey(*keys[rows[0]].tolist()), bounds[rows])


def _read_companion(path: Path, runs: int, recording: Recording, parts: Columns) -> bool:
    """Return whether it says of which model every run is."""
    descriptions = []
    for entry, _ in walk_companion(path):
        if "model" in entry:
            descriptions.append(entry["hash"] and not entry.get("unknown_runs"))
            claim_model(recording.hashes, int(entry["model"]), entry["hash"], path)
            for *key, name in entry["tensors"]:
                recording.names[TensorKey(int(entry["model"]), *map(int, key))] = str(name)
        elif entry["run"] < runs:
            for *key, low, high in entry["further"]:
                if not Extremes.MASK_BELOW < low <= high < math.inf:
                    raise ValueError(f"{low} to {high} is no range")
                parts.append(TensorKey(*map(int, key)), np.array([[low, high]], np.float32))
            for *key, nans, infinities, masks in entry["excluded"]:
                run = recording.runs + entry["run"]
                counts = int(nans), int(infinities), int(masks)
                recording.exclusions.append(Exclusion(TensorKey(*key), run, *counts))
    return bool(descriptions) and all(descriptions)


def _moving_maximum(values: NDArray[Any]) -> float:
    average, *rest = np.maximum.reduceat(values, np.arange(0, len(values), _AVERAGED_RUNS))
    for value in rest:
        average = _AVERAGE_KEEPS * average + (1 - _AVERAGE_KEEPS) * value
    return float(average)


def is_minmax(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def header(runs: int) -> bytes:
    return HEADER.pack(_MAGIC, _VERSION, runs)


def companion_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.optap")


def walk_runs(
    file: BinaryIO, path: Path, *, runs: int = 0, offset: int = HEADER.size
) -> Iterator[tuple[int, int, int]]:
    """Yield each whole run's offset, operator count and input count, resuming after `runs` at `offset`.

    The count in the header is written last. So a kill may leave more runs than it says, and a torn one after
    them, but never fewer.
    """
    size_bytes = file.seek(0, 2)
    file.seek(0)
    magic, version, promised = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
    if magic != _MAGIC or size_bytes < HEADER.size:
        raise FormatError(f"{path} is not a minmax.bin file; give another name")
    if version != _VERSION:
        raise FormatError(f"{path} is minmax.bin version {version}, and optap reads {_VERSION}")
    is_torn = False
    while offset < size_bytes and not is_torn:
        file.seek(offset)
        operators, inputs = RUN_HEADER.unpack(file.read(RUN_HEADER.size).ljust(RUN_HEADER.size, b"\0"))
        end = offset + RUN_HEADER.size + (operators + inputs) * RECORD.itemsize
        if operators + inputs > MAX_RECORDS_PER_RUN:
            raise FormatError(f"{path} is damaged: run {runs} claims {operators + inputs:,} tensors")
        if not (is_torn := end > size_bytes):
            yield offset, operators, inputs
            runs, offset = runs + 1, end
    if runs < promised or (is_torn and not companion_of(path).exists()):
        raise FormatError(
            f"{path} is cut short or damaged: it has {runs:,} whole runs, and says {promised:,}"
        )


def walk_companion(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each whole companion line from `offset` on, parsed, with the offset of its end."""
    companion = companion_of(path)
    if not companion.exists():
        return
    with companion.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            if not line.strip():
                continue
            try:
                entry = json.loads(line)
                version = int(entry.get("version", 0))
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                raise FormatError(f"{companion} is damaged: {error}") from error
            if version > COMPANION_VERSION:
                raise FormatError(f"{companion} is in format version {version}; upgrade optap to read it")
            yield entry, offset


def claim_model(hashes: dict[int, str], position: int, hash: str, path: Path) -> None:
    """Record which model is at a position in the package. Raise FormatError if another one was."""
    if hash and hashes.setdefault(position, hash) != hash:
        raise FormatError(f"{path} has ranges of another model; keep each model's in files of their own")
