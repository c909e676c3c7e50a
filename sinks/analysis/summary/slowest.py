"""Keeps the slowest requests of a log and a sample of ordinary ones, for a summary's table `slowest`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.advice.causes import Explanation, Request
from sinks.analysis.facts import attribute_text, request_numbers, shapes_at, size_class
from sinks.analysis.identity import OPERATOR_COLUMNS, Models
from sinks.analysis.runs import LOT_LIMIT, NOBODY, Numbers, PlacedEvents, codes, groups_of, hashed
from sinks.arrow.catalog import Catalog, Row

PEERS = 15
_MAX_PENDING_TABLES = 8
_EVENT_COLUMNS = (
    "model", "event_id", "parent_id", "tag", "event_type", "metadata1", "metadata2", "start_ns",
    "duration_ns", "status", "plan", "cold", "phase", "detail",
)  # fmt: skip


_CAUSES = 3
_ENOUGH_PEERS = 3


class SlowestRequests:
    """Keeps the `count` slowest requests, with cold and failed ones, since callers waited for those too.

    Requests that begin with the same model and plan have one *route*. For each route and class of input size
    it also keeps a few requests drawn by lot.
    """

    def __init__(self, count: int, models: Models, place_of: Callable[[str], str]) -> None:
        """Requests are compared only with those whose source has the same `place_of`."""
        self.count = count
        self.totals: Counter[tuple[int, int]] = Counter()
        """How many requests each route had of each class of size."""
        self._models, self._place_of = models, place_of
        self._tables: list[pa.Table] = []

    def add(self, events: PlacedEvents) -> None:
        batch, run = events.batch, events.numbers("run")
        invokes = np.flatnonzero(events.is_invoke & (run != NOBODY))
        if not invokes.size:
            return
        request = request_numbers(batch)
        starts = np.flatnonzero(np.diff(request[invokes], prepend=NOBODY))
        start_ns = events.numbers("start_ns")[invokes]
        end_ns = np.maximum.reduceat(start_ns + events.numbers("duration_ns")[invokes], starts)
        index, shapes = shapes_at(batch, invokes)
        elements = np.array([found.elements if found else 0 for found in shapes], np.float64)[index]
        is_odd = np.logical_or.reduceat((events.is_cold | events.is_failed)[invokes], starts)
        has_no_model = events.numbers("model")[invokes] == NOBODY
        first = invokes[np.lexsort((start_ns, has_no_model, request[invokes]))[starts]]
        requests = pa.table(
            {
                "source": batch["source"].take(first).cast(pa.string()),
                "run": run[first],
                "duration_ns": end_ns - np.minimum.reduceat(start_ns, starts),
                "route": self._routes(events, first),
                "size_class": size_class(np.add.reduceat(elements, starts)),
                "lot": events.lots(first, "run") | is_odd * LOT_LIMIT,
            }
        )
        for row in requests.group_by(["route", "size_class"]).aggregate([([], "count_all")]).to_pylist():
            self.totals[row["route"], row["size_class"]] += row["count_all"]
        kept = self._worth_keeping(requests)
        columns = [batch[name] for name in _EVENT_COLUMNS]
        rows = pa.StructArray.from_arrays([*columns, pa.array(events.self_ns)], [*_EVENT_COLUMNS, "self_ns"])
        offsets = np.flatnonzero(np.diff(request, prepend=NOBODY, append=NOBODY))
        whole = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), rows).take(request[first[kept]])
        self._keep([requests.take(kept).append_column("events", whole)])

    def merge(self, other: SlowestRequests) -> None:
        self.totals.update(other.totals)
        self._keep(other._tables)

    def kept(self) -> pa.Table | None:
        """Return the kept requests, slowest first, each with the list of its `events`."""
        if len(self._tables) > 1:
            requests = pa.concat_tables(self._tables)
            self._tables = [requests.take(self._worth_keeping(requests))]
        return self._tables[0] if self._tables else None

    def _keep(self, tables: list[pa.Table]) -> None:
        self._tables += tables
        if len(self._tables) > _MAX_PENDING_TABLES:
            self.kept()

    def _worth_keeping(self, requests: pa.Table) -> Numbers:
        route, size, lot = (requests[name].to_numpy() for name in ("route", "size_class", "lot"))
        drawn = np.lexsort((lot, size, route))
        route, size = route[drawn], size[drawn]
        is_kept = np.ones(len(drawn), bool)
        is_kept[drawn[PEERS:]] = (route[PEERS:] != route[:-PEERS]) | (size[PEERS:] != size[:-PEERS])
        order = [("duration_ns", "descending"), ("source", "ascending"), ("run", "ascending")]
        slowest_first: Numbers = pc.sort_indices(requests, order).to_numpy().astype(np.int64)
        is_kept[slowest_first[: self.count]] = True
        return slowest_first[is_kept[slowest_first]]

    def _routes(self, events: PlacedEvents, rows: Numbers) -> Numbers:
        """Return a hash of each row's route."""
        plan = codes(events.batch["plan"].take(rows))
        group, examples = groups_of([events.source[rows], events.numbers("model")[rows], plan])
        routes = [
            hashed(
                self._place_of(row["source"]),
                self._models.of(row["source"], row["model"]).number,
                row["plan"],
            )
            for row in events.batch.select(["source", "model", "plan"]).take(rows[examples]).to_pylist()
        ]
        found: Numbers = np.array(routes)[group]
        return found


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
