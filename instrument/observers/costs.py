"""The observer that feeds the scheduler."""

from __future__ import annotations

import statistics
import threading
from collections import deque

from instrument.core.events import Event, EventType, Run
from instrument.core.observer import Observer
from instrument.records import CostKey, CostSink

_RECENT = 15


class ProfileObserver(Observer):
    """Times operators by backend, type, quantized flag and size.

    After each run it gives the sink the median of each key's recent times. A trial outranks a served
    operator's own time, since trials of different backends are taken alike.
    """

    mask = EventType.OPERATOR_INVOKE_EVENT | EventType.TRIAL_EVENT

    def __init__(self, sink: CostSink) -> None:
        self._sink = sink
        self._served: dict[CostKey, deque[int]] = {}
        self._tried: dict[CostKey, deque[int]] = {}
        self._lock = threading.RLock()

    def on_end(self, event: Event) -> None:
        if event.operator and not event.status:
            operator, is_trial = event.operator, event.type == EventType.TRIAL_EVENT
            tag = event.tag if operator.phase == "forward" else f"{event.tag}_{operator.phase.upper()}"
            key = CostKey(operator.backend, tag, operator.is_quantized, operator.size_bytes)
            with self._lock:
                recent = (self._tried if is_trial else self._served).setdefault(key, deque(maxlen=_RECENT))
                recent.append(event.metric if is_trial else event.duration_ns)

    on_add = on_end

    def on_fork(self) -> None:
        self._lock = threading.RLock()

    def on_run_end(self, run: Run) -> None:
        with self._lock:
            medians_ns = {
                key: statistics.median(ns) for key, ns in (self._served | self._tried).items() if ns
            }
        self._sink.write_costs(medians_ns)
