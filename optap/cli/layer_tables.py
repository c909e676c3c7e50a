"""The tree of layers, as the terminal shows it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console

from optap.cli.tables import Row, microseconds, percent, say
from sinks.layer_names import NO_LAYER
from sinks.text import printable

SCREEN_ROWS = 22

_SMALLEST_SHARE = 0.005
_MOSTLY_UNNAMED = 0.5
_NARROWEST_NAME = 16
_HEADINGS = "layer", "ops", "µs per run", "share", "M mult-adds", "GFLOP/s"

_Children = Mapping[str | None, list[Row]]


def print_layers(console: Console, layers: Sequence[Row], top: int | None = SCREEN_ROWS) -> None:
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
