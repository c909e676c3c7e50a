"""Results as terminal tables. Every cell is plain text, whatever a model calls its operators."""

from __future__ import annotations

import functools
import io
import os
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text

import sinks
from sinks.analysis.display.layout import Line, Table
from sinks.analysis.wording import shortened
from sinks.text import printable

Row = dict[str, Any]

_GAP = "  "
_NARROWEST_TEXT, _NARROWEST_LAYER = 12, 16


def terminal(beside: str | os.PathLike[str] | None = None) -> Console:
    """A pipe gets 140 columns, unless COLUMNS says otherwise. What the encoding lacks is escaped.

    `beside` is a file that the command writes. If that is the standard output, the console is stderr.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, highlight=False, emoji=False, stderr=bool(beside and _is_stdout(beside)))
    if not _has_edge(console):
        console.width = max(console.width, 140)
    return console


def say(console: Console, text: str, style: str = "") -> None:
    """Print a line. A terminal would break it anywhere, even in a number, so there it is wrapped first."""
    if console.is_terminal and cell_len(printable(text)) > console.width:
        say_wrapped(console, text, style)
    else:
        _print_line(console, printable(text), style)


def say_wrapped(console: Console, text: str, style: str = "", indent: str = "") -> None:
    """Print sentences in lines that fit, breaking them only at spaces. A pipe gets them in one line."""
    wrapper = textwrap.TextWrapper(
        console.width, indent, indent, break_long_words=False, break_on_hyphens=False
    )
    for line in wrapper.wrap(printable(text)) if _has_edge(console) else [indent + printable(text)]:
        _print_line(console, line, style)


def say_notes(console: Console, notes: Sequence[str]) -> None:
    """Print the lines that end a result, if there are any, after a blank one."""
    if notes:
        console.print()
    for note in notes:
        say(console, note)


def print_summary(summary: sinks.Summary, console: Console, top: int | None = None, **options: bool) -> None:
    """Print what `lay_out` makes of a summary with these options."""
    from sinks.analysis.display.overview import lay_out  # it needs pyarrow, which listing commands must not

    for block in lay_out(vars(summary), console.width, top, **options).blocks:
        if block == Line():
            console.print()
        elif isinstance(block, Line):
            say_wrapped(console, *block)
        elif block.is_tree:
            _print_tree(console, block)
        else:
            print_rows(console, block.headings, block.rows, block.among)


def print_table(
    console: Console, title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Print a table under a title, after a blank line."""
    console.print()
    say(console, title, "bold")
    print_rows(console, headings, rows)


def print_rows(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[object]], among: Collection[str] = ()
) -> None:
    """Print a table's headings and rows, without cutting a number however narrow the terminal is.

    A heading that starts with > is that of numbers, set to the right, and one that starts with < is that of
    text to keep whole. Other text is shortened so that it stays apart from the rest of its column and, in the
    column "name", from the names `among`. If that is not enough, each row is printed as a paragraph.
    """
    lines = [[heading.lstrip("<>") for heading in headings]]
    lines += [[printable(str(cell)) for cell in row] + [""] * (len(headings) - len(row)) for row in rows]
    columns = list(zip(*lines, strict=True))
    widths = _widths(headings, columns, console.width)
    if sum(widths) + len(_GAP) * (len(widths) - 1) > console.width:
        _print_paragraphs(console, headings, columns)
        return
    fitted = [
        _fitted(heading, column, width, among if heading == "name" else ())
        for heading, column, width in zip(headings, columns, widths, strict=True)
    ]
    for number, cells in enumerate(zip(*fitted, strict=True)):
        _print_line(console, _GAP.join(cells).rstrip(), "" if number else "bold underline")


def _print_paragraphs(console: Console, headings: Sequence[str], columns: Sequence[Sequence[str]]) -> None:
    """The first column of text names each paragraph, and its heading stands above them all."""
    lead = next((at for at, heading in enumerate(headings) if not heading.startswith(">")), 0)
    for at, heading in enumerate(headings):
        if not heading.startswith(("<", ">")):
            short = shortened(columns[at][1:], max(_NARROWEST_TEXT, console.width - len(_GAP)))
            columns = [*columns[:at], [heading, *map(short.__getitem__, columns[at][1:])], *columns[at + 1 :]]
    labels, *rows = zip(*columns, strict=True)
    say_wrapped(console, labels[lead], "bold underline")
    for row in rows:
        say_wrapped(console, row[lead])
        facts = (f"{labels[at]} {cell}".strip() for at, cell in enumerate(row) if cell and at != lead)
        say_wrapped(console, "; ".join(facts), indent=_GAP)


def _widths(headings: Sequence[str], columns: Sequence[Sequence[str]], room: int) -> list[int]:
    """Narrow the widest column of text again and again, until the table fits or none can give more."""
    widths = [max(map(cell_len, column)) for column in columns]
    least = {
        at: max(_NARROWEST_TEXT, len(text)) for at, text in enumerate(headings) if text[:1] not in ("<", ">")
    }
    widths = [min(width, room) if at in least else width for at, width in enumerate(widths)]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - room):
        if giving := [at for at in least if widths[at] > least[at]]:
            widths[max(reversed(giving), key=widths.__getitem__)] -= 1
    return widths


def _fitted(heading: str, column: Sequence[str], width: int, among: Collection[str]) -> list[str]:
    cells, letters = list(column), width
    while max(map(cell_len, cells)) > width:  # more than once only for characters that are two cells wide
        short = shortened([*column, *map(printable, among)], letters)
        cells, letters = [short[cell] for cell in column], letters - 1
    padded = ((cell, " " * (width - cell_len(cell))) for cell in cells)
    return [space + cell if heading.startswith(">") else cell + space for cell, space in padded]


def _print_tree(console: Console, table: Table) -> None:
    """Only names give way when space is short."""
    lines = [[heading.lstrip(">") for heading in table.headings], *table.rows]
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*lines, strict=True))
    room = console.width - sum(width + len(_GAP) for width in widths)
    for position, (name, *numbers) in enumerate(lines):
        cells = [
            _end_of(name, min(name_width, max(_NARROWEST_LAYER, room))),
            *map(str.rjust, numbers, widths),
        ]
        say(console, _GAP.join(cells).rstrip(), "" if position else "underline")


def _end_of(indented_name: str, width: int) -> str:
    """Pad the name, or cut its start, because the end of a path is what tells it from its neighbours."""
    text, name = indented_name, indented_name.lstrip(" ")
    indent = " " * min(len(text) - len(name), width // 2)
    name = name[-width:]
    while cell_len(text) > width:
        text, name = f"{indent}…{name}", name[1:]
    return text + " " * (width - cell_len(text))


def _is_stdout(path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(Path(path).stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def _has_edge(console: Console) -> bool:
    return console.is_terminal or "COLUMNS" in os.environ


def _print_line(console: Console, line: str, style: str) -> None:
    console.print(Text(line, style), soft_wrap=True)


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yield a function that takes `advance`, or anything else that rich's `Progress.update` does.

    The bar is drawn only in that call, so no thread disturbs a measurement.
    """
    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        yield functools.partial(bar.update, bar.add_task(label, total=total), refresh=True)


@contextmanager
def progress_steps() -> Iterator[Callable[[int, int, str], None]]:
    """Yield a function that shows the steps done, the steps in all (0 if unknown), and what they are."""
    with progress_bar("", None) as show:
        yield lambda done, total, what: show(
            completed=done, total=total or done + 1, description=escape(printable(what))
        )
