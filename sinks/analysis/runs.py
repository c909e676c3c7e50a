"""A batch as arrays: the few distinct things among its many rows, and each event's place in its run."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instrument import RUN_TAG, EventType, own_times_ns
from sinks.analysis.identity import ModelIdentity, Models
from sinks.arrow.catalog import Catalog

Numbers = NDArray[Any]
Coded = tuple[Numbers, list[Any]]
"""Each row's index among some values, and those."""

NOBODY = -1

COLUMNS = (
    "source", "model", "run", "event_id", "parent_id", "tag", "event_type", "metadata1", "metadata2",
    "duration_ns", "status", "backend", "plan", "cold", "phase", "outlier",
)  # fmt: skip

LOT_LIMIT = 1 << 62

_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)
_MAX_NESTING = 1024


class Columns:
    """A batch of any table, as arrays with an entry per row."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def numbers(self, column: str) -> Numbers:
        """Return a column of numbers or flags. A null is NOBODY, or False."""
        return _numbers(self.batch[column])

    @cached_property
    def source(self) -> Numbers:
        """Equal sources have equal numbers."""
        return codes(self.batch["source"])

    def at(self, rows: Numbers, column: str) -> list[Any]:
        return list(self.batch[column].take(rows).to_pylist())

    def part(self, rows: Numbers, *columns: str) -> Columns:
        return Columns(self.batch.select(columns).take(rows))

    def distinct(self, *keys: str | Numbers | Coded) -> tuple[Numbers, list[tuple[Any, ...]]]:
        """Return each row's index among the combinations of the keys, and those. A text names a column."""
        group, examples = groups_of([self._codes(key) for key in keys])
        return group, list(zip(*(self._values(key, examples) for key in keys), strict=True))

    def split(self, *keys: str | Numbers | Coded) -> Iterator[tuple[tuple[Any, ...], Numbers]]:
        """Yield each combination of the keys, and the rows that have it."""
        group, combinations = self.distinct(*keys)
        return ((values, np.flatnonzero(group == number)) for number, values in enumerate(combinations))

    def mapped(self, function: Callable[..., int], *columns: str) -> Numbers:
        """Return what a function gives for each row's values. It is called once for each combination."""
        group, combinations = self.distinct(*columns)
        found: Numbers = np.array([function(*values) for values in combinations], np.int64)[group]
        return found

    def models(self, models: Models) -> tuple[Numbers, list[ModelIdentity]]:
        """Return each row's index among the distinct models, and those."""
        numbers: dict[ModelIdentity, int] = {}
        found = self.mapped(lambda *key: numbers.setdefault(models.of(*key), len(numbers)), "source", "model")
        return found, list(numbers)

    def wall_ns(self, catalog: Catalog, column: str = "start_ns") -> Numbers:
        """Turn times on each source's own clock into nanoseconds since the epoch. A null is NOBODY."""
        times_ns = self.numbers(column)
        return np.where(times_ns == NOBODY, NOBODY, times_ns + self.mapped(catalog.wall_offset_ns, "source"))

    def run_numbers(self) -> Numbers:
        """Give the rows of each run one number, counting up from 0. A row outside any run gets its own."""
        run = self.numbers("run")
        is_first = (np.diff(run, prepend=NOBODY) != 0) | (np.diff(self.source, prepend=NOBODY) != 0)
        numbers: Numbers = (is_first | (run == NOBODY)).cumsum() - 1
        return numbers

    def _codes(self, key: str | Numbers | Coded) -> Numbers:
        if not isinstance(key, str):
            return key[0] if isinstance(key, tuple) else key
        if pa.types.is_primitive(self.batch[key].type):
            return self.numbers(key)
        return self.source if key == "source" else codes(self.batch[key])

    def _values(self, key: str | Numbers | Coded, rows: Numbers) -> list[Any]:
        if isinstance(key, tuple):
            return [key[1][index] for index in key[0][rows]]
        return self.at(rows, key) if isinstance(key, str) else list(key[rows].tolist())


class PlacedEvents(Columns):
    """Facts about a batch's events, as arrays with an entry per row. The batch must hold whole runs."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        super().__init__(batch)
        event_type = self.numbers("event_type")
        # Against an enum's member, as opposed to its value, numpy widens the whole column first.
        self.is_operator = event_type == EventType.OPERATOR_INVOKE_EVENT.value
        self.is_kernel = event_type == EventType.DELEGATE_OPERATOR_INVOKE_EVENT.value
        self.is_scope = event_type == EventType.DEFAULT.value
        self.is_invoke = event_type == EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT.value
        tags = batch["tag"].dictionary_encode(null_encoding="encode")
        self.tag = _numbers(tags.indices)
        self.is_invoke &= self.tag == tags.dictionary.index(RUN_TAG).as_py()
        parent = self._parent_rows()
        rows = np.arange(batch.num_rows)
        invoke = _nearest(self.is_invoke, parent, np.where(self.is_invoke, rows, parent))
        self.owner = np.where(invoke == NOBODY, rows, invoke)
        """The row of the nearest enclosing `invoke`, or the row itself."""
        outer = np.full(len(rows), NOBODY)
        for is_part in (self.is_operator, self.is_kernel):
            parts = np.flatnonzero(is_part)
            around = _nearest(is_part | self.is_invoke, parent, parent[parts])
            outer[parts] = np.where(is_part[around], around, NOBODY)
        self.self_ns = own_times_ns(self.numbers("duration_ns"), outer)
        """An operator's time less that of the operators inside it, as in a loop's body. So too a kernel's."""
        has_error = self.numbers("status") != 0
        self.is_failed = has_error | has_error[self.owner]
        self.is_cold = self.numbers("cold")[self.owner]
        self.is_outlier = self.numbers("outlier")
        """Whether its run was kept for being slow, cold or failed, and so stands for no other."""

    def successful_runs(self, models: Models) -> dict[tuple[ModelIdentity, str, bool], Numbers]:
        """Return the rows of the `invoke` events that have no error, by model, plan and coldness."""
        invokes = np.flatnonzero(self.is_invoke & ~self.is_failed)
        runs = self.part(invokes, "source", "model", "plan")
        return {
            key: invokes[own] for key, own in runs.split(runs.models(models), "plan", self.is_cold[invokes])
        }

    def lots(self, rows: Numbers, column: str) -> Numbers:
        """Draw a lot below `LOT_LIMIT` for each row, from its source and its number in a column.

        A lot is a hash, so a sample of the lowest lots does not depend on the order of reading.
        """
        return scrambled(self.part(rows, "source").mapped(hashed, "source") + self.numbers(column)[rows])

    def _parent_rows(self) -> Numbers:
        ids, wanted = self.numbers("event_id"), self.numbers("parent_id")
        found, is_unique = _find(ids, wanted, self.source)
        if not is_unique:  # a run is there twice, as when two sinks on one bus wrote to the log
            run = self.numbers("run")
            is_new_run = (run[1:] != run[:-1]) | (self.source[1:] != self.source[:-1])
            found, _ = _find(ids, wanted, np.concatenate([[0], is_new_run.cumsum()]))
        return found


def _find(ids: Numbers, wanted: Numbers, group: Numbers) -> tuple[Numbers, bool]:
    """Return the row that has each wanted id in the same group, or NOBODY, and whether no id is repeated."""
    if group.any():
        # Ids count up from 0 in each source, so they leave the high bits free.
        offset = group.astype(np.int64) << 44
        ids, wanted = ids + offset, wanted + offset
    low = ids.min()
    if (span := ids.max() - low + 1) > 4 * len(ids):
        keys = pa.array(ids)
        places = pc.index_in(pa.concat_arrays([keys, pa.array(wanted)]), keys)
        own, found = _numbers(places).astype(np.int64).reshape(2, -1)
        return found, np.array_equal(own, np.arange(len(ids)))
    rows = np.full(span + 1, NOBODY)
    rows[ids - low] = np.arange(len(ids))
    return rows[np.clip(wanted - low, -1, span)], bool(np.count_nonzero(rows != NOBODY) == len(ids))


def hashed(*parts: object) -> int:
    """Return a hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=7).digest())


def scrambled(numbers: Numbers) -> Numbers:
    """Return a hash of each number, below `LOT_LIMIT`."""
    bits = numbers.astype(np.uint64) * _SCRAMBLER
    bits = (bits ^ bits >> np.uint64(31)) * _SCRAMBLER
    hashes: Numbers = (bits >> np.uint64(2)).astype(np.int64)
    return hashes


def codes(texts: pa.Array) -> Numbers:
    """Number the texts with small integers, so that equal texts get equal numbers."""
    if texts[1:].equals(texts[:-1]):  # all alike, as most columns are
        return np.zeros(len(texts), np.int32)
    return _numbers(texts.dictionary_encode().indices)


def _numbers(column: pa.Array) -> Numbers:
    if column.null_count:
        column = column.fill_null(False if column.type == pa.bool_() else NOBODY)
    values: Numbers = column.to_numpy(zero_copy_only=False)
    return values


def _nearest(is_wanted: Numbers, parent: Numbers, start: Numbers) -> Numbers:
    """From each row in `start`, climb until a wanted row or NOBODY."""
    found = start.copy()
    climbing = np.flatnonzero((found != NOBODY) & ~is_wanted[found])
    for _ in range(_MAX_NESTING):
        if not climbing.size:
            break
        found[climbing] = above = parent[found[climbing]]
        climbing = climbing[(above != NOBODY) & ~is_wanted[above]]
    found[climbing] = NOBODY
    return found


def groups_of(keys: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
    """Group rows whose keys are all equal. Return each row's group, and one example row per group."""
    combined: Numbers = np.zeros(len(keys[0]), np.int64)
    if not combined.size:
        return combined, combined
    combinations = 1
    for key in keys:
        low, high = int(key.min()), int(key.max())
        if high - low >= len(key):
            key, low, high = _dense(key), 0, len(key)
        if high > low:
            if combinations * (high - low + 1) >= 2**62:
                combined, combinations = _dense(combined), len(key)
            combined *= high - low + 1
            combined += key - np.int64(low) if low else key
            combinations *= high - low + 1
    if combinations == 1:
        return combined, np.zeros(1, np.int64)
    group = _dense(combined)
    examples = np.empty(group.max() + 1, np.int64)
    examples[group] = np.arange(len(group))
    return group, examples


def _dense(values: Numbers) -> Numbers:
    dense: Numbers = pa.array(values).dictionary_encode().indices.to_numpy().astype(np.int64)
    return dense
