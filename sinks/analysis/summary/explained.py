"""The rows of a summary's table `slowest`."""

from __future__ import annotations

from collections import defaultdict
from datetime import UTC, datetime
from functools import cache

import pyarrow as pa

from sinks.analysis.facts import attribute_text
from sinks.analysis.identity import OPERATOR_COLUMNS, Models
from sinks.analysis.summary.causes import Explanation
from sinks.analysis.summary.request import Request
from sinks.analysis.summary.slowest import PEERS, SlowestRequests
from sinks.arrow.catalog import Catalog, Row

_CAUSES = 3
_ENOUGH_PEERS = 3


def slowest_rows(slowest: SlowestRequests, catalog: Catalog, models: Models) -> list[Row]:
    if (kept := slowest.kept()) is None:
        return []
    classes = list(zip(kept["route"].to_pylist(), kept["size_class"].to_pylist(), strict=True))
    drawn: dict[tuple[int, int], list[int]] = defaultdict(list)
    for at in kept["lot"].to_numpy().argsort(kind="stable").tolist():
        drawn[classes[at]].append(at)

    @cache
    def request_at(at: int) -> Request:
        return _request(kept, at, models)

    def peers(kind: tuple[int, int], but: int) -> list[Request]:
        found = [request_at(at) for at in drawn[kind][:PEERS] if at != but]
        return [peer for peer in found if not (peer.is_cold or peer.is_failed)]

    rows = []
    for at, (route, size) in enumerate(classes[: slowest.count]):
        request = request_at(at)
        alike = peers((route, size), at) or peers((route, size - 1), at) or peers((route, size + 1), at)
        same = [peer for peer in alike if peer.shapes == request.shapes]
        alike = same if len(same) >= _ENOUGH_PEERS else alike
        usual_size = _median_size(slowest, route)
        usual = alike if usual_size >= size and alike else peers((route, usual_size), at)
        rows.append(_row(request, Explanation(request, alike, usual), catalog))
    return rows


def _request(kept: pa.Table, at: int, models: Models) -> Request:
    (row,) = kept.slice(at, 1).drop_columns("events").to_pylist()
    return Request(
        row | {"events": pa.RecordBatch.from_struct_array(kept["events"][at].values).to_pylist()}, models
    )


def _median_size(slowest: SlowestRequests, route: int) -> int:
    counts = sorted((size, count) for (found, size), count in slowest.totals.items() if found == route)
    left = sum(count for _, count in counts) / 2
    return next(size for size, count in counts if (left := left - count) <= 0)


def _row(request: Request, explanation: Explanation, catalog: Catalog) -> Row:
    source = catalog.row("sources", request.source)
    began = datetime.fromtimestamp((request.start_ns + catalog.wall_offset_ns(request.source)) / 1e9, UTC)
    return {
        "source": request.source,
        "host": source.get("host"),
        "run": request.run,
        "time": began.isoformat(timespec="milliseconds"),
        "model": request.model.number,
        "plan": request.plan,
        "cold": request.is_cold,
        "failed": request.is_failed,
        "duration_ns": request.duration_ns,
        "causes": [
            dict(zip(OPERATOR_COLUMNS, key, strict=True), excess_ns=excess_ns)
            for key, excess_ns in explanation.operators_ns.most_common(_CAUSES)
        ],
        "pid": source.get("pid"),
        "attributes": {name: attribute_text(value) for name, value in request.attributes.items()},
        "input_shapes": request.input_shapes,
        "cpu_ns": request.cpu_ns,
        "gc_ns": request.gc_ns,
        "trace_id": request.trace_id,
        "usual_ns": explanation.usual_ns,
        "cause_kind": explanation.kind,
        "cause": explanation.sentence,
    }
