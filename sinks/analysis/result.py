"""What the results of analyses have in common."""

from __future__ import annotations

import json

import pyarrow as pa


class Result:
    """Adds `to_json` to a dataclass whose fields are Arrow tables and plain values."""

    def to_json(self) -> str:
        fields = {k: v.to_pylist() if isinstance(v, pa.Table) else v for k, v in vars(self).items()}
        return json.dumps(fields, indent=1, allow_nan=False)
