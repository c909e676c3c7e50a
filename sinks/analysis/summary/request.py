"""One request, with its time split among its scopes, its operators, waiting and garbage collection."""

from __future__ import annotations

from collections import Counter
from typing import Any

from instrument import RUN_TAG, SUBGRAPH_TAG, EventType
from sinks.analysis.facts import facts_of
from sinks.analysis.identity import Models, OperatorKey
from sinks.analysis.shapes import Shapes
from sinks.arrow.catalog import Row


class Request:
    """All the calls of one run, built from a row that `SlowestRequests` kept."""

    def __init__(self, row: Row, models: Models) -> None:
        self.source: str = row["source"]
        self.run: int = row["run"]
        self.duration_ns: int = row["duration_ns"]
        self._events = {event["event_id"]: event for event in row["events"]}
        invokes = sorted(filter(_is_invoke, self._events.values()), key=lambda event: event["start_ns"])
        facts = {event["event_id"]: facts_of(event["detail"]) for event in invokes}
        calls = [event for event in invokes if event["model"] is not None] or invokes
        longest = max(calls, key=lambda event: event["duration_ns"])
        self.model, self.plan = models.of(self.source, longest["model"]), longest["plan"]
        """Those of the call that took the longest."""
        self.calls, self.calls_ns = len(calls), sum(event["duration_ns"] for event in calls)
        self.start_ns: int = invokes[0]["start_ns"]
        self.is_cold = any(event["cold"] for event in invokes)
        self.is_failed = any(event["status"] for event in invokes)
        self.attributes: dict[str, Any] = {}
        for found in facts.values():
            self.attributes |= found.get("attributes") or {}
        self.trace_id = next((found["trace_id"] for found in facts.values() if found.get("trace_id")), None)
        all_shapes = [found["input_shapes"] for found in facts.values() if found.get("input_shapes")]
        self.elements = sum(Shapes.of(shapes).elements for shapes in all_shapes)
        self.input_shapes = max(all_shapes, key=Shapes.of, default=None)
        """Those of the call with the largest input."""
        self._add_up_clocks(facts)
        self.scopes_ns = self._own_times_of_scopes()
        """Each scope's time, less that of the scopes, calls and operators inside it."""
        self.operators_ns: Counter[OperatorKey] = Counter()
        # Kernels lie inside operators where there are both, and would count twice.
        for kind in (EventType.OPERATOR_INVOKE_EVENT, EventType.DELEGATE_OPERATOR_INVOKE_EVENT):
            for event in () if self.operators_ns else self._events.values():
                if event["event_type"] == kind:
                    self.operators_ns[models.operator_of(event | {"source": self.source})] += event["self_ns"]

    @property
    def shapes(self) -> str:
        return Shapes.of(self.input_shapes).text if self.input_shapes else ""

    def _add_up_clocks(self, facts: dict[int, Row]) -> None:
        """Add up the outermost calls that have a CPU time, since theirs includes that of the inner ones."""
        clocked = {number for number, found in facts.items() if found.get("cpu_ns")}
        outermost = [number for number in clocked if self._enclosing(number, clocked) is None]
        self.cpu_ns: int | None = sum(facts[number]["cpu_ns"] for number in outermost) if clocked else None
        self.clocked_ns: int = sum(self._events[number]["duration_ns"] for number in outermost)
        """The wall time that `cpu_ns` is a part of."""
        paused = {number for number, found in facts.items() if found.get("gc_ns")}
        gc_ns = sum(facts[number]["gc_ns"] for number in paused if self._enclosing(number, paused) is None)
        self.gc_ns: int | None = gc_ns if any(facts.values()) else None

    def _own_times_of_scopes(self) -> Counter[str]:
        scopes = {number for number, event in self._events.items() if _is_scope(event)}
        spans = scopes | {number for number, event in self._events.items() if _is_work(event)}
        own_ns: Counter[str] = Counter()
        for number in spans if scopes else ():
            event = self._events[number]
            if number in scopes:
                own_ns[event["tag"]] += event["duration_ns"]
            if (outer := self._enclosing(number, spans)) in scopes:
                own_ns[self._events[outer]["tag"]] -= event["duration_ns"]
        return +own_ns

    def _enclosing(self, number: int, among: set[int]) -> int | None:
        for _ in self._events:  # a bound on the climb, should a log's parents form a circle
            number = self._events[number]["parent_id"]
            if number in among or number not in self._events:
                break
        return number if number in among else None


def _is_invoke(event: Row) -> bool:
    kind = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
    return bool(event["event_type"] == kind and event["tag"] == RUN_TAG)


def _is_scope(event: Row) -> bool:
    return bool(event["event_type"] == EventType.DEFAULT and event["tag"] != SUBGRAPH_TAG)


def _is_work(event: Row) -> bool:
    return _is_invoke(event) or event["event_type"] == EventType.OPERATOR_INVOKE_EVENT
