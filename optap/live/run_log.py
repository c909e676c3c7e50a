"""What `optap run` records in one process: the log, the metrics and the spans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sinks
from instrument import Budget, EventType, Every, Request, Sampler, TracingObserver
from optap.live.agent import SessionFollower
from optap.live.safeguards import contained
from optap.live.settings import DEFAULT_BUDGET, Settings
from runtime import Session, Tap
from sinks.files import without_keys


class RunLog:
    """Samples each model apart, so that a busy one cannot hide a rare one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sinks = _open_sinks(settings)
        self._tracer = TracingObserver(*self._sinks) if self._sinks else None
        self._sessions = self._tracer and SessionFollower(self._tracer, self._new_sampler)

    def record(self, model: Session | Tap) -> None:
        """Record a session, or every instance of a tap's model."""
        if not (self._tracer and self._sessions):
            return
        self._tracer.mask = TracingObserver.mask  # each attach reads it once
        if isinstance(model, Session):
            self._sessions.follow(model)
            return
        if model.has_cheap_kernels:
            self._tracer.mask |= EventType.DELEGATE_OPERATOR_INVOKE_EVENT
        model.attach_to_model(self._tracer, sample=self._new_sampler())

    def request_hooks(self) -> Sequence[Callable[[Request], object]]:
        return self._tracer.functions_for("on_request") if self._tracer else []

    def seal(self) -> None:
        for sink in self._sinks:
            sink.close()

    def _new_sampler(self) -> Sampler:
        every, budget = self._settings.every, self._settings.budget
        return Every(every) if every else Budget(budget or DEFAULT_BUDGET)


def _open_sinks(settings: Settings) -> list[Any]:
    """Open those that can be opened, so that one's fault does not stop the others."""
    opened: list[Any] = []
    if settings.out:
        with contained(f"cannot record to {without_keys(settings.out)}"):
            opened.append(
                sinks.ArrowSink(settings.out, max_total_bytes=settings.max_bytes, group=settings.group)
            )
    if settings.metrics:
        with contained("there are no metrics"):
            from sinks.prometheus.sink import MetricsFolderSink

            opened.append(MetricsFolderSink(settings.metrics))
    if settings.otel:
        with contained("there are no spans"):
            from optap.live.spans import RunSpanSink

            opened.append(RunSpanSink())
    return opened
