"""What the results of analyses have in common."""

from __future__ import annotations

import json

import pyarrow as pa


class Result:
    """Adds `to_json` to a dataclass whose fields are Arrow tables and plain values."""

    def to_json(self) -> str:
        fields = {k: _rows(v) if isinstance(v, pa.Table) else v for k, v in vars(self).items()}
        return json.dumps(fields, indent=1, allow_nan=False)


def _rows(table: pa.Table) -> list[dict[str, object]]:
    """Arrow gives a map as a list of pairs, and JSON should have an object."""
    maps = [field.name for field in table.schema if pa.types.is_map(field.type)]
    return [row | {name: dict(row[name] or ()) for name in maps} for row in table.to_pylist()]
