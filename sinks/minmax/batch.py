"""Encodes a recorder's extremes as minmax.bin runs and companion lines."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument import Extremes, ModelInfo, TensorGroup, TensorInfo, TensorKey
from sinks.delivery.queue import Batch
from sinks.minmax.layout import RECORD, RUN_HEADER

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


class ExtremesBatch(Batch):
    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []

    def fill(self, records: list[Sequence[Extremes]]) -> None:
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
