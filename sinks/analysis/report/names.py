"""How the page names operators and tensors."""

from __future__ import annotations

from sinks.analysis.shortening import shortened
from sinks.arrow.catalog import Row

_NAME_CHARACTERS = 52


def with_short_names(rows: list[Row]) -> list[Row]:
    """Return the rows with `short_name` added, which keeps what tells a name from the others."""
    short = shortened((row["name"] or "" for row in rows), _NAME_CHARACTERS)
    return [row | {"short_name": short[row["name"] or ""]} for row in rows]


def operator_label(operator: Row) -> str:
    """Name an operator by its type and its number in the model's file, if it has one."""
    phase = f" ({operator['phase']})" if operator["phase"] not in ("", "forward", None) else ""
    if operator["index"] < 0:
        return f"{operator['type']}{phase}, unmapped"
    subgraph = f" of subgraph {operator['subgraph']}" if operator["subgraph"] else ""
    return f"{operator['type']} #{operator['index']}{subgraph}{phase}"
