"""The bytes of minmax.bin and the lines of its companion. docs/ranges.md describes both."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sinks.errors import FormatError

HEADER = struct.Struct("<4sII")
RUN_HEADER = struct.Struct("<II")
RECORD = np.dtype([("model", "<u4"), ("subgraph", "<u4"), ("index", "<u4"), ("min", "<f4"), ("max", "<f4")])

COMPANION_VERSION = 1
MAX_RECORDS_PER_RUN = 2**24

_MAGIC, _VERSION = b"DMMO", 1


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
