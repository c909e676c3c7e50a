"""Results as terminal tables. Every cell is plain text, whatever a model calls its operators."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sinks.text import printable

Row = dict[str, Any]


def terminal() -> Console:
    """Text that goes to a pipe is not squeezed into 80 columns. What the encoding lacks is escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def print_table(
    console: Console, title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """A heading that starts with > is set to the right. The name column gives way when space is short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = [[Text(printable(str(cell)), no_wrap=True, overflow="ellipsis") for cell in row] for row in rows]
    for heading in headings:
        is_name = heading == "name"
        justify = "right" if heading.startswith(">") else "left"
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=not is_name, max_width=48)  # type: ignore[arg-type]
    for row in cells:
        table.add_row(*row)
    console.print()
    say(console, title, "bold")
    console.print(table)


def microseconds(duration_ns: float | None) -> str:
    return "" if duration_ns is None else f"{duration_ns / 1000:,.1f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def operator_type(row: Row) -> str:
    return str(row["type"] if row["phase"] in ("", "forward") else f"{row['type']} {row['phase']}")


def place_columns(operators: Sequence[Row]) -> list[str]:
    """Those that it takes to tell these operators apart."""
    return [key for key in ("model", "subgraph") if len({row[key] for row in operators}) > 1] + ["index"]


def place_heading(columns: Sequence[str]) -> str:
    return ">" + ":".join([*columns[:-1], "#"])
