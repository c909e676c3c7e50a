"""Lays out one run: a real one as a timeline with lanes, and the mean one as a flame graph of layers."""

from __future__ import annotations

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import SUBGRAPH_TAG
from sinks.analysis.facts import facts_of
from sinks.analysis.identity import OperatorKey
from sinks.analysis.report.charts import Axis
from sinks.analysis.report.wording import moment, operator_label, round_duration
from sinks.analysis.runs import NOBODY, Numbers, PlacedEvents
from sinks.analysis.scan import Log
from sinks.analysis.wording import duration, grouped
from sinks.arrow.catalog import Catalog, Row
from sinks.layer_names import NO_LAYER
from sinks.text import counted

_MAX_SPANS = 200
_MAX_LANES = {"scope": 8, "model": 4, "operator": 8}
_REST = {"scope": "other scopes", "model": "other models", "operator": "other types"}
_NAMED_OPERATORS = 3
_NOTABLE_PART_OF_RUN = 0.02
_ADJOINING_NS = 1_000_000


_LEAST_SHARE = 0.0005
_HUES = 8


class Example(NamedTuple):
    """One run: its duration, its `invoke` event, and the events that a timeline of it may show."""

    duration_ns: int
    run: Row
    surroundings: pa.RecordBatch

    @classmethod
    def at(cls, batch: pa.RecordBatch, row: int) -> Example:
        """Keep the events of the run's request, and those of its thread that belong to no run."""
        (run,) = batch.slice(row, 1).to_pylist()
        is_loose = pc.and_(pc.is_null(batch["run"]), pc.equal(batch["thread"], run["thread"]))
        is_near = pc.or_kleene(is_loose, pc.equal(batch["run"], run["run"]))
        return cls(
            run["duration_ns"], run, batch.filter(pc.and_(is_near, pc.equal(batch["source"], run["source"])))
        )


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    tip: str


class Lane(NamedTuple):
    kind: str
    """One of "scope", "model" and "operator"."""
    name: str
    total_ns: int
    spans: list[Span]


@dataclass(frozen=True)
class Timeline:
    run: Row
    """The `invoke` event, with its `time`, `host`, `pid`, and the `facts` that it recorded."""
    axis: Axis
    lanes: list[Lane]
    hidden_spans: int
    """How many spans were too short to earn a place."""
    operators: list[Row]
    """The operators that most exceeded their usual time, with `run_ns` and `usual_ns`."""
    longest: Row | None
    """The operator that took the most time, described likewise."""


def timeline_of(example: Example, operators: Mapping[OperatorKey, Row], log: Log) -> Timeline:
    """Lay out a run. `operators` are the summary's rows, with `short_name` and `usual_ns`."""
    run, events = example.run, PlacedEvents(example.surroundings)
    start_ns, end_ns = _with_neighbours(events, *_window(events, run))
    begins_ns = events.numbers("start_ns")
    # An event belongs with its `invoke`, because some engines' start times are only estimates.
    anchors_ns = np.where(events.is_scope, begins_ns, begins_ns[events.owner])
    is_inside = (anchors_ns >= start_ns) & (anchors_ns <= end_ns) & (_ends_ns(events) <= end_ns)
    is_inside |= events.numbers("event_id")[events.owner] == run["event_id"]
    is_part = events.is_operator if (is_inside & events.is_operator).any() else events.is_kernel
    kinds = {
        "scope": _is_users_scope(events),
        "model": events.is_invoke & (events.numbers("model") != NOBODY),
    }
    lanes: list[Lane] = []
    hidden_spans, run_ns = 0, Counter[OperatorKey]()
    for kind, is_kind in (kinds | {"operator": is_part}).items():
        rows = np.flatnonzero(is_inside & is_kind & (events.numbers("duration_ns") > 0))
        rows = rows[np.argsort(-events.numbers("duration_ns")[rows], kind="stable")]
        found = events.batch.take(rows).to_pylist()
        for event, self_ns in zip(found, events.self_ns[rows].tolist(), strict=True):
            name = log.models.of(run["source"], event["model"]).name if kind == "model" else event["tag"]
            event |= {"lane": name, "title": name, "self_ns": self_ns}
            if kind == "operator" and (operator := operators.get(key := log.models.operator_of(event))):
                event["title"] = f"{operator_label(operator)} {operator['short_name']}"
                run_ns[key] += self_ns
        lanes += _lanes(kind, found, start_ns)
        hidden_spans += max(0, len(found) - _MAX_SPANS)
    excess_ns = Counter({key: ns - operators[key]["usual_ns"] for key, ns in run_ns.items()})
    least_ns = run["duration_ns"] * _NOTABLE_PART_OF_RUN
    named = [
        operators[key] | {"run_ns": run_ns[key]}
        for key, ns in excess_ns.most_common(_NAMED_OPERATORS)
        if ns > least_ns
    ]
    axis = Axis("", 0, max(1, end_ns - start_ns), round_duration)
    longest = next((operators[key] | {"run_ns": ns} for key, ns in run_ns.most_common(1)), None)
    return Timeline(_described(run, log.catalog), axis, lanes, hidden_spans, named, longest)


def _window(events: PlacedEvents, run: Row) -> tuple[int, int]:
    """Return the start and end of the widest scope or request that holds no other run of this model."""
    starts_ns, ends_ns = events.numbers("start_ns"), _ends_ns(events)
    window = run["start_ns"], run["start_ns"] + run["duration_ns"]
    is_twin = events.is_invoke & (
        events.numbers("model") == (NOBODY if run["model"] is None else run["model"])
    )
    is_around = (
        (events.is_invoke | _is_users_scope(events)) & (starts_ns <= window[0]) & (ends_ns >= window[1])
    )
    for at in sorted(np.flatnonzero(is_around), key=lambda at: ends_ns[at] - starts_ns[at]):
        if np.count_nonzero(is_twin & (starts_ns >= starts_ns[at]) & (ends_ns <= ends_ns[at])) == 1:
            window = int(starts_ns[at]), int(ends_ns[at])
    return window


def _with_neighbours(events: PlacedEvents, start_ns: int, end_ns: int) -> tuple[int, int]:
    """Widen a window by the scopes outside any run that come just before it and just after it."""
    starts_ns, ends_ns = events.numbers("start_ns"), _ends_ns(events)
    is_loose = _is_users_scope(events) & (events.numbers("run") == NOBODY)
    earlier = np.flatnonzero(is_loose & (ends_ns <= start_ns) & (ends_ns > start_ns - _ADJOINING_NS))
    later = np.flatnonzero(is_loose & (starts_ns >= end_ns) & (starts_ns < end_ns + _ADJOINING_NS))
    for side, distances_ns in ((earlier, -ends_ns), (later, starts_ns)):
        if side.size:
            at = side[distances_ns[side].argmin()]
            # A scope whose name the window already holds belongs to another request.
            if events.tag[at] not in events.tag[is_loose & (starts_ns >= start_ns) & (ends_ns <= end_ns)]:
                start_ns, end_ns = min(start_ns, int(starts_ns[at])), max(end_ns, int(ends_ns[at]))
    return start_ns, end_ns


def _ends_ns(events: PlacedEvents) -> Numbers:
    ends_ns: Numbers = events.numbers("start_ns") + events.numbers("duration_ns")
    return ends_ns


def _is_users_scope(events: PlacedEvents) -> Numbers:
    """Engines publish scopes too: a subgraph's, and a partition's, which names its backend."""
    is_own = pc.and_(pc.not_equal(events.batch["tag"], SUBGRAPH_TAG), pc.equal(events.batch["backend"], ""))
    is_users: Numbers = events.is_scope & is_own.fill_null(True).to_numpy(zero_copy_only=False)
    return is_users


def _lanes(kind: str, longest_first: list[Row], start_ns: int) -> list[Lane]:
    """Give the costliest names a lane each, and the rest one more."""
    totals_ns: Counter[str] = Counter()
    for event in longest_first:
        totals_ns[event["lane"]] += event["self_ns"]
    own = dict(totals_ns.most_common(_MAX_LANES[kind]))
    spans: dict[str | None, list[Span]] = defaultdict(list)
    for event in longest_first[:_MAX_SPANS]:
        began_ns, tip = event["start_ns"] - start_ns, f"{event['title']}\n{duration(event['duration_ns'])}"
        lane = event["lane"] if event["lane"] in own else None
        spans[lane].append(Span(began_ns, began_ns + event["duration_ns"], tip))
    lanes = [Lane(kind, name, total_ns, spans[name]) for name, total_ns in own.items()]
    if kind != "operator":
        lanes.sort(key=lambda lane: min(lane.spans, default=Span(0, 0, "")).start_ns)
    if len(totals_ns) > len(own):
        rest = f"{len(totals_ns) - len(own):,} {_REST[kind]}"
        lanes.append(Lane(kind, rest, totals_ns.total() - sum(own.values()), spans[None]))
    return lanes


def _described(run: Row, catalog: Catalog) -> Row:
    source = catalog.row("sources", run["source"])
    return run | {
        "time": moment(run["start_ns"] + catalog.wall_offset_ns(run["source"])),
        "host": source.get("host"),
        "pid": source.get("pid"),
        "facts": facts_of(run["detail"]),
    }


class Box(NamedTuple):
    label: str
    per_run_ns: int
    tip: str
    hue: int | None
    """The number of its colour, or None for grey."""
    children: list[Box]


def flame_of(section: Row, layers: list[Row], operators: list[Row]) -> Box:
    """Return the box of a whole run. Boxes too thin to see are left out, which leaves a gap."""
    layers_in = grouped((row for row in layers if row["repeats"] == 1), lambda row: row["parent"])
    operators_in = grouped(operators, lambda row: row["layer"] or f"{NO_LAYER}/{row['type']}")
    typical_ns = max(1, section["typical_ns"])

    def box(label: str, title: str, per_run_ns: int, children: list[Box]) -> Box:
        tip = f"{title}\n{duration(per_run_ns)} per run, {per_run_ns / typical_ns:.1%}"
        # Alike blocks, whose names differ only in a number, get one colour.
        hue = zlib.crc32(re.sub(r"[\d_.# ]", "", label).encode()) % _HUES
        return Box(
            label, per_run_ns, tip, hue, [c for c in children if c.per_run_ns > _LEAST_SHARE * typical_ns]
        )

    def inside(name: str | None) -> list[Box]:
        boxes = []
        for layer in layers_in[name]:
            title = f"{layer['name']}\n{counted(layer['operators'], 'operator')}"
            boxes.append(box(layer["label"], title, layer["per_run_ns"], inside(layer["name"])))
        for row in operators_in[name] if name else ():
            boxes.append(
                box(operator_label(row), f"{operator_label(row)} {row['short_name']}", row["per_run_ns"], [])
            )
        return boxes

    parts = inside(None)
    rest_ns = typical_ns - sum(part.per_run_ns for part in parts)
    title = "Outside operators: copies, the engine's own work, and observing"
    parts.append(box("outside operators", title, rest_ns, [])._replace(hue=None))
    whole = box(f"the mean run without stalls, {duration(typical_ns)}", section["name"], typical_ns, parts)
    # Operators that ran side by side add up to more than the run.
    return whole._replace(hue=None, per_run_ns=typical_ns - min(0, rest_ns))
