"""The tables of one section of a summary: types, operators, kernels and scopes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from rich.console import Console

from optap.cli.tables import Row, microseconds, operator_type, percent, place_columns, print_rows, say_wrapped

_SCREEN_ROWS = {"types": 3, "operators": 5, "kernels": 5, "scopes": 3}
_TOP_BESIDE_ALL = 10
_NARROW_COLUMNS = 70
_WIDE_COLUMNS = 100
_VERY_WIDE_COLUMNS = 130

_Column = tuple[str, Callable[[Row], object]]


def _time(heading: str, name: str) -> _Column:
    return f">{heading}", lambda row: microseconds(row.get(name))


def _scaled(heading: str, name: str, unit: float) -> _Column:
    return f">{heading}", lambda row: f"{row[name] / unit:,.1f}" if row.get(name) else ""


_PART = [_time("per run", "per_run_ns"), (">share", lambda row: percent(row.get("share")))]
_COUNT: _Column = ">ops", lambda row: f"{row['operators']:,}" if "operators" in row else ""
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
        if left_out := len(tables["scopes"]) - len(
            kept["scopes"]
        ):  # scopes nest, so they have no joint share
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
        (">" + ":".join([*place[:-1], "#"]), lambda row: ":".join(_place(row[key]) for key in place)),
        (f"{title} (µs)", operator_type),
        *_PART,
        *(
            [_MEDIAN, _P95, _P99]
            if console.width >= _WIDE_COLUMNS
            else [_P99] * (console.width >= _NARROW_COLUMNS)
        ),
    ]
    if console.width >= _WIDE_COLUMNS:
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
    return sorted(rows, key=lambda row: -row["mean_ns"] * row["count"])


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
    """Return the rows for the part of a mean run that no operator was billed for."""
    if section["unattributed_ns"] is None:
        return []
    rounding_ns = section["rounding_ns"]
    rest_ns = section["unattributed_ns"] - rounding_ns
    parts = [("lost to whole µs, about", rounding_ns)] * bool(rounding_ns)
    parts.append(("unattributed" if rest_ns >= 0 else "unattributed, less overlap", rest_ns))
    mean_ns = max(1, section["mean_ns"])
    return [{"type": label, "phase": "", "per_run_ns": ns, "share": ns / mean_ns} for label, ns in parts]
