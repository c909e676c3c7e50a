"""One observer's stay on a bus: admission to runs, leaving, and quarantine."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from instrument.errors import UsageError
from instrument.events import ModelInfo
from instrument.observer import Observer, overridden_hook
from instrument.records import latency_bucket_ns
from instrument.routing import Receiver
from instrument.sampling import Elapsed, Runs, Sampler, StopRule

if TYPE_CHECKING:
    from instrument.bus import Bus
    from instrument.runs import Run

_log = logging.getLogger("optap")

_MAX_UNBINNED_RUNS = 64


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
        self._run_hooks = {name for name in ("on_run_begin", "on_run_end") if overridden_hook(observer, name)}
        self._lock = threading.RLock()
        self._runs_admitted = 0
        self._holds = 1  # runs in flight, and attaching itself until `start`
        self._finishing = False
        self._finished = threading.Event()
        self._tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self._unobserved: deque[tuple[ModelInfo | None, int]] = deque()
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

    def take_unobserved(self) -> Mapping[ModelInfo | None, Mapping[int, int]]:
        """Per model, how many unobserved runs fell in each latency bucket (ns) since the last call."""
        if not self._unobserved and not self._histograms:
            return {}
        with self._lock:
            self._bin_unobserved()
            histograms, self._histograms = self._histograms, defaultdict(Counter)
        return histograms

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
        self._call_run_hook("on_run_begin", run)

    def _leave(self, run: Run) -> None:
        try:
            self._call_run_hook("on_run_end", run)
            with self._lock:
                self.runs += 1
            self._report_cost(True, time.perf_counter_ns() - run.start_ns)
            if self._predicates or self.observer.satisfied:
                self._guarded(self._stop_if_due)
        finally:
            self._release()

    def _report_cost(self, observed: bool, duration_ns: int) -> None:
        if self._tracks_cost and self.sampler:
            try:
                with self._lock:
                    self.sampler.record(observed, duration_ns)
            except Exception as error:
                self.fail(error)

    def _count_unobserved(self, model: ModelInfo | None, duration_ns: int) -> None:
        self._unobserved.append((model, duration_ns))
        if len(self._unobserved) > _MAX_UNBINNED_RUNS:
            with self._lock:
                self._bin_unobserved()

    def _bin_unobserved(self) -> None:
        """Many at a time, which is several times cheaper than one after each run has emptied the cache."""
        for _ in range(len(self._unobserved)):
            model, duration_ns = self._unobserved.popleft()
            self._histograms[model][latency_bucket_ns(duration_ns)] += 1

    def _stop_if_due(self) -> bool:
        if self.reason is None:
            if self.observer.satisfied:
                self.detach(EndReason.SATISFIED)
            elif any(predicate(self) for predicate in self._predicates):
                self.detach(EndReason.PREDICATE)
        return self.reason is not None

    def _call_run_hook(self, name: str, run: Run) -> None:
        if name in self._run_hooks and self.error is None:
            self._guarded(getattr(self.observer, name), run)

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
            self._finishing = is_last = self._holds == 0
        self.bus._retire(self, remove=is_last)
        if is_last:
            if self._timer:
                self._timer.cancel()
            try:
                self._guarded(self.observer.on_detach, self)
            finally:
                self._finished.set()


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
