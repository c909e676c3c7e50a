"""Joins what a log says about each operator to its times."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from instrument import EventType
from sinks.analysis.identity import Models, OperatorKey
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import AMOUNTS
from sinks.layer_names import Layer, layer_of_name, shared_start

OPERATOR_FACT_COLUMNS = {
    "layer": pa.string(),
    "dtype": pa.string(),
    "multiply_adds": pa.int64(),
    "bytes": pa.int64(),
    "gflops": pa.float64(),
    "memory_bytes": pa.int64(),
}

_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)
_UNMAPPED_PREFIXES = "unmapped ", "layout change "
# onnxruntime cuts its times to whole microseconds, so a rate from less than this could be far too high.
_SHORTEST_FOR_RATE_NS = 2000


class Facts(NamedTuple):
    """What is known of one operator. An amount is for one call, and None if it is not known."""

    layer: Layer
    separator: str
    """What stands between the parts of its layer: a dot for a PyTorch module, and otherwise a slash."""
    dtype: str | None
    multiply_adds: int | None
    size_bytes: int | None
    memory_bytes: int | None
    is_work_unknown: bool
    """Whether it does multiply-adds, but the log does not tell how many."""


def with_operator_facts(operator_rows: Iterable[Row], catalog: Catalog, models: Models) -> list[Row]:
    """Return copies of a summary's operator rows, with the `OPERATOR_FACT_COLUMNS` added."""
    return [
        row
        | {"layer": facts.separator.join(facts.layer), "dtype": facts.dtype}
        | {"multiply_adds": facts.multiply_adds, "bytes": facts.size_bytes}
        | {"gflops": gflops(facts.multiply_adds, row["mean_ns"]), "memory_bytes": facts.memory_bytes}
        for row, facts in facts_of(operator_rows, catalog, models)
    ]


def gflops(multiply_adds: float | None, duration_ns: float) -> float | None:
    """A multiply-add counts as two operations."""
    return 2 * multiply_adds / duration_ns if multiply_adds and duration_ns >= _SHORTEST_FOR_RATE_NS else None


def facts_of(operator_rows: Iterable[Row], catalog: Catalog, models: Models) -> list[tuple[Row, Facts]]:
    """Pair each of a summary's operator rows with its facts.

    Where amounts vary, they are known only for a row that brings its `mean_amounts`.
    """
    described = _by_operator(catalog, "operator_facts", models)
    unmapped = _by_operator(catalog, "operators", models, only_unmapped=True)
    found = [(row, described.get(_key_of(row), [])) for row in operator_rows]
    from_torch = {row["model"] for row, logged in found if logged and _is_module(row, logged[0]["layer"])}
    pairs = []
    for row, logged in found:
        covers = [name for each in unmapped.get(_key_of(row), [])[:1] for name in each["covers"]]
        layer = tuple(logged[0]["layer"] if logged else ()) or _layer_in_names(row, covers)
        separator = "." if row["model"] in from_torch else "/"
        dtype = ", ".join(sorted({each["dtype"] for each in logged} - {""})) or None
        pairs.append((row, Facts(layer, separator, dtype, *_amounts(row, logged))))
    return pairs


def _is_module(row: Row, layer: list[str]) -> bool:
    return len(layer) > 1 and ".".join(layer) == row["name"].partition("/")[0]


def _amounts(row: Row, logged: list[Row]) -> tuple[int | None, int | None, int | None, bool]:
    """Return the last four of the `Facts`."""
    has_work = any(each["multiply_adds"] or "multiply_adds" in each["varying"] for each in logged)
    if row["phase"] not in ("", "forward"):  # the amounts describe the forward pass
        return None, None, None, has_work
    means = row.get("mean_amounts") or {name: _steady(logged, name) for name in AMOUNTS}
    multiply_adds, size_bytes, memory_bytes = (means[name] for name in AMOUNTS)
    return multiply_adds or None, size_bytes or None, memory_bytes or None, has_work and multiply_adds is None


def _key_of(row: Row) -> OperatorKey:
    return row["model"], row["subgraph"], row["index"], row["phase"], row["type"]


def _by_operator(
    catalog: Catalog, table: str, models: Models, *, only_unmapped: bool = False
) -> dict[OperatorKey, list[Row]]:
    """Gather the rows in which different processes describe the same operator."""
    found: dict[OperatorKey, list[Row]] = {}
    for (source, model, event_type, subgraph, index, phase, type), row in catalog.tables[table].items():
        if event_type == _OPERATOR and (index < 0 or not only_unmapped):
            found.setdefault((models.of(source, model).number, subgraph, index, phase, type), []).append(row)
    return found


def _steady(logged: list[Row], amount: str) -> int | None:
    """Return the amount only if every call had the same, since one call's would not fit the mean time."""
    values = {None if amount in row["varying"] else row[amount] for row in logged}
    return values.pop() if len(values) == 1 else None


def _layer_in_names(row: Row, covers: Iterable[str]) -> Layer:
    """A kernel that serves several operators lies in the layer that holds them all."""
    if layers := [layer for name in covers if (layer := layer_of_name(name))]:
        return shared_start(layers)
    name = row["name"] or ""
    for prefix in _UNMAPPED_PREFIXES if row["index"] < 0 else ():
        name = name.removeprefix(prefix)
    return layer_of_name(name, row["type"])
