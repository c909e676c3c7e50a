"""Finds the likeliest cause of a slow request or call from its row: its times, pauses and stack samples.

If the time went into a call that has events, `causes` says where in that call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from statistics import median_low

from sinks.analysis.advice.causes import (
    COLD_SENTENCE,
    MAIN_SHARE,
    MORE_CALLS_RATIO,
    NOTABLE_SHARE,
    SLOW_RATIO,
    also,
)
from sinks.analysis.facts import Shapes
from sinks.analysis.wording import duration
from sinks.arrow.catalog import Row

CAUSES = {
    "input": "a larger input",
    "collection": "the garbage collector",
    "load": "loading a model",
    "core": "waiting for a core",
    "lock": "waiting for the interpreter lock",
    "loop": "a blocked event loop",
    "function": "a function outside the models",
    "scope": "one of the program's scopes",
    "cold": "a cold call",
    "waiting": "waiting",
    "operators": "slower operators",
    "model": "a slower model call",
    "unknown": "nothing that the log shows",
}
"""Each kind of cause, in a few words."""

_WAITS = "core", "lock", "loop"
_DOINGS = {
    "computing": ", computing",
    "waiting": ", sleeping or waiting for I/O",
    "awaiting": ", in an await",
}
_MORE_WORK_SHARE = 0.2

Cause = tuple[str, str]


def cause_of(slow: Row, peers: Sequence[Row], calls: Sequence[Row]) -> Cause:
    """Return the kind of a cause, and sentences that explain it.

    `slow` is the row of a request, or of a call in no request, and `peers` are ordinary rows like it. `calls`
    are the rows of its calls, each with its `model_name`, that model's median as `usual_ns`, the median for
    inputs of its size as `alike_ns`, and the `explanation` of its events or None.
    """
    if "name" in slow:
        return _SlowRequest(slow, peers, calls).cause()
    (call,) = calls
    return _cause_in_call(call)


class _SlowRequest:
    def __init__(self, row: Row, peers: Sequence[Row], calls: Sequence[Row]) -> None:
        self._row, self._calls = row, calls
        self._peers = [peer for peer in peers if peer["start_ns"] != row["start_ns"]]
        self._usual_ns = self._usual(lambda peer: peer["duration_ns"])
        self._excess_ns = row["duration_ns"] - self._usual_ns
        self._lost_ns = {
            "collection": self._beyond(lambda peer: peer["gc_ns"]),
            "load": self._beyond(lambda peer: peer.get("load_ns")),
            **{wait: self._beyond(lambda peer, wait=wait: _sampled_ns(peer, wait)) for wait in _WAITS},  # type: ignore[misc]
            "model": self._beyond(lambda peer: peer["model_ns"]),
            "function": self._beyond(lambda peer: peer["duration_ns"] - peer["model_ns"]),
        }
        """The first five overlap with the last two, which divide all of the time between them."""

    def cause(self) -> Cause:
        if self._row["duration_ns"] < SLOW_RATIO * self._usual_ns:
            return "unknown", f"It was hardly slower than the usual {duration(self._usual_ns)}."
        lost_ns = self._lost_ns
        wait = max(_WAITS, key=lost_ns.__getitem__)
        worked_ns = self._excess_ns - sum(max(0, lost_ns[each]) for each in _WAITS)
        worked_ns -= max(0, self._beyond(lambda peer: _sampled_ns(peer, "waiting")))
        specific = max("collection", "load", key=lost_ns.__getitem__)
        # On a busy machine more work also means more waiting, which is then not the cause.
        has_worked_more = worked_ns > max(self._usual_ns, _MORE_WORK_SHARE * self._excess_ns)
        if lost_ns[specific] >= MAIN_SHARE * self._excess_ns:
            first = specific
        elif lost_ns[wait] >= MAIN_SHARE * self._excess_ns and not has_worked_more:
            first = wait
        else:
            first = max("model", "function", key=lost_ns.__getitem__)
        kind, sentence = self._describe(first)
        others = [other for other in (specific, wait) if other != first]
        if first in ("model", "function"):
            others.append("model" if first == "function" else "function")
        second = max(others, key=lost_ns.__getitem__)
        if lost_ns[second] < NOTABLE_SHARE * self._excess_ns:
            return kind, sentence
        is_vague = kind == "waiting" or (kind in ("unknown", "model") and not has_worked_more)
        if is_vague and second in (specific, wait):
            return self._describe(second)  # it is all that is known
        return kind, sentence + also(self._describe(second)[1])

    def _usual(self, measure: Callable[[Row], int | None]) -> int:
        return median_low([measure(peer) or 0 for peer in self._peers] or [0])

    def _beyond(self, measure: Callable[[Row], int | None]) -> int:
        return (measure(self._row) or 0) - self._usual(measure)

    def _describe(self, kind: str) -> Cause:
        row = self._row
        if kind == "model":
            return self._in_models()
        if kind == "function":
            return self._outside_models()
        if kind == "collection":
            return kind, f"A garbage collection paused it for {duration(row['gc_ns'])}."
        if kind == "load":
            return kind, f"It spent {duration(row['load_ns'])} loading a model."
        waited = f"It waited about {duration(_sampled_ns(row, kind))} for"
        if kind == "core":
            return kind, f"{waited} a core: the machine was busy, or the process had used up its CPU quota."
        named = [entry for entry in row["stacks"] if entry["state"] == kind and entry["function"]]
        is_known = named and named[0]["time_ns"] >= NOTABLE_SHARE * _sampled_ns(row, kind)
        where = f" in {_named(named[0])}" if is_known else ""
        if kind == "lock":
            return kind, f"{waited} the interpreter lock, which another thread held{where}."
        return kind, f"{waited} the event loop, which another task held{where}."

    def _in_models(self) -> Cause:
        count, usual_count = self._row["calls"], self._usual(lambda peer: peer["calls"])
        lost_ns = self._lost_ns["model"]
        worst = max(self._calls, key=_excess_of_call_ns, default=None)
        is_one_call = worst is not None and _excess_of_call_ns(worst) >= MAIN_SHARE * lost_ns
        if self._peers and count >= MORE_CALLS_RATIO * usual_count and not is_one_call:
            more = f"{count:,} model calls, not the usual {usual_count:,}"
            return "input", f"A larger input: {more}, which adds about {duration(lost_ns)}."
        if worst is None or _excess_of_call_ns(worst) * count < NOTABLE_SHARE * lost_ns:
            return "model", f"It spent {self._longer(lost_ns)} in its models, and no call stands out."
        kind, sentence = _cause_in_call(worst)
        lead = f"A call of {worst['model_name']} took {duration(worst['duration_ns'])}."
        if not is_one_call:
            lead = f"It spent {self._longer(lost_ns)} in its models. {lead}"
        return "model" if kind == "unknown" else kind, f"{lead} {sentence}"

    def _outside_models(self) -> Cause:
        lead = f"It spent {self._longer(self._lost_ns['function'])} outside its models"
        own_ns, usual_ns = _functions_ns([self._row]), _functions_ns(self._peers)
        excess_ns = own_ns - Counter({key: ns // len(self._peers) for key, ns in usual_ns.items()})
        if not excess_ns:
            return "unknown", f"{lead}, and no stack sample says where."
        ((key, time_ns),) = excess_ns.most_common(1)
        entries = [entry for entry in _in_functions(self._row) if (entry["function"], entry["file"]) == key]
        extent = "in" if time_ns >= MAIN_SHARE * excess_ns.total() else "in many functions, led by"
        found, total = (sum(entry["samples"] for entry in e) for e in (entries, _in_functions(self._row)))
        doing = _DOINGS.get(entries[0]["state"], "")
        return "function", f"{lead}, {extent} {_named(entries[0])}{doing} ({found} of {total} stack samples)."

    def _longer(self, lost_ns: int) -> str:
        return duration(lost_ns) + " longer than usual" * bool(self._peers)


def _cause_in_call(call: Row) -> Cause:
    explanation = call.get("explanation")
    if explanation and explanation.kind != "unknown":
        return explanation.kind, explanation.sentence
    return _cause_in_row(call) or (
        (explanation.kind, explanation.sentence) if explanation else ("unknown", _unexplained(call))
    )


def _cause_in_row(call: Row) -> Cause | None:
    """Return what a call's row alone can prove."""
    time_ns, usual_ns, cpu_ns = call["duration_ns"], call.get("usual_ns") or 0, call.get("cpu_ns")
    alike_ns, main_ns = call.get("alike_ns") or usual_ns, MAIN_SHARE * (time_ns - usual_ns)
    if time_ns < SLOW_RATIO * usual_ns:
        return None
    if (call.get("gc_ns") or 0) >= main_ns:
        return "collection", f"A garbage collection paused it for {duration(call['gc_ns'])}."
    if call["cold"]:
        return "cold", COLD_SENTENCE
    if usual_ns and alike_ns - usual_ns >= main_ns and call.get("input_shapes"):
        shapes = Shapes.of(call["input_shapes"]).text
        takes = f"takes about {duration(alike_ns)}, and the median call {duration(usual_ns)}"
        return "input", f"A larger input: {shapes} {takes}."
    if usual_ns and cpu_ns and cpu_ns - alike_ns < _MORE_WORK_SHARE * (time_ns - alike_ns):
        return "waiting", (
            "It was waiting, as for a lock, a core or the engine's other threads: "
            f"its thread used {duration(cpu_ns)} of CPU in {duration(time_ns)}."
        )
    return None


def _unexplained(call: Row) -> str:
    if not (usual_ns := call.get("usual_ns")):
        return "There is no ordinary call to compare it with."
    if call["duration_ns"] < SLOW_RATIO * usual_ns:
        return f"It was hardly slower than the usual {duration(usual_ns)}."
    used = f" and used {duration(call['cpu_ns'])} of CPU" if call.get("cpu_ns") else ""
    lost = duration(_excess_of_call_ns(call))
    return f"It took {lost} longer than usual{used}, and the log has no operator times to say where."


def _excess_of_call_ns(call: Row) -> int:
    excess_ns: int = call["duration_ns"] - (call.get("usual_ns") or 0)
    return excess_ns


def _sampled_ns(row: Row, state: str) -> int:
    return sum(entry["time_ns"] for entry in row.get("stacks") or () if entry["state"] == state)


def _in_functions(row: Row) -> list[Row]:
    return [entry for entry in row.get("stacks") or () if entry["state"] not in _WAITS]


def _functions_ns(rows: Sequence[Row]) -> Counter[tuple[str, str]]:
    times_ns = Counter[tuple[str, str]]()
    for row in rows:
        for entry in _in_functions(row):
            times_ns[entry["function"], entry["file"]] += entry["time_ns"]
    return times_ns


def _named(entry: Row) -> str:
    file = PureWindowsPath(entry["file"]).name  # this kind of path knows both separators
    return f"{entry['function']} ({file}:{entry['line']})" + f", inside {entry['leaf']}" * bool(entry["leaf"])
