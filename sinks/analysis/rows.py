"""The facts in a batch of calls or requests, and the links by which rows inherit them from each other."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import RUN_TAG, EventType
from sinks.analysis.facts import REQUEST, SHAPE, TRACE, Shapes, facts_of
from sinks.analysis.runs import NOBODY, Coded, Columns, Numbers, groups_of, hashed, scrambled

INVOKES = "invokes"
"""As a table's name: only those events that stand for a call."""

_EVENT_FACT_COLUMNS = "source", "model", "run", "start_ns", "event_type", "tag", "detail"
FACT_COLUMNS = {
    "calls": ("source", "model", "request", "run", "start_ns", "block", "input_shapes", "attributes"),
    "requests": ("source", "request", "outer", "start_ns", "name", "attributes", "trace_id"),
    "events": _EVENT_FACT_COLUMNS,
    INVOKES: _EVENT_FACT_COLUMNS,
}
"""The columns that it takes to select or to group the rows of each table."""

_PAGE_BITS = 12
_PAGE_MASK = (1 << _PAGE_BITS) - 1
_SHAPES_KEY = '{"input_shapes":'
_ATTRIBUTES = r'"attributes":(?P<found>\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\})'
_TRACE_ID = '"trace_id":"(?P<found>[^"]*)"'


class Rows(Columns):
    """Rows of the table "calls", "requests", "loads" or `INVOKES`.

    The facts of an event are JSON in its `detail`. That column is cut with Arrow's kernels, and only the
    distinct pieces are parsed in Python.
    """

    def __init__(self, batch: pa.RecordBatch, table: str) -> None:
        super().__init__(batch)
        self.table = table

    def run_keys(self) -> Numbers:
        """Return a number for each row's run that no other source's run has, or NOBODY."""
        run = self.numbers("run")
        return np.where(run == NOBODY, NOBODY, self.mapped(hashed, "source") + run)

    def elements(self) -> Numbers:
        """Return the size of each call's inputs together, or NOBODY if its shapes are not known."""
        shapes = self.batch["input_shapes"]
        if is_alike := len(shapes) > 1 and _are_alike(shapes):
            shapes = shapes[:1]
        inputs, dimensions, sizes = _flattened(shapes)
        elements = _sums(np.abs(_products(sizes, dimensions)), inputs)
        return np.where(np.diff(inputs) > 0, elements, NOBODY).repeat(len(self) if is_alike else 1)

    def values(self, name: str) -> Coded:
        """Return the values of an attribute, or of one of the other facts that have a name, or None."""
        if name == SHAPE and self.table != "requests":
            return self._shapes()
        if self.table == INVOKES and name == TRACE:
            return _coded(self._in_detail(_TRACE_ID))
        if self.table == "requests" and name in (REQUEST, TRACE):
            return _coded(self.batch["name" if name == REQUEST else name])
        index, attributes = self.attributes()
        values = (found.get(name) for found in attributes)
        return index, [json.dumps(value) if isinstance(value, bool | list) else value for value in values]

    def attributes(self) -> tuple[Numbers, list[dict[str, Any]]]:
        """Return each row's index among the distinct sets of attributes, and those."""
        index, texts = _coded(
            self._in_detail(_ATTRIBUTES) if self.table == INVOKES else self.batch["attributes"]
        )
        return index, list(map(facts_of, texts))

    def _in_detail(self, pattern: str) -> pa.Array:
        return pc.struct_field(pc.extract_regex(self.batch["detail"].cast(pa.string()), pattern), "found")

    def _shapes(self) -> Coded:
        if self.table == INVOKES:
            details = self.batch["detail"].cast(pa.string())
            details = pc.if_else(pc.starts_with(details, _SHAPES_KEY), details, None).fill_null("")
            # Shapes come first, so the text up to the next key holds them and nothing that differs by run.
            index, texts = _coded(pc.list_element(pc.split_pattern(details, ',"', max_splits=1), 0))
            return index, list(map(_parsed_shapes, texts))
        inputs, dimensions, sizes = _flattened(self.batch["input_shapes"])
        group, examples = groups_of([_hashed_lists(_hashed_lists(sizes, dimensions), inputs)])
        return group, [Shapes.of(shapes) if shapes else None for shapes in self.at(examples, "input_shapes")]


def invoke_rows(events: Columns) -> Numbers:
    """Return the rows of the events that stand for a call."""
    rows = np.flatnonzero(
        events.numbers("event_type") == EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT.value
    )
    return rows[events.part(rows, "tag").mapped(lambda tag: tag == RUN_TAG, "tag") > 0]


def _coded(texts: pa.Array) -> Coded:
    encoded = texts.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


@lru_cache(maxsize=4096)
def _parsed_shapes(start_of_detail: str) -> Shapes | None:
    try:
        shapes = facts_of(start_of_detail + "}").get("input_shapes")
        return Shapes.of(shapes) if shapes else None
    except TypeError:
        return None


def _are_alike(shapes: pa.Array) -> bool:
    """Arrow's own comparison of lists goes row by row, and is many times slower."""
    inputs, dimensions, sizes = _flattened(shapes)
    count = int(inputs[1])
    width, ranks = int(dimensions[count]), np.diff(dimensions)
    return (
        bool((np.diff(inputs) == count).all())
        and np.array_equal(ranks[count:], ranks[: len(ranks) - count])
        and np.array_equal(sizes[width:], sizes[: len(sizes) - width])
    )


def _flattened(shapes: pa.Array) -> tuple[Numbers, Numbers, Numbers]:
    """Return where each row's inputs begin, where each input's dimensions begin, and all the dimensions."""
    inputs = shapes.offsets.to_numpy()
    lists = shapes.values[inputs[0] : inputs[-1]]
    dimensions = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int32)
    sizes = lists.values[dimensions[0] : dimensions[-1]]
    sizes = pc.fill_null(sizes, 0) if sizes.null_count else sizes
    return inputs - inputs[0], dimensions - dimensions[0], sizes.to_numpy()


def _sums(values: Numbers, starts: Numbers) -> Numbers:
    """Add up each stretch of the values from one start to the next."""
    return np.diff(np.append(0, values.cumsum())[starts])


def _products(values: Numbers, starts: Numbers) -> Numbers:
    return np.where(np.diff(starts) > 0, np.multiply.reduceat(np.append(values, 1), starts)[:-1], 1)


def _hashed_lists(values: Numbers, starts: Numbers) -> Numbers:
    places = np.arange(len(values)) - starts[:-1].repeat(np.diff(starts))
    return _sums(scrambled(values + scrambled(places + 1)), starts) >> 2


class Tally(Protocol):
    """What an analysis gathers from one table. Its size must not grow with the number of rows."""

    table: str = "events"
    columns: tuple[str, ...]
    """The columns that it needs."""

    def add(self, rows: Any, /) -> None:
        """Take in `PlacedEvents` of whole, selected runs, or the selected `Rows` of another table."""

    def compact(self) -> None:
        """Shrink, if it is not always small, before it is handed over by its worker."""
        return

    def merge(self, other: Self) -> None:
        """Take in the tally of other segments."""


class _Marks:
    """A small number for each of very many ids, in two bytes each, since ids are given out in order."""

    def __init__(self) -> None:
        self._pages: dict[int, Numbers] = {}

    def raise_to(self, ids: Numbers, marks: Numbers) -> None:
        is_marked = (ids != NOBODY) & (marks > 0)
        ids, marks = ids[is_marked], marks[is_marked].astype(np.uint16)
        for page, rows in _by_page(ids):
            np.maximum.at(self._page(page), ids[rows] & _PAGE_MASK, marks[rows])

    def of(self, ids: Numbers) -> Numbers:
        marks = np.zeros(len(ids), np.uint16)
        for page, rows in _by_page(ids):
            if page in self._pages:
                marks[rows] = self._pages[page][ids[rows] & _PAGE_MASK]
        return marks

    def merge(self, other: _Marks) -> None:
        for page, marks in other._pages.items():
            np.maximum(self._page(page), marks, out=self._page(page))

    def _page(self, page: int) -> Numbers:
        if page not in self._pages:
            self._pages[page] = np.zeros(1 << _PAGE_BITS, np.uint16)
        return self._pages[page]


def _by_page(ids: Numbers) -> list[tuple[int, Numbers]]:
    order = np.argsort(ids >> _PAGE_BITS, kind="stable")
    pages, starts = np.unique(ids[order] >> _PAGE_BITS, return_index=True)
    return list(zip(pages.tolist(), np.split(order, starts[1:]), strict=False))


Marker = Callable[[Rows], Numbers]
"""Gives each row a small number for one fact, such as its tenant, or 0 if the row does not have that fact."""


class Links(Tally):
    """Carries one fact among a request, its calls and their events, since each row has only some facts.

    A request's name goes down to all that lies inside it. Any other fact also goes up to the requests and
    blocks around a call, and where they are told several, the highest number wins.
    """

    def __init__(self, marker: Marker, name: str, table: str, log: object = None) -> None:
        """As a tally, it takes in the rows of `table`, and needs nothing of the `log`."""
        self.table, self.columns, self._marker, self._name = table, FACT_COLUMNS[table], marker, name
        self._by_request, self._by_run = _Marks(), _Marks()
        self._nested: list[tuple[Numbers, Numbers]] = []
        """Inner requests, and their outer ones."""
        self._runs: list[tuple[Numbers, Numbers]] = []
        """Runs, and their requests."""

    def add(self, rows: Rows) -> None:
        marks = self._marker(rows)
        if rows.table != INVOKES:
            self._by_request.raise_to(request := rows.numbers("request"), marks)
        if rows.table != "requests":
            self._by_run.raise_to(run := rows.run_keys(), marks)
        if rows.table == "calls":
            self._runs.append(_where_both(run, request))
        elif rows.table == "requests":
            self._nested.append(_where_both(request, rows.numbers("outer")))

    def merge(self, other: Links) -> None:
        self._by_request.merge(other._by_request)
        self._by_run.merge(other._by_run)
        self._nested += other._nested
        self._runs += other._runs

    def settle(self) -> None:
        """Pass the marks on, once all tables have been merged."""
        marks_of = self._by_request.of
        pairs = [(outer, inner) if self._name == REQUEST else (inner, outer) for inner, outer in self._nested]
        # Each round carries a mark at least one level further.
        while behind := [
            (giver, taker) for giver, taker in pairs if (marks_of(giver) > marks_of(taker)).any()
        ]:
            for giver, taker in behind:
                self._by_request.raise_to(taker, marks_of(giver))
        for run, request in self._runs:
            self._by_run.raise_to(run, marks_of(request) * (self._by_run.of(run) == 0))
        self._nested, self._runs = [], []

    def of(self, rows: Rows) -> Numbers:
        """Return each row's own mark or, for one that has none and for a request, what it inherits."""
        if rows.table == "requests":
            return self._by_request.of(rows.numbers("request"))
        marks = self._marker(rows)
        if not marks.all():
            marks = np.where(marks, marks, self._by_run.of(rows.run_keys()))
        if rows.table == "calls" and not marks.all():
            marks = np.where(marks, marks, self._by_request.of(rows.numbers("request")))
        return marks


def _where_both(first: Numbers, second: Numbers) -> tuple[Numbers, Numbers]:
    has_both = (first != NOBODY) & (second != NOBODY)
    return first[has_both], second[has_both]
