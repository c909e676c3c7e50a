"""Finds the likeliest cause of a slow run from its events, by holding it against ordinary ones.

1. optap finds up to 15 similar requests, spread over the whole log. They are warm, began with the same
   model and plan, and had inputs of about the same size. With `--by host` they are also of the same host.
2. If those take longer than requests of the median size, the difference is put down to the input. If no
   other request was as large, the input gets the time that collections, scopes and waiting leave
   unexplained.
3. The input is the cause if it explains at least half of the extra time. A far larger input is also named
   first if its operators took up to twice their usual time for that size.
4. Otherwise the cause is the first of `collection`, `scope`, `cold`, `waiting` and `operators` that
   explains half of the remaining time. Failing that, it is the largest, or `unknown` if even that explains
   under a quarter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any, TypeVar

import numpy as np

from instrument import RUN_TAG, SUBGRAPH_TAG, EventType, own_times_ns
from sinks.analysis.facts import Shapes, facts_of
from sinks.analysis.identity import Models, OperatorKey
from sinks.analysis.wording import duration, operator, times
from sinks.arrow.catalog import Row

_Key = TypeVar("_Key")

MAIN_SHARE = 0.5
NOTABLE_SHARE = 0.25
SLOW_RATIO = 1.15
_LARGER_RATIO = 1.15
_SHOWN_OPERATORS = 3
_GIANT_RATIO = 4
_ORDINARY_SPREAD = 2
MORE_CALLS_RATIO = 1.5
_MORE_WORK_RATIO = 3
_MORE_WORK_SHARE = 0.2

COLD_SENTENCE = "It was a cold run, such as a model's first, in which the engine prepares its memory."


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
        if not any(map(_is_scope, self._events.values())):
            return Counter()
        spans = [event for event in self._events.values() if _is_scope(event) or _is_work(event)]
        places = {event["event_id"]: at for at, event in enumerate(spans)}
        parents = [places.get(self._enclosing(number, places), -1) for number in places]
        own_ns = own_times_ns(np.array([event["duration_ns"] for event in spans]), parents)
        totals_ns: Counter[str] = Counter()
        for event, time_ns in zip(spans, own_ns.tolist(), strict=True):
            if _is_scope(event):
                totals_ns[event["tag"]] += time_ns
        return +totals_ns

    def _enclosing(self, number: int, among: Container[int]) -> int | None:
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


class Explanation:
    """Why a request took longer than usual.

    `alike` are other requests with inputs of about its size, and `usual` those with inputs of the usual size.
    What `alike` take beyond `usual` is put down to the input. The rest has a cause of its own.
    """

    def __init__(self, request: Request, alike: Sequence[Request], usual: Sequence[Request]) -> None:
        self._request, self._peers = request, alike or usual
        self._usual = usual or alike
        self.usual_ns = _median(self._usual, lambda peer: peer.duration_ns) if self._usual else None
        self._scopes_ns = _excesses(request.scopes_ns, [peer.scopes_ns for peer in self._peers])
        timed = [peer.operators_ns for peer in self._peers if peer.operators_ns]
        self.operators_ns = _excesses(request.operators_ns, timed) if timed else Counter()
        """By how much each operator exceeded its time in requests like this one."""
        self._lost_ns = {
            "collection": (request.gc_ns or 0) - _median(self._peers, lambda peer: peer.gc_ns or 0),
            "scope": min(self._scopes_ns.total(), self._beyond(lambda peer: peer.scopes_ns.total())),
            "waiting": 0 if self._worked_more() else self._waiting_ns(),
            "operators": self._beyond(lambda peer: peer.operators_ns.total()) if timed else 0,
        }
        self._excess_ns = request.duration_ns - (self.usual_ns or 0)
        self._input_ns = self._time_for_input_ns(alike)
        if self._makes_more_calls() or (not alike and self._input_ns >= MAIN_SHARE * self._excess_ns > 0):
            # Its operators had more to do than any that they could be held against.
            self.operators_ns, self._lost_ns["operators"] = Counter(), 0
        self.kind, self.sentence = self._conclusion()

    def _conclusion(self) -> tuple[str, str]:
        own_ns = self._excess_ns - self._input_ns
        own = self._own_cause(own_ns)
        # Requests with far larger inputs also vary far more, and their operators are where that shows.
        is_spread = own in ("operators", "unknown") and self._is_ordinary_for_a_giant()
        if self._input_ns and (self._input_ns >= own_ns or is_spread):
            is_notable = own != "unknown" and own_ns >= NOTABLE_SHARE * self._excess_ns
            return "input", self._input() + (also(self._describe(own)) if is_notable else "")
        if self.usual_ns and self._request.duration_ns < SLOW_RATIO * self.usual_ns:
            return "unknown", f"It was hardly slower than the usual {duration(self.usual_ns)}."
        is_notable = self._input_ns >= NOTABLE_SHARE * self._excess_ns > 0
        return own, self._describe(own) + (also(self._input()) if is_notable else "")

    def _own_cause(self, own_ns: int) -> str:
        """Causes overlap, as a pause falls in some scope or operator, so the most specific comes first."""
        shares = {kind: lost_ns / max(1, own_ns) for kind, lost_ns in self._lost_ns.items()}
        if self._request.is_cold:
            shares = {"collection": shares["collection"], "scope": shares["scope"], "cold": MAIN_SHARE}
        main = next((kind for kind, share in shares.items() if share >= MAIN_SHARE), None)
        largest = max(shares, key=shares.__getitem__)
        return main or (largest if shares[largest] >= NOTABLE_SHARE else "unknown")

    def _beyond(self, measure: Callable[[Request], int]) -> int:
        return measure(self._request) - _median(self._peers, measure)

    def _waiting_ns(self) -> int:
        """Return the wall time beyond what its CPU time usually takes, as an engine's threads take a part."""
        request = self._request
        if request.cpu_ns is None:
            return 0
        ratios = [peer.clocked_ns / peer.cpu_ns for peer in self._peers if peer.cpu_ns]
        return request.clocked_ns - round(request.cpu_ns * max(1.0, median_low(ratios or [1.0])))

    def _worked_more(self) -> bool:
        """On a busy machine more work also means more waiting for a core, which is then not the cause."""
        more_ns = self._beyond(lambda peer: peer.cpu_ns or 0)
        usual_ns = (self._request.cpu_ns or 0) - more_ns
        is_much = more_ns >= _MORE_WORK_SHARE * self._beyond(lambda peer: peer.clocked_ns)
        return is_much and more_ns + usual_ns >= _MORE_WORK_RATIO * usual_ns > 0

    def _is_ordinary_for_a_giant(self) -> bool:
        request, usual_elements = self._request, _median(self._usual, lambda peer: peer.elements)
        alike_ns = (self.usual_ns or 0) + self._input_ns
        is_giant = request.elements >= _GIANT_RATIO * usual_elements
        is_notable = self._input_ns >= NOTABLE_SHARE * self._excess_ns
        return is_giant and is_notable and request.duration_ns <= _ORDINARY_SPREAD * alike_ns

    def _makes_more_calls(self) -> bool:
        """As a longer text does, if a model is called for each of its tokens."""
        return self._request.calls >= MORE_CALLS_RATIO * _median(self._usual, lambda peer: peer.calls) > 0

    def _time_for_input_ns(self, alike: Sequence[Request]) -> int:
        if self._makes_more_calls():
            return max(0, self._request.calls_ns - _median(self._usual, lambda peer: peer.calls_ns))
        usual_elements = _median(self._usual, lambda peer: peer.elements)
        if not (self.usual_ns and 0 < usual_elements * _LARGER_RATIO < self._request.elements):
            return 0
        if alike:
            alike_ns = min(self._request.duration_ns, _median(alike, lambda peer: peer.duration_ns))
            return max(0, alike_ns - self.usual_ns)
        # With nothing to go by, the input gets what the other causes leave, up to the square of its growth.
        left_ns = self._excess_ns - max(0, *(self._lost_ns[k] for k in ("collection", "scope", "waiting")))
        return max(
            0, min(left_ns, round(self.usual_ns * ((self._request.elements / usual_elements) ** 2 - 1)))
        )

    def _describe(self, kind: str) -> str:
        request, waiting_ns = self._request, self._lost_ns["waiting"]
        if kind == "collection":
            return f"A garbage collection paused it for {duration(request.gc_ns or 0)}."
        if kind == "scope":
            ((name, lost_ns),) = self._scopes_ns.most_common(1)
            how = ", spent waiting rather than computing" * (waiting_ns >= MAIN_SHARE * lost_ns)
            return f"The scope '{name}' took {duration(lost_ns)} longer than usual{how}."
        if kind == "waiting":
            where = "".join(
                f" in {_named(key)}"
                for key, lost_ns in self.operators_ns.most_common(1)
                if lost_ns >= MAIN_SHARE * waiting_ns
            )
            return (
                f"It was waiting for about {duration(waiting_ns)}{where}, as for a lock, I/O or a core: "
                f"its thread used {duration(request.cpu_ns or 0)} of CPU in {duration(request.clocked_ns)}."
            )
        if kind == "cold":
            return COLD_SENTENCE
        return (self._operators() if kind == "operators" else self._unknown()) + (
            " The log has no shapes or CPU time for it, so a larger input or a wait may lie behind that."
            * (request.cpu_ns is None and not request.input_shapes)
        )

    def _input(self) -> str:
        request = self._request
        usual = sorted(self._usual, key=lambda peer: peer.elements)[(len(self._usual) - 1) // 2]
        cost = f"which adds about {duration(self._input_ns)}"
        usual_calls = _median(self._usual, lambda peer: peer.calls)
        if self._makes_more_calls() or (request.calls > usual_calls and request.shapes == usual.shapes):
            return f"A larger input: {request.calls:,} model calls, not the usual {usual_calls:,}, {cost}."
        size = times(request.elements / usual.elements)
        return f"A larger input: {request.shapes} is {size} the size of the usual {usual.shapes}, {cost}."

    def _operators(self) -> str:
        lost_ns, worst = self._lost_ns["operators"], self.operators_ns.most_common(_SHOWN_OPERATORS)
        notable = [(key, ns) for key, ns in worst if ns >= NOTABLE_SHARE * worst[0][1]]
        named = ", ".join(f"{_named(key)} (+{duration(ns)})" for key, ns in notable)
        if sum(ns for _, ns in notable) < MAIN_SHARE * lost_ns:
            return f"Many operators took longer than usual, by {duration(lost_ns)} in all, led by {named}."
        return f"{'These operators' if notable[1:] else 'One operator'} took longer than usual: {named}."

    def _unknown(self) -> str:
        if self.usual_ns is None:
            return "There is no ordinary request to compare it with."
        lost = f"It took {duration(max(0, self._excess_ns - self._input_ns))} longer than usual"
        if self._request.operators_ns:
            return f"{lost}, outside its operators and scopes."
        return f"{lost}, and the log has no operator times to say where."


def _named(key: OperatorKey) -> str:
    _, _, index, phase, type = key
    return operator(index, type, phase)


def also(sentence: str) -> str:
    return f" Also, {sentence[0].lower()}{sentence[1:]}"


def _median(requests: Iterable[Request], measure: Callable[[Request], int]) -> int:
    return median_low([measure(request) for request in requests] or [0])


def _excesses(own_ns: Mapping[_Key, int], peers_ns: Sequence[Counter[_Key]]) -> Counter[_Key]:
    usual_ns = {key: median_low([peer[key] for peer in peers_ns] or [0]) for key in own_ns}
    return +Counter({key: ns - usual_ns[key] for key, ns in own_ns.items()})
