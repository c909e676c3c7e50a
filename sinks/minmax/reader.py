"""Reads a minmax.bin, ours or onert's, and its companion into ranges. docs/ranges.md describes both."""

from __future__ import annotations

import codecs
import json
import math
import os
import struct
import tempfile
import weakref
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from instrument import Extremes, TensorInfo, TensorKey
from sinks.files import FormatError, StrPath
from sinks.minmax.recording import Exclusion, Recording, from_json

_MAX_HELD_BYTES = 2**20
_PIECE_BYTES = 2**18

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


def read_ranges(paths: StrPath | Iterable[StrPath]) -> Recording:
    """Read a minmax.bin and its companion, or exported JSON, or several files of one model together."""
    recording, parts, is_model_known = Recording(), Columns(), True
    files = list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    for path in files:
        own, has_model = _read_json(path, parts) if _is_json(path) else _read_minmax(path, parts)
        for position, hash in own.hashes.items():
            claim_model(recording.hashes, position, hash, path)
        recording.names |= own.names
        recording.exclusions += [each._replace(run=recording.runs + each.run) for each in own.exclusions]
        recording.runs += own.runs
        recording._exported_ranges = {} if files[1:] else own._exported_ranges
        is_model_known &= has_model or not own.runs
    if not is_model_known:  # or one file would vouch for the others
        recording.hashes.clear()
    recording.extremes = parts.finished()
    return recording


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(HEADER.size).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _read_json(path: Path, parts: Columns) -> tuple[Recording, bool]:
    try:
        recording = from_json(path.read_bytes())
    except ValueError as error:
        raise FormatError(f"cannot read the ranges in {path}: {error}") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error!r}") from error
    for key, rows in recording.extremes.items():
        parts.append(key, rows)
    return recording, bool(recording.hashes)


def _read_minmax(path: Path, parts: Columns) -> tuple[Recording, bool]:
    """Add its extremes to `parts`. Return the rest of it, and whether the model of every run is known.

    It is read a few runs at a time, so that a long recording needs no more memory than a short one.
    """
    recording, packed, counts = Recording(), bytearray(), list[tuple[int, int]]()
    with path.open("rb") as file:
        for end, operators, inputs in walk_runs(file, path):
            packed += file.read(end - file.tell())
            counts.append((operators, inputs))
            if len(packed) >= _PIECE_BYTES:
                _add_runs(path, packed, counts, recording, parts)
                packed, counts = bytearray(), []
        _add_runs(path, packed, counts, recording, parts)
        try:
            return recording, _read_companion(file, path, recording, parts)
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"{companion_of(path)} is damaged: {error!r}") from error


def _add_runs(
    path: Path, packed: bytearray, runs: list[tuple[int, int]], recording: Recording, parts: Columns
) -> None:
    """`packed` has the records of some runs, and `runs` the operator and input count of each."""
    operators, inputs = np.array(runs, np.int64).reshape(-1, 2).T
    records = np.frombuffer(packed, RECORD)
    run = np.repeat(np.arange(len(runs)), operators + inputs) + recording.runs
    recording.runs += len(runs)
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


def _read_companion(file: BinaryIO, path: Path, recording: Recording, parts: Columns) -> bool:
    """Return whether it says of which model every run is."""
    descriptions = []
    for entry, _ in walk_companion(path):
        if "model" in entry:
            descriptions.append(entry["hash"] and not entry.get("unknown_runs"))
            claim_model(recording.hashes, int(entry["model"]), entry["hash"], path)
            for *key, name in entry["tensors"]:
                recording.names[TensorKey(int(entry["model"]), *map(int, key))] = str(name)
        elif entry["run"] < recording.runs:
            for start, end, checksum in entry.get("checksums", ()):
                file.seek(start)
                if zlib.crc32(file.read(end - start)) != checksum:
                    raise FormatError(f"{path} is damaged: the runs up to {entry['run']} fail their checksum")
            for *key, low, high in entry["further"]:
                if not Extremes.MASK_BELOW < low <= high < math.inf:
                    raise ValueError(f"{low} to {high} is no range")
                parts.append(TensorKey(*map(int, key)), np.array([[low, high]], np.float32))
            for *key, nans, infinities, masks in entry["excluded"]:
                counts = int(nans), int(infinities), int(masks)
                recording.exclusions.append(Exclusion(TensorKey(*key), int(entry["run"]), *counts))
    return bool(descriptions) and all(descriptions)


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
    """Yield each whole run's end, operator count and input count, resuming after `runs` at `offset`.

    The file then stands at the run's records. The count in the header is written last. So a kill may leave
    more runs than it says, and a torn one after them, but never fewer.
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
            yield end, operators, inputs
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
            if "crc32" in entry and entry.pop("crc32") != _checksum_of(entry):
                raise FormatError(f"{companion} is damaged: a line fails its checksum")
            yield entry, offset


def companion_line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry | {"crc32": _checksum_of(entry)}).encode() + b"\n"


def _checksum_of(entry: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entry).encode())


def claim_model(hashes: dict[int, str], position: int, hash: str, path: Path) -> None:
    """Record which model is at a position in the package. Raise FormatError if another one was."""
    if hash and hashes.setdefault(position, hash) != hash:
        raise FormatError(f"{path} has ranges of another model; keep each model's in files of their own")
