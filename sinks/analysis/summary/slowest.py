"""Keeps the slowest requests, calls and runs of a log, and ordinary ones, for a summary's table `slowest`."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from statistics import median_low

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.advice.causes import Explanation, Request
from sinks.analysis.advice.stalls import cause_of
from sinks.analysis.facts import SHAPE, attribute_text, facts_of, size_class
from sinks.analysis.identity import OPERATOR_COLUMNS, ModelIdentity, Models
from sinks.analysis.rows import INVOKES, Rows, Tally
from sinks.analysis.runs import (
    COLUMNS,
    LOT_LIMIT,
    NOBODY,
    Numbers,
    PlacedEvents,
    hashed,
    scrambled,
)
from sinks.analysis.scan import Log, scan
from sinks.analysis.summary.calls import CallTotals
from sinks.arrow.catalog import Row
from sinks.arrow.schema import CALLS, SEGMENTED

PEERS = 15
_MAX_PENDING_TABLES = 8
_EVENT_COLUMNS = (
    "model", "event_id", "parent_id", "tag", "event_type", "metadata1", "metadata2", "start_ns",
    "duration_ns", "status", "plan", "cold", "phase", "detail",
)  # fmt: skip


_CAUSES = 3
_ENOUGH_PEERS = 3
_SPARE = 3  # some of the slowest lie inside others, and a request may have several slow runs
_MAX_CALLS = 50


class SlowestRuns(Tally):
    """Keeps the events of the slowest runs, with cold and failed ones, since callers waited for those too.

    Runs that begin with the same model and plan have one *route*. For each route it keeps its slowest, and
    for each class of input size a few runs drawn by lot.
    """

    columns = (*COLUMNS, "detail", "start_ns")

    def __init__(self, log: Log, count: int, place_of: Callable[[str], str]) -> None:
        """Requests are compared only with those whose source has the same `place_of`."""
        self.count = count
        self.totals: Counter[tuple[int, int]] = Counter()
        """How many requests each route had of each class of size."""
        self._models, self._place_of = log.models, place_of
        self._tables: list[pa.Table] = []

    def add(self, events: PlacedEvents) -> None:
        batch, run = events.batch, events.numbers("run")
        invokes = np.flatnonzero(events.is_invoke & (run != NOBODY))
        if not invokes.size:
            return
        request = events.run_numbers()
        starts = np.flatnonzero(np.diff(request[invokes], prepend=NOBODY))
        start_ns = events.numbers("start_ns")[invokes]
        end_ns = np.maximum.reduceat(start_ns + events.numbers("duration_ns")[invokes], starts)
        index, shapes = Rows(batch.select(["detail"]).take(invokes), INVOKES).values(SHAPE)
        elements = np.array([found.elements if found else 0 for found in shapes], np.float64)[index]
        is_odd = np.logical_or.reduceat(
            (events.is_cold | events.is_failed | events.is_outlier)[invokes], starts
        )
        has_no_model = events.numbers("model")[invokes] == NOBODY
        first = invokes[np.lexsort((start_ns, has_no_model, request[invokes]))[starts]]
        beginnings = events.part(first, "source", "model", "plan")
        requests = pa.table(
            {
                "source": batch["source"].take(first).cast(pa.string()),
                "run": run[first],
                "duration_ns": end_ns - np.minimum.reduceat(start_ns, starts),
                "route": beginnings.mapped(self._route, "source", "model", "plan"),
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

    def merge(self, other: SlowestRuns) -> None:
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
        routes = requests["route"].to_numpy()[slowest_first]
        for own in np.unique(routes):
            is_kept[slowest_first[routes == own][: _SPARE * self.count]] = True
        return slowest_first[is_kept[slowest_first]]

    def _route(self, source: str, model: int | None, plan: str) -> int:
        return hashed(self._place_of(source), self._models.of(source, model).number, plan)


class _Explained:
    """Explains the runs whose events were kept, when asked."""

    def __init__(self, slowest: SlowestRuns, models: Models) -> None:
        self._totals, self._models, self._kept = slowest.totals, models, slowest.kept()
        self._rows = self._kept.drop_columns("events").to_pylist() if self._kept else []
        self._runs: dict[int, Request] = {}
        self.places = {(row["source"], row["run"]): at for at, row in enumerate(self._rows)}
        """The position of each run, by its source and number, the slowest first."""
        self._drawn: dict[tuple[int, int], list[int]] = defaultdict(list)
        for at in sorted(range(len(self._rows)), key=lambda at: self._rows[at]["lot"]):
            self._drawn[self._rows[at]["route"], self._rows[at]["size_class"]].append(at)

    def run_at(self, at: int) -> Request:
        if at not in self._runs:
            assert self._kept is not None
            events = pa.RecordBatch.from_struct_array(self._kept["events"][at].values).to_pylist()
            self._runs[at] = Request(self._rows[at] | {"events": events}, self._models)
        return self._runs[at]

    def explanation(self, at: int) -> Explanation:
        run, route, size = self.run_at(at), self._rows[at]["route"], self._rows[at]["size_class"]
        peers = partial(self._peers, at, route)
        alike = peers(size) or peers(size - 1) or peers(size + 1)
        same = [peer for peer in alike if peer.shapes == run.shapes]
        alike = same if len(same) >= _ENOUGH_PEERS else alike
        usual_size = self._median_size(route)
        return Explanation(run, alike, alike if usual_size >= size and alike else peers(usual_size))

    def _peers(self, but: int, route: int, size: int) -> list[Request]:
        drawn = self._drawn[route, size][:PEERS]
        return [self.run_at(at) for at in drawn if at != but and self._rows[at]["lot"] < LOT_LIMIT]

    def _median_size(self, route: int) -> int:
        counts = sorted((size, count) for (found, size), count in self._totals.items() if found == route)
        left = sum(count for _, count in counts) / 2
        return next(size for size, count in counts if (left := left - count) <= 0)


class SlowestRows(Tally):
    """Keeps the slowest rows of "calls" or "requests", and a few ordinary ones drawn by lot.

    It does so for each *kind*: a request's name, or a call's model and whether it is a block or in a request.
    """

    def __init__(self, log: Log, table: str, count: int) -> None:
        self.table, self.columns = table, tuple(SEGMENTED[table].names)
        self.slowest: dict[object, list[Row]] = {}
        self.peers: dict[object, list[Row]] = {}
        self.has_nested = False
        self._models, self._count = log.models, _SPARE * count

    def add(self, rows: Rows) -> None:
        if rows.batch["start_ns"].null_count:  # an older optap only counted these
            rows = Rows(rows.batch.filter(rows.batch["start_ns"].is_valid()), rows.table)
        is_odd, lots = rows.numbers("status") != 0, scrambled(rows.numbers("start_ns"))
        if self.table == "requests":
            self.has_nested |= rows.batch["outer"].null_count < len(rows)
            kinds = rows.split("name")
        else:
            is_odd |= rows.numbers("cold")
            kinds = rows.split(rows.models(self._models), "block", rows.numbers("request") != NOBODY)
        for kind, own in kinds:
            slowest = _lowest(own, -rows.numbers("duration_ns"), self._count)
            peers = _lowest(own[~is_odd[own]], lots, PEERS)
            drawn = zip(rows.batch.take(peers).to_pylist(), lots[peers].tolist(), strict=True)
            self._keep(kind, rows.batch.take(slowest).to_pylist(), [row | {"lot": lot} for row, lot in drawn])

    def merge(self, other: SlowestRows) -> None:
        self.has_nested |= other.has_nested
        for kind, slowest in other.slowest.items():
            self._keep(kind, slowest, other.peers[kind])

    def _keep(self, kind: object, slowest: list[Row], peers: list[Row]) -> None:
        self.slowest[kind] = heapq.nsmallest(self._count, self.slowest.get(kind, []) + slowest, key=_rank)
        self.peers[kind] = heapq.nsmallest(
            PEERS, self.peers.get(kind, []) + peers, key=lambda row: row["lot"]
        )


def _lowest(rows: Numbers, values: Numbers, count: int) -> Numbers:
    return rows if len(rows) <= count else rows[np.argpartition(values[rows], count)[:count]]


def _rank(row: Row) -> tuple[int, str, int]:
    return -row["duration_ns"], row["source"], row["start_ns"]


class _InnerRequests(Tally):
    """Finds the requests that lie directly inside some others."""

    table = "requests"
    columns = ("request", "outer")

    def __init__(self, log: Log, outer: Collection[int]) -> None:
        self._outer = list(outer)
        self.outer_of: dict[int, int] = {}

    def add(self, rows: Rows) -> None:
        inner = np.flatnonzero(np.isin(rows.numbers("outer"), self._outer))
        self.outer_of.update(zip(rows.at(inner, "request"), rows.at(inner, "outer"), strict=True))

    def merge(self, other: _InnerRequests) -> None:
        self.outer_of |= other.outer_of


class _CallsOfRequests(Tally):
    """Keeps the longest calls of some requests, and adds up all of them by model."""

    table = "calls"
    columns = tuple(CALLS.names)

    def __init__(self, log: Log, owners: Mapping[int, int]) -> None:
        """`owners` maps each of the requests, and each that lies inside one, to that request."""
        self._models, self._owners = log.models, owners
        self.longest: dict[int, list[Row]] = defaultdict(list)
        self.by_model: dict[tuple[int, ModelIdentity], Counter[str]] = defaultdict(Counter)
        """The number of `calls` and their `duration_ns`, for each request and model."""

    def add(self, rows: Rows) -> None:
        is_wanted = np.isin(rows.numbers("request"), list(self._owners))
        for call in rows.batch.filter(is_wanted).to_pylist():
            owner, model = self._owners[call["request"]], self._models.of(call["source"], call["model"])
            self.longest[owner].append(call)
            if model.number is not None:
                self.by_model[owner, model].update(calls=1, duration_ns=call["duration_ns"])
        self.compact()

    def compact(self) -> None:
        for calls in self.longest.values():
            calls[:] = heapq.nsmallest(_MAX_CALLS, calls, key=_rank)

    def merge(self, other: _CallsOfRequests) -> None:
        for owner, calls in other.longest.items():
            self.longest[owner] += calls
        for key, sums in other.by_model.items():
            self.by_model[key].update(sums)
        self.compact()

    def parts_of(self, request: int) -> list[Row]:
        """Return a row for each model that a request called, the one with the most time first."""
        parts: list[Row] = [
            {"model": model.number, "name": model.name, **sums}
            for (owner, model), sums in self.by_model.items()
            if owner == request
        ]
        return sorted(parts, key=lambda part: -part["duration_ns"])


def slowest_rows(
    log: Log, runs: SlowestRuns, calls: SlowestRows, requests: SlowestRows, totals: CallTotals
) -> list[Row]:
    """Explain the slowest requests and calls outside any. Finding a request's calls takes another pass."""
    explained = _Explained(runs, log.models)
    found = [(row, requests.peers[name]) for name, rows in requests.slowest.items() for row in rows]
    for kind, rows in calls.slowest.items():
        found += [(row, calls.peers[kind]) for row in rows if row["request"] is None or not requests.slowest]
    found += [(row, []) for row in _runs_without_rows(explained, runs.count, totals)]
    listed: list[tuple[Row, list[Row]]] = []
    found.sort(key=lambda pair: _rank(pair[0]))
    for at, (row, peers) in enumerate(found):
        # What it lies in may itself lie in another, and so not be listed.
        if len(listed) < runs.count and not any(_lies_in(row, longer) for longer, _ in found[:at]):
            listed.append((row, [peer for peer in peers if _rank(peer) != _rank(row)]))
    inside = _calls_of(log, [row["request"] for row, _ in listed if "name" in row], requests.has_nested)
    rows = []
    for row, peers in listed:
        own = inside.longest[row["request"]] if "name" in row else [row]
        own = [_described(call, log, explained, totals) for call in own]
        rows.append(_row(row, peers, own, log))
        if "name" in row:
            rows[-1] |= {name: row[name] for name in ("name", "calls", "model_ns")}
            rows[-1] |= {"models": inside.parts_of(row["request"])}
            rows[-1]["outside_ns"] = row["duration_ns"] - row["model_ns"]
    return rows


def _runs_without_rows(explained: _Explained, count: int, totals: CallTotals) -> list[Row]:
    """Make up the rows of the slowest runs that are no calls, as a training step is none."""
    rows = []
    for at in list(explained.places.values())[:count]:
        run = explained.run_at(at)
        if run.plan == "training" or not totals.latency(run.model.number):
            row: Row = dict.fromkeys(CALLS.names) | {"status": int(run.is_failed), "cold": run.is_cold}
            same = "source", "run", "start_ns", "duration_ns", "cpu_ns", "gc_ns", "plan", "input_shapes"
            rows.append(row | {name: getattr(run, name) for name in same})
    return rows


def _lies_in(row: Row, longer: Row) -> bool:
    if row["source"] != longer["source"] or ("name" in row) != ("name" in longer):
        return False
    if "name" in row:
        return bool(row["outer"] == longer["request"])
    is_within = 0 <= row["start_ns"] - longer["start_ns"] <= longer["duration_ns"] - row["duration_ns"]
    is_same_run = row["run"] is not None and row["run"] == longer["run"]
    return is_same_run or bool(longer["block"] and is_within and row["thread"] == longer["thread"])


def _calls_of(log: Log, requests: list[int], has_nested: bool) -> _CallsOfRequests:
    owners = {request: request for request in requests}
    outer = requests if has_nested or log.sieve.is_filtering else []
    while outer:
        (inner,) = scan(log.whole(), partial(_InnerRequests, outer=outer))
        outer = [request for request in inner.outer_of if request not in owners]
        owners |= {request: owners[inner.outer_of[request]] for request in outer}
    gather = partial(_CallsOfRequests, owners=owners)
    return scan(log.whole(), gather)[0] if owners else gather(log)


def _described(call: Row, log: Log, explained: _Explained, totals: CallTotals) -> Row:
    """Add to a call's row what it takes to judge it."""
    at = explained.places.get((call["source"], call["run"]))
    run = None if at is None else explained.run_at(at)
    model = log.models.of(call["source"], call["model"])
    return call | {
        "model_name": model.name,
        "model_number": (run.model if run else model).number,
        "events": run,
        "explanation": None if at is None else explained.explanation(at),
        **totals.usual_for(model.number, call),
    }


def _row(slow: Row, peers: Sequence[Row], calls: Sequence[Row], log: Log) -> Row:
    source = log.catalog.row("sources", slow["source"])
    began = datetime.fromtimestamp((slow["start_ns"] + log.catalog.wall_offset_ns(slow["source"])) / 1e9, UTC)
    longest = calls[0] if calls else {}
    run, explanation = longest.get("events"), longest.get("explanation")
    attributes = (run.attributes if run else {}) | facts_of(longest.get("attributes"))
    attributes |= facts_of(slow["attributes"])
    usual_ns = (explanation and explanation.usual_ns) or longest.get("usual_ns")
    if "name" in slow:
        usual_ns = median_low(peer["duration_ns"] for peer in peers) if peers else None
    kind, sentence = cause_of(slow, peers, calls)
    operators_ns = explanation.operators_ns.most_common(_CAUSES) if explanation else []
    return {
        "source": slow["source"],
        "host": source.get("host"),
        "run": longest.get("run"),
        "time": began.isoformat(timespec="milliseconds"),
        "model": longest.get("model_number"),
        "plan": run.plan if run else longest.get("plan"),
        "cold": any(call["cold"] for call in calls) or bool(run and run.is_cold),
        "failed": bool(slow["status"]),
        "duration_ns": slow["duration_ns"],
        "causes": [dict(zip(OPERATOR_COLUMNS, key, strict=True), excess_ns=ns) for key, ns in operators_ns],
        "pid": source.get("pid"),
        "attributes": {name: attribute_text(value) for name, value in attributes.items()},
        "input_shapes": longest.get("input_shapes") or (run and run.input_shapes),
        "cpu_ns": slow.get("cpu_ns"),
        "gc_ns": slow["gc_ns"],
        "trace_id": slow.get("trace_id") or (run and run.trace_id),
        "usual_ns": usual_ns,
        "cause_kind": kind,
        "cause": sentence,
        "request": slow["request"],
    }
