"""The log of `optap run --out`, as one process writes it."""

from __future__ import annotations

import weakref

import sinks
from instrument import Budget, Every, TracingObserver
from optap.live.settings import DEFAULT_BUDGET, Settings
from runtime import Session, Tap

_FIRST_RUNS = 3


class RunLog:
    """Samples each model apart, so that a busy one cannot hide a rare one."""

    def __init__(self, settings: Settings) -> None:
        assert settings.out
        self._settings = settings
        self._sink = sinks.ArrowSink(settings.out)
        self._tracer = TracingObserver(self._sink)

    def record(self, model: Session | Tap) -> None:
        _, every, budget = self._settings
        sampler = Every(every) if every else _EagerBudget(budget or DEFAULT_BUDGET)
        subscription = model.attach(self._tracer, sample=sampler)
        if isinstance(model, Session):  # which the program may drop without closing it
            weakref.finalize(model, subscription.detach).atexit = False

    def seal(self) -> None:
        self._sink.close()


class _EagerBudget(Budget):
    """Also takes the first few runs, since a short program may have no others."""

    _undecided = _unreported = _FIRST_RUNS

    def _consider(self) -> float:
        if not self._undecided:
            return super()._consider()
        self._undecided -= 1
        return 1.0

    def record(self, observed: bool, duration_ns: int) -> None:
        if observed and self._unreported:
            self._unreported -= 1
        else:
            super().record(observed, duration_ns)
