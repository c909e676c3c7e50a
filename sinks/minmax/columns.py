"""Sorts a recording's extremes by tensor. A long recording goes to a temporary file and not to memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from instrument import TensorKey

_MAX_HELD_BYTES = 2**20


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
