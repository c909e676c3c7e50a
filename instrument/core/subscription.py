"""One observer's stay on a bus: admission to runs, leaving, and quarantine."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from instrument.core.events import ModelInfo
from instrument.core.observer import Observer, overridden_hook
from instrument.core.routing import Receiver
from instrument.errors import UsageError
from instrument.records import LatencyRecord, latency_buckets_ns
from instrument.sampling.budget import Budget
from instrument.sampling.samplers import Elapsed, Every, Runs, Sampler, StopRule

if TYPE_CHECKING:
    from instrument.core.bus import Bus
    from instrument.core.runs import Run

_log = logging.getLogger("optap")

MAX_UNBINNED_RUNS = 1024
_MAX_IDLE_MODELS = 64


class EndReason(StrEnum):
    """Why a subscription ended."""

    DETACHED = "detached"
    RUNS = "runs"
    ELAPSED = "elapsed"
    PREDICATE = "predicate"
    SATISFIED = "satisfied"
    CLOSED = "closed"
    """Its session or its sink was closed."""
    ERROR = "error"


class Subscription:
    """Returned by `attach`. As a context manager it detaches on exit."""

    def __init__(
        self,
        bus: Bus,
        observer: Observer,
        sampler: Sampler | None,
        until: StopRule | Sequence[StopRule] | None,
        publisher: object,
    ) -> None:
        rules = [] if until is None else list(until) if isinstance(until, Sequence) else [until]
        _check_arguments(observer, sampler, rules)
        self.bus = bus
        self.observer = observer
        self.sampler = sampler
        self.publisher = publisher
        self.mask = int(observer.mask)
        self.runs = 0
        """How many runs the observer has seen to their end."""
        self.reason: EndReason | None = None
        """Why it ended; None while it is active."""
        self.error: Exception | None = None
        self.receivers: list[Receiver] = []

        self._run_limit = min((rule.n for rule in rules if isinstance(rule, Runs)), default=None)
        stay_s = min((rule.seconds for rule in rules if isinstance(rule, Elapsed)), default=None)
        self._deadline_s = None if stay_s is None else time.monotonic() + stay_s
        self._timer: threading.Timer | None = None
        self._predicates = [rule for rule in rules if callable(rule)]
        self._on_run_begin = observer.on_run_begin if overridden_hook(observer, "on_run_begin") else None
        self._on_run_end = observer.on_run_end if overridden_hook(observer, "on_run_end") else None
        self._lock = threading.RLock()
        self._runs_admitted = 0
        self._holds = 1  # runs in flight, and attaching itself until `start`
        self._finishing = False
        self._finished = threading.Event()
        self._tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self._is_periodic = type(sampler) in (Every, Budget) and not self._predicates
        self._unobserved: dict[ModelInfo | None, list[int]] = defaultdict(list)
        self._histograms: dict[ModelInfo | None, Counter[int]] = defaultdict(Counter)

    @property
    def active(self) -> bool:
        """Whether it may still be given a new run."""
        return self.reason is None

    def detach(self, reason: EndReason = EndReason.DETACHED) -> None:
        """Take no new run. Never blocks, so a hook may call it; `wait` waits for the runs in flight."""
        with self._lock:
            self.reason = self.reason or reason
        self._settle()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until `on_detach` has returned. False if `timeout` seconds pass first."""
        return self._finished.wait(timeout)

    def fail(self, error: Exception) -> None:
        """End at once with `error`, which is logged and kept. A strict bus raises it as well."""
        with self._lock:
            is_first = self.error is None
            if is_first:
                self.error, self.reason = error, EndReason.ERROR
        if is_first:
            for receiver in self.receivers:
                receiver.silence()
            _log.error("detached %s: %r", type(self.observer).__name__, error, exc_info=error)
            self._settle()
        if self.bus.strict:
            raise error

    def take_unobserved(self) -> list[LatencyRecord]:
        """The latency of the unobserved runs since the last call, for each model that had any."""
        records = []
        for model, durations_ns in list(self._unobserved.items()):
            if durations_ns or model in self._histograms:
                with self._lock:
                    counts = self._histograms.pop(model, Counter())
                    records.append(LatencyRecord(self.bus.source, model, _take_all(durations_ns), counts))
            elif len(self._unobserved) > _MAX_IDLE_MODELS:  # sessions come and go on a shared bus
                self._unobserved.pop(model, None)
        return records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return (
            f"<Subscription of {type(self.observer).__name__}: {self.reason or 'active'}, {self.runs} runs>"
        )

    # The rest is the bus's side.

    def _start(self) -> None:
        if self._deadline_s is not None:
            wait_s = min(self._deadline_s - time.monotonic(), threading.TIMEOUT_MAX)
            self._timer = threading.Timer(wait_s, self.detach, [EndReason.ELAPSED])
            self._timer.daemon = True
            self._timer.start()
        self._release()

    def _after_fork(self) -> None:
        """The parent reports the latencies so far, and finishes the runs that its other threads were in."""
        self._lock, self._holds = threading.RLock(), 0
        self._unobserved.clear()
        self._histograms.clear()
        self.observer._after_fork()

    def _offer(self) -> float:
        """Ask about a run that is starting. A weight other than 0 holds the subscription until `_leave`."""
        try:
            if (self._predicates or self.observer.satisfied) and self._stop_if_due():
                return 0.0
            with self._lock:
                if self.reason is not None:
                    return 0.0
                weight = self.sampler.decide() if self.sampler else 1.0
                if not weight or (self._deadline_s is not None and time.monotonic() >= self._deadline_s):
                    return 0.0
                self._holds += 1
                self._runs_admitted += 1
                if self._runs_admitted == self._run_limit:
                    self.reason = EndReason.RUNS
                return weight
        except Exception as error:
            self.fail(error)
            return 0.0

    def _enter(self, run: Run) -> None:
        if self._on_run_begin and self.error is None:
            try:
                self._on_run_begin(run)
            except Exception as error:
                self.fail(error)

    def _leave(self, run: Run) -> None:
        try:
            if self._on_run_end and self.error is None:
                try:
                    self._on_run_end(run)
                except Exception as error:
                    self.fail(error)
            with self._lock:
                self.runs += 1
            if self._tracks_cost:
                self._report_cost(True, time.perf_counter_ns() - run.start_ns)
            if self._predicates or self.observer.satisfied:
                self._guarded(self._stop_if_due)
        finally:
            self._release()

    def _report_cost(self, observed: bool, duration_ns: int) -> None:
        if self.sampler:
            try:
                with self._lock:
                    self.sampler.record(observed, duration_ns)
            except Exception as error:
                self.fail(error)

    def _count_unobserved(self, model: ModelInfo | None, duration_ns: int) -> None:
        durations_ns = self._unobserved[model]
        durations_ns.append(duration_ns)
        if len(durations_ns) > MAX_UNBINNED_RUNS:
            with self._lock:
                self._histograms[model].update(latency_buckets_ns(_take_all(durations_ns)))

    def _stop_if_due(self) -> bool:
        if self.reason is None:
            if self.observer.satisfied:
                self.detach(EndReason.SATISFIED)
            elif any(predicate(self) for predicate in self._predicates):
                self.detach(EndReason.PREDICATE)
        return self.reason is not None

    def _guarded(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.fail(error)

    def _release(self) -> None:
        with self._lock:
            self._holds -= 1
        if self.reason is not None:
            self._settle()

    def _settle(self) -> None:
        """If it has ended, keep it from new events; once nothing holds it, take it off the bus."""
        with self._lock:
            if self.reason is None or self._finishing:
                return
            self._finishing = is_last = self._holds <= 0
        self.bus._retire(self, remove=is_last)
        if is_last:
            if self._timer:
                self._timer.cancel()
            try:
                self._guarded(self.observer.on_detach, self)
            finally:
                self._finished.set()


def _take_all(items: list[int]) -> list[int]:
    taken = items[:]
    del items[: len(taken)]  # not `clear`: other threads may be appending
    return taken


def _check_arguments(observer: object, sampler: object, rules: Sequence[object]) -> None:
    if not isinstance(observer, Observer):
        raise UsageError(
            f"attach takes an Observer instance, not {observer!r}; connect a plain function to bus.ended"
        )
    if sampler is not None and not (hasattr(sampler, "decide") and hasattr(sampler, "record")):
        raise UsageError(f"sample takes a sampler such as Every(100), not {sampler!r}")
    for rule in rules:
        if not isinstance(rule, Runs | Elapsed) and not callable(rule):
            raise UsageError(f"until takes Runs(n), Elapsed(seconds) or a predicate, not {rule!r}")
