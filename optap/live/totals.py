"""The observer behind `optap top`, which adds up times in memory."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from typing import Any

from instrument import ModelInfo, Observer, RunRecord, Step, rounded_ns
from optap.live.recipe import model_label
from sinks.delivery.operators import operators_of

_MAX_CALLS = 200_000  # between two takes, should the client stall
_MAX_DECODED_RUNS = 64  # for each model in a take; decoding costs about a microsecond for each operator
_MAX_OPERATORS = 10_000


class TotalsObserver(Observer):
    """Serving threads only queue their records. The client's thread adds them up, in `take`."""

    def __init__(self) -> None:
        self._records: deque[RunRecord] = deque(maxlen=_MAX_CALLS)

    def on_record(self, record: RunRecord) -> None:
        self._records.append(record)

    def take(self) -> dict[str, list[list[Any]]]:
        """Return what has happened since the last call, as rows whose last columns can be summed.

        `traffic` is model and runs; `latencies` is model, nanoseconds and runs; `runs` is one run's model,
        plan, cold and nanoseconds; `operators` is model, plan, cold, place, type, name and nanoseconds.
        """
        by_model: dict[ModelInfo | None, list[RunRecord]] = defaultdict(list)
        for _ in range(len(self._records)):
            for call in self._records.popleft().calls():
                by_model[call.model].append(call)
        totals: dict[str, list[list[Any]]] = {"traffic": [], "latencies": [], "runs": []}
        operators_ns: Counter[tuple[Any, ...]] = Counter()
        for model, calls in by_model.items():
            name = model_label(model.name, model.hash) if model else ""
            requests = [call for call in calls if call.is_request]
            durations_ns = rounded_ns([call.caller_latency_ns for call in requests if not call.status])
            totals["traffic"].append([name, len(requests)])
            totals["latencies"] += [[name, *item] for item in Counter(durations_ns.tolist()).items()]
            for call in [call for call in calls if call.weight and not call.status][-_MAX_DECODED_RUNS:]:
                section = name, call.plan, bool(call.cold)
                totals["runs"].append([*section, call.duration_ns])
                steps, times_ns = call.timings()
                operators = operators_of(steps)
                own_ns = operators.own_ns(operators.durations_ns(times_ns)).tolist()
                for step, ns in zip(operators.steps, own_ns, strict=True):
                    operators_ns[*section, *_described(step)] += ns
        totals["operators"] = [[*key, ns] for key, ns in operators_ns.most_common(_MAX_OPERATORS)]
        return totals


def _described(step: Step) -> tuple[str, str, str]:
    place = f"{step.subgraph}:{step.index}" if step.subgraph else str(step.index)
    return place, step.tag, step.operator.name if step.operator else ""
