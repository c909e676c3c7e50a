"""The tables of one section of a summary: types, operators, kernels, scopes, and the tree of layers."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from sinks.analysis.display.layout import WIDE_COLUMNS, Column, Layout
from sinks.analysis.wording import (
    Row,
    grouped,
    microseconds,
    operator_type,
    percent,
    place_columns,
    place_heading,
    time_of,
)
from sinks.layer_names import NO_LAYER

LAYER_ROWS = 22

_SCREEN_ROWS = {"types": 3, "operators": 5, "kernels": 5, "scopes": 3}
_TOP_BESIDE_ALL = 10
_NARROW_COLUMNS, _VERY_WIDE_COLUMNS = 70, 130
_SMALLEST_SHARE = 0.005
_MOSTLY_UNNAMED = 0.5

_Children = Mapping[str | None, list[Row]]


def _scaled(unit: float, value: float) -> str:
    return f"{value / unit:,.1f}" if value else ""


def _amount(unit: float, decimals: int, value: float) -> str:
    least = 10**-decimals
    return f"<{least}" if value / unit < least else f"{value / unit:,.{decimals}f}"


QUANTILES: list[Column] = [(f">{name}", f"{name}_ns", microseconds) for name in ("median", "p95", "p99")]
COUNT: Column = ">count", "count", "{:,}".format
_OPERATORS: Column = ">ops", "operators", "{:,}".format
_PART: list[Column] = [(">per run", "per_run_ns", microseconds), (">share", "share", percent)]
_AMOUNTS: list[Column] = [
    (">M mult-adds", "multiply_adds", partial(_scaled, 1e6)),
    (">kB", "bytes", partial(_scaled, 1e3)),
    ("dtype", "dtype", str),
]
_LAYERS: list[Column] = [
    ("layer", "label", str),
    _OPERATORS,
    (">µs per run", "per_run_ns", microseconds),
    (">share", "share", percent),
    (">M mult-adds", "multiply_adds", partial(_amount, 1e6, 2)),
    (">GFLOP/s", "gflops", partial(_amount, 1, 1)),
]


def add_breakdown(
    layout: Layout, section: Row, tables: Mapping[str, list[Row]], top: int | None, *, show_all: bool
) -> None:
    """Add those of a section's `tables` that have rows."""
    kept = {}
    for name, screen_rows in _SCREEN_ROWS.items():
        rows = tables[name]
        # A line that says what is left out takes as much room as one more row.
        limit = top or (len(rows) if show_all or len(rows) <= screen_rows + 1 else screen_rows)
        kept[name] = rows if len(rows) <= limit else _by_time(rows)[:limit]
        layout.is_cut |= len(rows) > limit
    operators, kernels, scopes = tables["operators"], tables["kernels"], tables["scopes"]
    if operators:
        _add_types(layout, "operator", tables["types"], kept["types"], _rest(section))
        is_whole = kept["operators"] is operators
        if is_whole and show_all and len(operators) > _TOP_BESIDE_ALL:
            _add_operators(layout, "Top by time", _by_time(operators)[:_TOP_BESIDE_ALL], operators)
        _add_operators(layout, "Run order" if is_whole else "Top by time", kept["operators"], operators)
        if top:
            _say_left_out(layout, operators, kept["operators"])
    if operators and kernels:  # the operators' time once more, split by the routine that spent it
        types = _by_time([_joined(*pair) for pair in grouped(kernels, lambda row: row["type"]).items()])
        _add_types(layout, "kernel", types, types[: top or (None if show_all else _SCREEN_ROWS["kernels"])])
    # Beside operators, the largest kernels would only name the largest operators again.
    if kernels and (show_all or not operators):
        _add_operators(layout, "Kernels" if operators else "Delegate kernels", kept["kernels"], kernels)
        _say_left_out(layout, kernels, kept["kernels"])
        for row in () if operators else _rest(section):
            per_run = microseconds(row["per_run_ns"])
            layout.say(f"{row['type']}: {per_run} µs per run, {percent(row['share'])}")
    if scopes:
        layout.gap()
        layout.table([("Scopes (µs)", "name", str), *_PART, COUNT, *QUANTILES], kept["scopes"])
        if left_out := len(scopes) - len(kept["scopes"]):  # scopes nest, so they have no joint share
            layout.say(f"{left_out:,} of {len(scopes):,} rows left out.")


def _add_types(
    layout: Layout, noun: str, types: list[Row], kept: list[Row], rest: Sequence[Row] = ()
) -> None:
    """The types that were left out get one row, so that the table still adds up."""
    if others := _by_time(types)[len(kept) :]:
        kept = [*kept, _joined(f"{len(others):,} of {len(types):,} rows left out", others)]
    rows = [row | {"type": operator_type(row)} for row in (*kept, *rest)]
    layout.gap()
    layout.table([(f"By {noun} type (µs)", "type", str), *_PART, _OPERATORS], rows)


def _joined(type: str, rows: list[Row]) -> Row:
    """Return the row of a type that holds all these operators or types."""
    sums = {name: sum(row[name] or 0 for row in rows) for name in ("per_run_ns", "share")}
    return {"type": type, "phase": "", "operators": sum(row.get("operators", 1) for row in rows), **sums}


def _add_operators(layout: Layout, title: str, shown: list[Row], operators: list[Row]) -> None:
    place = place_columns(operators)
    columns: list[Column] = [(place_heading(place), "place", str), (f"{title} (µs)", "type", str), *_PART]
    if layout.width >= WIDE_COLUMNS:
        columns += [*QUANTILES, (">GFLOP/s", "gflops", partial(_scaled, 1))]
    elif layout.width >= _NARROW_COLUMNS:
        columns.append(QUANTILES[-1])
    if layout.width >= _VERY_WIDE_COLUMNS:
        columns += _AMOUNTS
    if len({row["backend"] for row in operators}) > 1:
        columns.append(("backend", "backend", str))
    rows = [
        row | {"place": ":".join(_place(row[key]) for key in place), "type": operator_type(row)}
        for row in shown
    ]
    layout.gap()
    layout.table([*columns, ("name", "name", str)], rows, among=[row["name"] for row in operators])


def _place(number: int | None) -> str:
    """Work that has no place in the model's file is numbered below zero, which would only puzzle."""
    return "-" if number is None or number < 0 else str(number)


def _by_time(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=time_of, reverse=True)


def _say_left_out(layout: Layout, rows: list[Row], kept: list[Row]) -> None:
    if rest := _by_time(rows)[len(kept) :]:
        share = sum(row["share"] or 0 for row in rest)
        time = f", with {percent(share)} of the time" if share else ""
        layout.say(f"{len(rest):,} of {len(rows):,} rows left out{time}.")


def _rest(section: Row) -> list[Row]:
    """Return the rows for the part of a typical run that no operator was billed for."""
    if section["unattributed_ns"] is None:
        return []
    rounding_ns = section["rounding_ns"]
    rest_ns = section["unattributed_ns"] - rounding_ns
    parts = [("lost to whole µs, about", rounding_ns)] * bool(rounding_ns)
    parts.append(("unattributed" if rest_ns >= 0 else "unattributed, less overlap", rest_ns))
    run_ns = max(1, section["typical_ns"])
    return [{"type": label, "phase": "", "per_run_ns": ns, "share": ns / run_ns} for label, ns in parts]


def add_layers(layout: Layout, layers: Sequence[Row], top: int | None) -> None:
    """Add one section's rows of `Summary.layers`: about `top` lines, or with None every layer."""
    tree = [row for row in layers if row["repeats"] == 1]
    if not tree:
        layout.gap()
        layout.say("There are no layers, because these runs have no operator times.")
        return
    together = _lines(_repeated(layers, tree), top and top // 2)
    lines = _lines(tree, top and max(1, top - len(together)))
    for title, rows in ("Layers", lines), ("Repeated layers, added together", together):
        if rows:
            layout.gap()
            layout.say(title, "bold")
            layout.table(_LAYERS, rows, is_tree=True)
    unnamed = sum(row["share"] for row in tree if row["label"].endswith(NO_LAYER))
    if unnamed > _MOSTLY_UNNAMED * sum(row["share"] for row in tree if not row["depth"]):
        layout.say("Most of the time is in operators whose names tell no layer, so they are shown by type.")


def _repeated(layers: Sequence[Row], tree: list[Row]) -> list[Row]:
    """Return the outermost groups of repeated layers as roots, with what is inside them."""
    outer = {None, *(row["name"] for row in tree)}
    return [
        row | {"parent": None, "label": f"{row['name']} (x{row['repeats']})"}
        if row["parent"] in outer
        else row
        for row in layers
        if row["repeats"] > 1 and not row["is_repeated"]
    ]


def _lines(rows: list[Row], limit: int | None) -> list[Row]:
    children = grouped(rows, lambda row: row["parent"])
    shown = {row["name"] for row in rows} if limit is None else _costliest(children, limit)
    return list(_lines_below(None, children, shown, ""))


def _costliest(children: _Children, limit: int) -> set[str]:
    """Choose layers, the costliest first and each after its parent, until they fill `limit` lines."""
    shown: set[str] = set()
    waiting = sorted((-row["share"], row["name"]) for row in children[None])
    while waiting and (not shown or -waiting[0][0] >= _SMALLEST_SHARE):
        _, name = heapq.heappop(waiting)
        if shown and len(list(_lines_below(None, children, shown | {name}, ""))) > limit:
            break
        shown.add(name)
        for row in children[name]:
            heapq.heappush(waiting, (-row["share"], row["name"]))
    return shown


def _lines_below(parent: Row | None, children: _Children, shown: set[str], indent: str) -> Iterator[Row]:
    """Yield the chosen layers inside `parent`, and one line for the rest of it, so that shares add up."""
    inside = children[parent["name"] if parent else None]
    chosen = [row for row in inside if row["name"] in shown]
    if not chosen:
        return
    has_own_work = bool(parent and parent["own_share"])
    if len(chosen) == len(inside) - 1 and not has_own_work:  # it takes no more room than "1 more" would
        chosen = inside
    for row in chosen:
        yield row | {"label": indent + row["label"]}
        yield from _lines_below(row, children, shown, indent + "  ")
    rest = {
        key: (parent[key] if parent else sum(row[key] for row in inside)) - sum(row[key] for row in chosen)
        for key in ("operators", "per_run_ns", "share")
    }
    if rest["per_run_ns"]:
        others = [f"{len(inside) - len(chosen):,} more"] * (len(inside) > len(chosen))
        own = ["its own work"] * has_own_work
        yield rest | {"label": f"{indent}({' and '.join(others + own)})"}
