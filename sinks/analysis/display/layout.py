"""The lines and tables that show a result, and their forms as plain text and as HTML."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

from sinks.analysis.wording import Row, shortened
from sinks.text import printable

__all__ = ["Line", "Table"]

WIDE_COLUMNS = 100
_NAME_CHARACTERS = 48

Column = tuple[str, str, Callable[[Any], str]]
"""A heading, the key in a row, and what writes a value that is not None."""


class Line(NamedTuple):
    """Sentences that may be wrapped. An empty line parts what comes before it from what follows."""

    text: str = ""
    style: str = ""
    indent: str = ""


class Table(NamedTuple):
    headings: list[str]
    """One that starts with > is that of numbers, and one that starts with < that of text to keep whole."""
    rows: list[list[str]]
    among: Collection[str] = ()
    """The names from which those in the column "name" must stay apart when they are shortened."""
    is_tree: bool = False
    """Whether the first column is indented, and the others are numbers."""


class Layout:
    """Collects what is to be shown on a screen of some `width`. All its text is printable."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.blocks: list[Line | Table] = []
        self.is_cut = False
        """Whether some table lacks rows."""

    def gap(self) -> None:
        self.blocks.append(Line())

    def say(self, text: str, style: str = "", indent: str = "") -> None:
        if text:
            self.blocks.append(Line(printable(text), style, indent))

    def table(self, columns: Sequence[Column], rows: Sequence[Row], **options: Any) -> None:
        """Add a `Table` with these `options`, without the columns that are empty."""
        written = [
            [heading, *("" if row.get(key) is None else printable(write(row[key])) for row in rows)]
            for heading, key, write in columns
        ]
        if filled := [column for column in written if any(column[1:])]:
            headings, *cells = map(list, zip(*filled, strict=True))
            self.blocks.append(Table(headings, cells, **options))

    def as_text(self) -> str:
        lines = []
        for block in self.blocks:
            if isinstance(block, Line):
                lines.append(block.indent + block.text)
            else:
                lines += ("  ".join(cells).rstrip() for cells in zip(*_padded(block), strict=True))
        return "\n".join(lines).strip()

    def as_html(self) -> str:
        """Return plain elements, which take the notebook's own style."""
        parts = ['<div class="tex2jax_ignore mathjax_ignore">']  # so that "$" stays text
        for block in self.blocks:
            if isinstance(block, Line):
                text = f"<b>{escape(block.text)}</b>" if block.style else escape(block.text) or "&nbsp;"
                parts.append(f'<div style="margin-left:{len(block.indent)}ch">{text}</div>')
                continue
            sides = ["right" if heading.startswith(">") else "left" for heading in block.headings]
            parts.append("<table>")
            for number, row in enumerate(zip(*_padded(block), strict=True)):
                tag = "td" if number else "th"
                cells = (
                    f'<{tag} style="text-align:{side}">{escape(cell.strip())}</{tag}>'
                    for cell, side in zip(row, sides, strict=True)
                )
                parts.append(f"<tr>{''.join(cells)}</tr>")
            parts.append("</table>")
        return "\n".join([*parts, "</div>"])


def _padded(table: Table) -> Iterator[list[str]]:
    """Yield each column with its heading, in cells of one width."""
    for heading, *cells in zip(table.headings, *table.rows, strict=True):
        short = shortened(cells, _NAME_CHARACTERS)
        column = [heading.lstrip("<>"), *(short[cell] for cell in cells)]
        width = max(map(len, column))
        yield [cell.rjust(width) if heading.startswith(">") else cell.ljust(width) for cell in column]
