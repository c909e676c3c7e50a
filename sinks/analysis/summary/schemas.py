"""The columns of a summary's tables, which docs/analysis.md explains."""

from __future__ import annotations

import pyarrow as pa

from sinks.analysis.identity import OPERATOR_COLUMNS
from sinks.analysis.layers import LAYERS_SCHEMA, OPERATOR_FACT_COLUMNS

_TEXT, _INT, _SHARE = pa.string(), pa.int64(), pa.float64()
_STATISTICS = dict.fromkeys(("count", "median_ns", "p95_ns", "p99_ns", "mean_ns"), _INT)
_PART = {"per_run_ns": _INT, "share": _SHARE}
_OPERATOR = {"section": _INT, "model": _INT, "subgraph": _INT, "index": _INT, "phase": _TEXT, "type": _TEXT}
_OPERATOR |= {"name": _TEXT, "backend": _TEXT, **_STATISTICS, **_PART}
_CAUSE = {name: _OPERATOR[name] for name in OPERATOR_COLUMNS}

SCHEMAS = {
    "sections": pa.schema(
        {"section": _INT, "model": _INT, "name": _TEXT, "hash": _TEXT, "properties": _TEXT, "plan": _TEXT}
        | {"group": _TEXT}
        | {"warm_runs": _INT, "cold_runs": _INT, "failed_runs": _INT, **_STATISTICS, "unattributed_ns": _INT}
        | {f"unobserved_{name}": _INT for name in _STATISTICS}
        | {"unobserved_failed_runs": _INT, "felt_median_ns": _INT, "rounding_ns": _INT}
    ),
    "operators": pa.schema(_OPERATOR | OPERATOR_FACT_COLUMNS),
    "layers": LAYERS_SCHEMA,
    "kernels": pa.schema(_OPERATOR),
    "types": pa.schema(
        {"section": _INT, "type": _TEXT, "phase": _TEXT, "operators": _INT, **_STATISTICS, **_PART}
    ),
    "scopes": pa.schema({"section": _INT, "name": _TEXT, **_STATISTICS, **_PART}),
    "sizes": pa.schema(
        {"section": _INT, "smallest": _TEXT, "largest": _TEXT, "min_elements": _INT, "max_elements": _INT}
        | _STATISTICS
    ),
    "slowest": pa.schema(
        {"source": _TEXT, "host": _TEXT, "run": _INT, "time": _TEXT, "model": _INT, "plan": _TEXT}
        | {"cold": pa.bool_(), "failed": pa.bool_(), "duration_ns": _INT}
        | {"causes": pa.list_(pa.struct({**_CAUSE, "excess_ns": _INT}))}
        | {"pid": _INT, "attributes": pa.map_(_TEXT, _TEXT), "input_shapes": pa.list_(pa.list_(_INT))}
        | {"cpu_ns": _INT, "gc_ns": _INT, "trace_id": _TEXT, "usual_ns": _INT}
        | {"cause_kind": _TEXT, "cause": _TEXT}
    ),
}
