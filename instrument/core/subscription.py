"""One observer on a bus: which runs it takes, and when it leaves."""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from enum import StrEnum
from time import perf_counter_ns
from typing import Any, Self

from instrument.core.batches import Spans
from instrument.core.events import PREFILL, Event, Run
from instrument.core.loads import follow_loads
from instrument.core.observer import Hooks, Observer
from instrument.core.record import RunRecord, new_tuple
from instrument.core.requests import follow_requests
from instrument.errors import UsageError, raise_if_interruption
from instrument.sampling import Limits, Sampler, StopRule

_log = logging.getLogger("optap")

_TWIN_TIMEOUT_S = 30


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
    """What `attach` returns. As a context manager it detaches on exit."""

    def __init__(
        self,
        bus: Any,
        observer: Observer,
        sampler: Sampler | None,
        until: StopRule | Sequence[StopRule] | None,
        publisher: object,
    ) -> None:
        if not isinstance(observer, Observer):
            raise UsageError(
                f"attach takes an Observer instance, not {observer!r}; connect a plain function to bus.ended"
            )
        if sampler is not None and not (hasattr(sampler, "decide") and hasattr(sampler, "record")):
            raise UsageError(f"sample takes a sampler such as Every(100), not {sampler!r}")
        self.bus, self.observer, self.sampler = bus, observer, sampler
        self.publisher = publisher
        """The one publisher whose runs it hears, or None if it hears them all."""
        self.runs = 0
        """How many runs the observer has seen to their end."""
        self.reason: EndReason | None = None
        """Why it ended, or None while it is active."""
        self.error: Exception | None = None
        self.is_finished = False
        """Whether it has ended and has no run left in flight."""
        self.hooks = Hooks(observer)
        self.awaited_costs = 0
        """How many runs the sampler's `decide` has turned down whose duration its `record` still awaits."""
        self._limits = Limits(until)
        self._has_stop_rules = not self._limits.is_endless or bool(self._limits.predicates)
        self._tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self._skip: Callable[[], int] = (
            skip if callable(skip := getattr(sampler, "skip", None)) else lambda: 0
        )
        self.skips = 0
        """How many runs to skip. A publisher takes one away in place of calling `offer`."""
        self._skips_put_off = 0
        # Whoever asks for a number of runs expects the events of that many.
        may_choose = observer.lets_sampler_choose and self._limits.runs == math.inf
        self._keep = getattr(sampler, "keep", None) if may_choose else None
        self._is_plain = sampler is None and not self._has_stop_rules
        self._decisions_given_back: deque[float] = deque()
        # The runs in flight, each with whether its end is still to be told.
        # The key None puts `on_detach` off until `attach` is done.
        self._in_flight: dict[Any, bool] = {None: False}
        self._lock = threading.RLock()
        self._detached = threading.Event()
        self._timer: threading.Timer | None = None

    @property
    def active(self) -> bool:
        """Whether it may still be given a new run."""
        return self.reason is None

    @property
    def is_locked_by_caller(self) -> bool:
        """Whether the calling thread holds its lock, as it may in a signal handler."""
        try:
            threading.Condition(self._lock).notify()  # which only the lock's owner may do
        except RuntimeError:
            return False
        return True

    def detach(self, reason: EndReason = EndReason.DETACHED) -> None:
        """Take no new run. This does not wait for the runs in flight, so a hook may call it; `wait` does."""
        self.reason = self.reason or reason
        self._settle()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until `on_detach` has returned. Return False if `timeout` seconds pass first."""
        return self._detached.wait(timeout)

    def fail(self, error: Exception) -> None:
        """End at once, log `error` and keep it. A strict bus raises it as well."""
        raise_if_interruption(error)
        if self.error is None:
            self.error, self.reason = error, EndReason.ERROR
            _log.error("detached %s: %r", type(self.observer).__name__, error, exc_info=error)
            self._settle()
        if self.bus.strict:
            raise error

    def await_twins(self) -> None:
        """Wait for the runs that have been answered and are waiting for a tap's twin.

        It returns at once in a signal handler that has interrupted this thread while it holds them up.
        """
        for run in filter(None, list(self._in_flight)):
            if any(subscription.is_locked_by_caller for subscription in run.weights):
                return
            if not all(done.wait(_TWIN_TIMEOUT_S) for done in run.deferred):
                return

    def send_finished_calls(self) -> None:
        """Give the observer a record of the calls that have finished inside each run that is still open."""
        self.await_twins()  # or else such a run would come in two pieces
        for run in filter(None, list(self._in_flight)):
            if entries := run.take_finished(self):
                self.send(
                    RunRecord(run.state.source, run=run.id, weight=run.weights[self], published=entries)
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        name = type(self.observer).__name__
        return f"<Subscription of {name}: {self.reason or 'active'}, {self.runs} runs>"

    # Only the bus calls the methods below. For a run, it calls `offer` and, if that takes it, `leave`.

    def start(self) -> None:
        """Begin, once attaching is complete."""
        self._in_flight.pop(None, None)
        follow_requests(self, is_following=self.active)
        follow_loads(self, is_following=self.active)
        if self.active and (left_s := self._limits.seconds_left()) < threading.TIMEOUT_MAX:
            self._timer = threading.Timer(left_s, self.detach, [EndReason.ELAPSED])
            self._timer.daemon = True
            self._timer.start()
        self._settle()

    def restart_after_fork(self) -> None:
        """Forget the runs in flight, which the parent process reports."""
        self._lock, self._in_flight, self._timer = threading.RLock(), {}, None
        self._guarded(self.observer.on_fork)
        self.start()

    def offer(self, run: Run) -> bool:
        """Decide about a run that is starting. If it is taken, reserve a place in it and note its weight."""
        weight = 1.0 if self._is_plain and not self.observer.satisfied else self._decide()
        if not weight:
            return False
        if self._limits.is_endless:
            # Reserve before checking: `detach` sets `reason`, and then looks at the runs in flight.
            run.weights[self], self._in_flight[run] = weight, True
            if self.reason is None:
                return True
        with self._lock:
            run.weights[self], self._in_flight[run] = weight, True
            if self.reason is None and self._limits.allow(self.runs + len(self._in_flight)):
                return True
            del run.weights[self], self._in_flight[run]
        self.give_back(weight)
        self._settle()
        return False

    def take_one_more(self) -> None:
        """Take the next run too, if the sampler is one that only keeps to a budget."""
        if self._keep:
            self.give_back(1.0)

    def give_back(self, weight: float) -> None:
        """Keep a decision of the sampler for the next run, because the run it was made for did not count."""
        if self.sampler is not None:
            with self._lock:
                self._skips_put_off, self.skips = self._skips_put_off + self.skips, 0
                self._decisions_given_back.append(weight)

    def keep(self, entry: Event | Spans) -> None:
        """Put an event or a batch in its run's record. One that is in no run gets a record of its own."""
        run = entry.frame.run
        if run is None or run.ended:
            self.send(RunRecord(entry.frame.state.source, weight=1.0, published=[entry]))
        else:
            entry.frame.probe.keep(self, entry)  # type: ignore[attr-defined]

    def send(self, record: RunRecord) -> None:
        """Give the observer a record."""
        if self.error is None:
            try:
                for hook in self.hooks.records:
                    hook(record)
            except Exception as error:
                self.fail(error)

    def leave(self, run: Any, is_counted: bool = True) -> None:
        """End its part in a run, which is a `Probe`. Calling it again only finishes what was cut short.

        If it `is_counted`, the run goes towards `runs` and the sampler's costs.
        """
        in_flight, hooks = self._in_flight, self.hooks
        if run not in in_flight:
            return
        is_due, in_flight[run] = in_flight[run], False
        try:
            if is_due and self.error is None:
                if hooks.run_end:
                    hooks.run_end(run)
                if hooks.records and run.row and run.ended:
                    # With a sampler, the wait is compared with that of other calls, so every step must count.
                    is_exact = self.sampler or run.audience.has_hooks
                    waited_ns = perf_counter_ns() - run.entered_ns if is_exact else run.duration_ns
                    published = run.kept.pop(self, ()) if run.kept else ()
                    own = run.weights[self], hooks.mask, published, waited_ns, False
                    record = new_tuple(RunRecord, run.row + own)
                    for each in self._chosen(record) if self._keep else (record,):
                        for hook in hooks.records:
                            hook(each)
        except Exception as error:
            self.fail(error)
        finally:
            self.runs += is_counted
            del in_flight[run]
        if self._is_plain and self.reason is None and not self.observer.satisfied:
            return
        if is_due and not is_counted:
            self.give_back(run.weights[self])
        elif is_due and self._tracks_cost:
            self.report_cost(True, perf_counter_ns() - run.entered_ns)
        if self._has_stop_rules or self.observer.satisfied:
            self._guarded(self._stop_if_due)
        if self.reason is not None:
            self._settle()

    def report_cost(self, observed: bool, duration_ns: int) -> None:
        """Tell the sampler how long a run took that it was asked about."""
        assert self.sampler is not None
        with self._lock:
            self.awaited_costs -= not observed
            self._guarded(self.sampler.record, observed, duration_ns)

    def _chosen(self, record: RunRecord) -> list[RunRecord]:
        """Return the record as the sampler wants it kept or, if it keeps no events, the rows of its calls."""
        assert self._keep is not None
        is_unusual = any(call.cold or call.status for call in record.calls())
        kind = record.model if PREFILL in record.plan else None
        with self._lock:
            weight, is_outlier = self._keep(
                record.weight, record.start_ns, record.duration_ns, is_unusual, kind
            )
        if weight or is_outlier:
            record = record._replace(weight=weight, is_outlier=is_outlier)
        return [record] if weight else [call.without_events() for call in record.calls()]

    def _decide(self) -> float:
        """Return 0 to skip the run that is starting, or else how many runs it stands for."""
        if self._limits.predicates or self.observer.satisfied:
            self._guarded(self._stop_if_due)
        if (sampler := self.sampler) is None:
            return 1.0
        try:
            with self._lock:
                if given_back := self._decisions_given_back:
                    if len(given_back) == 1:
                        self._skips_put_off, self.skips = 0, self._skips_put_off
                    return given_back.popleft()
                if self.skips:  # another thread has decided meanwhile
                    self.skips -= 1
                    return 0.0
                if self.reason is not None:
                    return 0.0
                weight = sampler.decide()
                self.awaited_costs += self._tracks_cost and not weight
                if not self._limits.predicates:  # they must be called before every run
                    self.skips = max(0, self._skip())
                return weight
        except Exception as error:
            self.fail(error)
            return 0.0

    def _stop_if_due(self) -> None:
        if self.reason is None and self.runs == self._limits.runs:
            self.detach(EndReason.RUNS)
        elif self.reason is None and self.observer.satisfied:
            self.detach(EndReason.SATISFIED)
        elif self.reason is None and any(predicate(self) for predicate in self._limits.predicates):
            self.detach(EndReason.PREDICATE)

    def _guarded(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.fail(error)

    def _settle(self) -> None:
        """If it has ended, have the bus stop offering it runs. After its last run, call `on_detach`."""
        if self.reason is None:
            return
        follow_requests(self, is_following=False)
        follow_loads(self, is_following=False)
        is_last = False
        try:
            with self._lock:
                if not self._in_flight and not self.is_finished:
                    is_last = self.is_finished = True
            self.bus.refresh()
        finally:
            if is_last:
                self._call_on_detach()

    def _call_on_detach(self) -> None:
        try:
            if self._timer:
                self._timer.cancel()
            self._guarded(self.observer.on_detach, self)
        finally:
            self._detached.set()
