"""The tables of one section of a summary: types, operators, kernels, scopes, and the tree of layers."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console

from optap.cli.tables import (
    WIDE_COLUMNS,
    Row,
    microseconds,
    operator_type,
    percent,
    place_columns,
    place_heading,
    print_rows,
    say,
    say_wrapped,
)
from sinks.analysis.wording import time_of
from sinks.layer_names import NO_LAYER
from sinks.text import printable

_SCREEN_ROWS = {"types": 3, "operators": 5, "kernels": 5, "scopes": 3}
_TOP_BESIDE_ALL = 10
_NARROW_COLUMNS = 70
_VERY_WIDE_COLUMNS = 130
_Column = tuple[str, Callable[[Row], object]]
_COUNT: _Column = ">ops", lambda row: f"{row['operators']:,}" if "operators" in row else ""

LAYER_ROWS = 22

_SMALLEST_SHARE = 0.005
_MOSTLY_UNNAMED = 0.5
_NARROWEST_NAME = 16
_HEADINGS = "layer", "ops", "µs per run", "share", "M mult-adds", "GFLOP/s"
_Children = Mapping[str | None, list[Row]]


def _time(heading: str, name: str) -> _Column:
    return f">{heading}", lambda row: microseconds(row.get(name))


def _scaled(heading: str, name: str, unit: float) -> _Column:
    return f">{heading}", lambda row: f"{row[name] / unit:,.1f}" if row.get(name) else ""


_PART = [_time("per run", "per_run_ns"), (">share", lambda row: percent(row.get("share")))]
_MEDIAN, _P95, _P99 = _time("median", "median_ns"), _time("p95", "p95_ns"), _time("p99", "p99_ns")


def print_breakdown(
    console: Console, section: Row, tables: Mapping[str, list[Row]], top: int | None, *, show_all: bool
) -> bool:
    """Print the tables that have rows, and return whether any row was left out."""
    kept = {}
    for name, screen_rows in _SCREEN_ROWS.items():
        rows = tables[name]
        # A line that says what is left out takes as much room as one more row.
        limit = top or (len(rows) if show_all or len(rows) <= screen_rows + 1 else screen_rows)
        kept[name] = rows if len(rows) <= limit else _by_time(rows)[:limit]
    operators, kernels = tables["operators"], tables["kernels"]
    if operators:
        rows = [*kept["types"], *_others(tables["types"], kept["types"]), *_rest(section)]
        _print(console, [("By operator type (µs)", operator_type), *_PART, _COUNT], rows)
        is_whole = kept["operators"] is operators
        if is_whole and show_all and len(operators) > _TOP_BESIDE_ALL:
            _print_operators(console, "Top by time", _by_time(operators)[:_TOP_BESIDE_ALL], operators)
        _print_operators(console, "Run order" if is_whole else "Top by time", kept["operators"], operators)
        if top:
            _say_left_out(console, operators, kept["operators"])
    if operators and kernels:
        _print_kernel_types(console, kernels, top or (None if show_all else _SCREEN_ROWS["kernels"]))
    # Beside operators, the largest kernels would only name the largest operators again.
    if kernels and (show_all or not operators):
        _print_operators(console, "Kernels" if operators else "Delegate kernels", kept["kernels"], kernels)
        _say_left_out(console, kernels, kept["kernels"])
        for row in () if operators else _rest(section):
            say_wrapped(
                console,
                f"{row['type']}: {microseconds(row['per_run_ns'])} µs per run, {percent(row['share'])}",
            )
    if tables["scopes"]:
        columns: list[_Column] = [("Scopes (µs)", lambda row: row["name"]), *_PART]
        _print(
            console,
            [*columns, (">count", lambda row: f"{row['count']:,}"), _MEDIAN, _P95, _P99],
            kept["scopes"],
        )
        # Scopes nest, so they have no joint share.
        if left_out := len(tables["scopes"]) - len(kept["scopes"]):
            say_wrapped(console, f"{left_out:,} of {len(tables['scopes']):,} rows left out.")
    return any(len(rows) < len(tables[name]) for name, rows in kept.items())


def _print_kernel_types(console: Console, kernels: list[Row], limit: int | None) -> None:
    """This is the operators' time once more, split by the routine that spent it."""
    by_type: dict[str, list[Row]] = defaultdict(list)
    for row in kernels:
        by_type[row["type"]].append(row)
    types: list[Row] = [
        {"type": type, "phase": "", "mean_ns": sum(row["mean_ns"] * row["count"] for row in rows), "count": 1}
        | {name: sum(row[name] or 0 for row in rows) for name in ("per_run_ns", "share")}
        | {"operators": len(rows)}
        for type, rows in by_type.items()
    ]
    kept = _by_time(types)[:limit]
    _print(console, [("By kernel type (µs)", operator_type), *_PART, _COUNT], [*kept, *_others(types, kept)])


def _print_operators(console: Console, title: str, shown: list[Row], operators: list[Row]) -> None:
    place = place_columns(operators)
    columns: list[_Column] = [
        (place_heading(place), lambda row: ":".join(_place(row[key]) for key in place)),
        (f"{title} (µs)", operator_type),
        *_PART,
        *(
            [_MEDIAN, _P95, _P99]
            if console.width >= WIDE_COLUMNS
            else [_P99] * (console.width >= _NARROW_COLUMNS)
        ),
    ]
    if console.width >= WIDE_COLUMNS:
        columns.append(_scaled("GFLOP/s", "gflops", 1))
    if console.width >= _VERY_WIDE_COLUMNS:
        columns += [_scaled("M mult-adds", "multiply_adds", 1e6), _scaled("kB", "bytes", 1e3)]
        columns.append(("dtype", lambda row: row.get("dtype") or ""))
    if len({row["backend"] for row in operators}) > 1:
        columns.append(("backend", lambda row: row["backend"]))
    _print(console, [*columns, ("name", lambda row: row["name"])], shown, [row["name"] for row in operators])


def _place(number: int | None) -> str:
    """Work that has no place in the model's file is numbered below zero, which would only puzzle."""
    return "-" if number is None or number < 0 else str(number)


def _print(console: Console, columns: list[_Column], rows: list[Row], names: list[str] | None = None) -> None:
    filled = [(heading, cell) for heading, cell in columns if any(cell(row) for row in rows)]
    console.print()
    cells = ([cell(row) for _, cell in filled] for row in rows)
    print_rows(console, [heading for heading, _ in filled], cells, names or ())


def _by_time(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -time_of(row))


def _others(types: list[Row], kept: list[Row]) -> list[Row]:
    """Return one row for the types that were left out, so that the table still adds up."""
    if not (rest := _by_time(types)[len(kept) :]):
        return []
    sums = {name: sum(row[name] or 0 for row in rest) for name in ("per_run_ns", "share", "operators")}
    return [{"type": f"{len(rest):,} of {len(types):,} rows left out", "phase": "", **sums}]


def _say_left_out(console: Console, rows: list[Row], kept: list[Row]) -> None:
    if rest := _by_time(rows)[len(kept) :]:
        share = sum(row["share"] or 0 for row in rest)
        time = f", with {percent(share)} of the time" if share else ""
        say_wrapped(console, f"{len(rest):,} of {len(rows):,} rows left out{time}.")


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


def print_layers(console: Console, layers: Sequence[Row], top: int | None = LAYER_ROWS) -> None:
    """Print one section's rows of `Summary.layers`: about `top` lines, or with None every layer."""
    tree = [row for row in layers if row["repeats"] == 1]
    if not tree:
        console.print()
        say(console, "There are no layers, because these runs have no operator times.")
        return
    repeated = _repeated(layers, tree)
    together = _lines(repeated, top and top // 2)
    lines = _lines(tree, top and max(1, top - len(together)))
    _print_lines(console, "Layers", lines)
    if together:
        _print_lines(console, "Repeated layers, added together", together)
    unnamed = sum(row["share"] for row in tree if row["label"].endswith(NO_LAYER))
    if unnamed > _MOSTLY_UNNAMED * sum(row["share"] for row in tree if not row["depth"]):
        say(console, "Most of the time is in operators whose names tell no layer, so they are shown by type.")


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


def _lines(rows: list[Row], limit: int | None) -> list[list[str]]:
    children: dict[str | None, list[Row]] = defaultdict(list)
    for row in rows:
        children[row["parent"]].append(row)
    shown = {row["name"] for row in rows} if limit is None else _costliest(children, limit)
    return list(_lines_below(None, children, shown, ""))


def _costliest(children: _Children, limit: int) -> set[str]:
    """Choose layers, the costliest first and each after its parent, until they fill `limit` lines."""
    shown: set[str] = set()
    waiting = [(-row["share"], row["name"]) for row in children[None]]
    heapq.heapify(waiting)
    while waiting and (not shown or -waiting[0][0] >= _SMALLEST_SHARE):
        _, name = heapq.heappop(waiting)
        if shown and len(list(_lines_below(None, children, shown | {name}, ""))) > limit:
            break
        shown.add(name)
        for row in children[name]:
            heapq.heappush(waiting, (-row["share"], row["name"]))
    return shown


def _lines_below(
    parent: Row | None, children: _Children, shown: set[str], indent: str
) -> Iterator[list[str]]:
    """Yield the chosen layers inside `parent`, and one line for the rest of it, so that shares add up."""
    inside = children[parent["name"] if parent else None]
    chosen = [row for row in inside if row["name"] in shown]
    if not chosen:
        return
    has_own_work = bool(parent and parent["own_share"])
    if len(chosen) == len(inside) - 1 and not has_own_work:  # it takes no more room than "1 more" would
        chosen = inside
    for row in chosen:
        work, rate = _amount((row["multiply_adds"] or 0) / 1e6, 2), _amount(row["gflops"] or 0, 1)
        yield [indent + printable(row["label"]), *_time_cells(row), work, rate]
        yield from _lines_below(row, children, shown, indent + "  ")
    rest = {
        key: (parent[key] if parent else sum(row[key] for row in inside)) - sum(row[key] for row in chosen)
        for key in ("operators", "per_run_ns", "share")
    }
    if rest["per_run_ns"]:
        others = [f"{len(inside) - len(chosen):,} more"] * (len(inside) > len(chosen))
        own = ["its own work"] * has_own_work
        yield [f"{indent}({' and '.join(others + own)})", *_time_cells(rest), "", ""]


def _amount(value: float, decimals: int) -> str:
    least = 10**-decimals
    return "" if not value else f"<{least}" if value < least else f"{value:,.{decimals}f}"


def _time_cells(row: Row) -> list[str]:
    return [f"{row['operators']:,}", microseconds(row["per_run_ns"]), percent(row["share"])]


def _print_lines(console: Console, title: str, lines: list[list[str]]) -> None:
    """Only names give way when space is short. A column with nothing in it is left out."""
    columns = [column for column in zip(_HEADINGS, *lines, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    widths[0] = min(widths[0], max(_NARROWEST_NAME, console.width - sum(width + 2 for width in widths[1:])))
    console.print()
    say(console, title, "bold")
    for position, (name, *numbers) in enumerate(zip(*columns, strict=True)):
        cells = (number.rjust(width) for number, width in zip(numbers, widths[1:], strict=True))
        say(console, "  ".join([_fitted(name, widths[0]), *cells]).rstrip(), "" if position else "underline")


def _fitted(indented_name: str, width: int) -> str:
    """Pad the name, or cut its start, because the end of a path is what tells it from its neighbours."""
    text, name = indented_name, indented_name.lstrip(" ")
    indent = " " * min(len(text) - len(name), width // 2)
    name = name[-width:]
    while cell_len(text) > width:
        text, name = f"{indent}…{name}", name[1:]
    return text + " " * (width - cell_len(text))
