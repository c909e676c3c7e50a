"""The small keyed tables by which a log describes itself."""

from __future__ import annotations

import functools
import importlib.metadata
from contextlib import suppress
from typing import Any

import pyarrow as pa

from instrument import ModelInfo, OperatorInfo, Source
from sinks.arrow.schema import AMOUNTS, DESCRIPTIONS, KEY_COLUMNS, as_int64, from_rows
from sinks.delivery.queue import Losses
from sinks.text import as_json, as_text

Row = dict[str, Any]
Key = tuple[Any, ...]


class Catalog:
    """For each table, its rows by key. A writer fills one from events, and a reader from files."""

    def __init__(self) -> None:
        self.tables: dict[str, dict[Key, Row]] = {name: {} for name in DESCRIPTIONS}
        self.changed: set[str] = set()

    def row(self, table: str, *key: object) -> Row:
        """Empty if the log does not describe it."""
        return self.tables[table].get(key, {})

    def as_arrow(self, table: str) -> pa.RecordBatch:
        return from_rows(self.tables[table].values(), DESCRIPTIONS[table])

    def merge(self, table: str, rows: list[Row]) -> None:
        """Take in another writer's rows. Counts add up; elsewhere the first row of a key stays."""
        key_columns = DESCRIPTIONS[table].names[: KEY_COLUMNS[table]]
        for row in rows:
            known = self.tables[table].setdefault(tuple(row[column] for column in key_columns), row)
            if "count" in row and known is not row:
                known["count"] += row["count"]
            elif "varying" in row and known != row:
                # One bus was logged twice, and nothing says which writer's first amounts an event refers to.
                unknown = {name: 0 for name in AMOUNTS if known[name] != row[name]}
                known |= {**unknown, "varying": sorted({*known["varying"], *row["varying"], *unknown})}

    def note_source(self, source: Source, model: ModelInfo | None) -> tuple[str, int | None]:
        """Return the values by which a row refers to the two."""
        if not self.row("sources", source.id):
            host = as_text(source.host)
            self._put("sources", source.id, host, source.pid, source.wall_ns, source.clock_ns, _version())
        if model and not self.row("models", source.id, model.index):
            texts = as_text(model.name), as_text(model.hash), as_json(model.properties)
            self._put("models", source.id, model.index, *texts)
        return source.id, model.index if model else None

    def note_operator(self, key: Key, operator: OperatorInfo) -> Row:
        """Returns what differs from the first description under this key, such as new shapes."""
        described = {
            "name": as_text(operator.name),
            "input_shapes": [list(map(int, shape)) for shape in operator.input_shapes],
            "output_shapes": [list(map(int, shape)) for shape in operator.output_shapes],
            "covers": list(map(as_text, operator.covers)),
        }
        is_new = not self.row("operators", *key)
        first = self.row("operators", *key) or self._put("operators", *key, *described.values())
        differences = {column: value for column, value in described.items() if first[column] != value}
        return differences | self._note_facts(key, operator, is_new=is_new)

    def _note_facts(self, key: Key, operator: OperatorInfo, *, is_new: bool) -> Row:
        """Returns the amounts that differ from the first ones, and notes that they vary."""
        amounts = {name: as_int64(getattr(operator, name)) for name in AMOUNTS}
        if not (first := self.row("operator_facts", *key)):
            if not (operator.layer or operator.dtype or any(amounts.values())):
                return {}
            texts = list(map(as_text, operator.layer)), as_text(operator.dtype)
            first = self._put("operator_facts", *key, *texts, *(n * is_new for n in amounts.values()), [])
        differences = {name: amount for name, amount in amounts.items() if first[name] != amount}
        if newly_varying := [name for name in differences if name not in first["varying"]]:
            first["varying"] += newly_varying
            self.changed.add("operator_facts")
        return differences

    def note_losses(self, writer: str, losses: Losses, expired_segments: int) -> None:
        values = writer, losses.runs, expired_segments, losses.calls, losses.requests, losses.loads
        if tuple(self.row("drops", writer).values()) != values:
            self._put("drops", *values)

    def forget(self, sources: set[str]) -> None:
        for table, rows in self.tables.items():
            for key in [key for key in rows if key[0] in sources]:
                del rows[key]
                self.changed.add(table)

    def wall_offset_ns(self, source: str) -> int:
        """Add it to an event's `start_ns` to get nanoseconds since the epoch. 0 for an undescribed source."""
        row = self.row("sources", source)
        return int(row["wall_ns"] - row["clock_ns"]) if row else 0

    def _put(self, table: str, *values: object) -> Row:
        row = dict(zip(DESCRIPTIONS[table].names, values, strict=True))
        self.tables[table][values[: KEY_COLUMNS[table]]] = row
        self.changed.add(table)
        return row


@functools.cache
def _version() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("optap")
    return ""
