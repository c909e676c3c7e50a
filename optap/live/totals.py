"""The sink behind `optap top`, which adds up times in memory."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from instrument import RUN_TAG, Event, EventType, LatencyRecord, ModelInfo, RunRecord, Subscription
from optap.live.recipe import model_label

_MAX_RUNS = 64  # between two takes; reading a run costs the process about a microsecond for each event
_MAX_LATENCY_RECORDS = 4096
_MAX_OPERATORS = 10_000
_SIGNIFICANT_BITS = 8


class TotalsSink:
    """Serving threads only queue their records. The client's thread adds them up, in `take`."""

    def __init__(self) -> None:
        self.closed = False
        self._runs: deque[RunRecord] = deque(maxlen=_MAX_RUNS)
        self._latencies: deque[LatencyRecord] = deque(maxlen=_MAX_LATENCY_RECORDS)
        self._seen: dict[str, int] = defaultdict(int)

    def write_run(self, record: RunRecord) -> None:
        if record.run is not None:
            self._runs.append(record)
            self._seen[_name(record.entries[-1].frame.model)] += 1

    def write_latencies(self, record: LatencyRecord) -> None:
        self._latencies.append(record)

    def close(self) -> None:
        self.closed = True

    def take(self, subscriptions: Iterable[Subscription]) -> dict[str, list[list[Any]]]:
        """Return what has happened since the last call, as rows whose last columns can be summed.

        `traffic` is model and runs; `latencies` is model, nanoseconds and runs; `runs` is one run's model,
        plan, cold and nanoseconds; `operators` is model, plan, cold, place, type, name and nanoseconds.
        """
        seen, self._seen = self._seen, defaultdict(int)
        traffic = Counter(dict(seen))
        latencies: Counter[tuple[str, int]] = Counter()
        unobserved = [record for subscription in subscriptions for record in subscription.take_unobserved()]
        for record in unobserved + [self._latencies.popleft() for _ in range(len(self._latencies))]:
            counts = dict(record.counts)
            traffic[_name(record.model)] += sum(counts.values()) + record.failed_runs
            latencies.update({(_name(record.model), ns): runs for ns, runs in counts.items()})
        runs: list[list[Any]] = []
        operators_ns: Counter[tuple[Any, ...]] = Counter()
        for events in [self._runs.popleft().events for _ in range(len(self._runs))]:
            for event in events:
                if event.tag == RUN_TAG and not event.operator and not event.status:
                    runs.append([*_section(event), event.duration_ns])
                    shift = max(0, event.duration_ns.bit_length() - _SIGNIFICANT_BITS)
                    latencies[_name(event.frame.model), event.duration_ns >> shift << shift] += 1
            if not any(event.status for event in events):
                _add_own_times(events, operators_ns)
        return {
            "traffic": [[*item] for item in traffic.items()],
            "latencies": [[*key, count] for key, count in latencies.items()],
            "runs": runs,
            "operators": [[*key, ns] for key, ns in operators_ns.most_common(_MAX_OPERATORS)],
        }


def _add_own_times(events: list[Event], totals_ns: Counter[tuple[Any, ...]]) -> None:
    """An operator's own time leaves out the operators inside it. Without operators, kernels stand in."""
    timed = [event for event in events if event.type == EventType.OPERATOR_INVOKE_EVENT] or [
        event for event in events if event.type == EventType.DELEGATE_OPERATOR_INVOKE_EVENT
    ]
    keys = {event.id: _operator(event) for event in timed}
    for event in timed:
        totals_ns[keys[event.id]] += event.duration_ns
        outer = event.parent
        while outer is not None and outer.id not in keys:
            outer = outer.parent
        if outer is not None:
            totals_ns[keys[outer.id]] -= event.duration_ns


def _operator(event: Event) -> tuple[Any, ...]:
    place = f"{event.metadata2}:{event.metadata1}" if event.metadata2 else str(event.metadata1)
    return *_section(event), place, event.tag, event.operator.name if event.operator else ""


def _section(event: Event) -> tuple[str, str, bool]:
    return _name(event.frame.model), event.frame.plan or "", bool(event.frame.cold)


def _name(model: ModelInfo | None) -> str:
    return model_label(model.name, model.hash) if model else ""
