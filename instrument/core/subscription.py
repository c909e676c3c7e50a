"""One observer's stay on a bus: which runs it takes, and when it leaves."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import repeat
from typing import Any, Self

from instrument.core.batches import WholeRun
from instrument.core.events import Frame, ModelInfo, Run, Source
from instrument.core.observer import Hooks, Observer
from instrument.errors import UsageError, raise_if_interruption
from instrument.sampling.samplers import Sampler
from instrument.sampling.stop_rules import Limits, StopRule

_log = logging.getLogger("optap")

_FAILED = -1  # stands for a duration where unobserved runs are counted
_SIGNIFICANT_BITS = 8
_MAX_MODELS = 1024
_ALL_FELT_RUNS, _FELT_PERIOD = 256, 17  # after the first runs, what the caller waited is only sampled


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


@dataclass(slots=True)
class LatencyRecord:
    """How long those runs of a model took that an observer did not see, since the previous record."""

    source: Source
    model: ModelInfo | None
    durations_ns: Sequence[int]
    """Single runs. The bus itself leaves this empty, and uses `counts`."""
    counts: Mapping[int, int]
    """From a duration in nanoseconds, rounded by at most 0.4%, to the number of runs that took that long."""
    failed_runs: int = 0
    """How many more runs raised an error. Their durations are not kept."""
    felt_ns: Sequence[tuple[str, int]] = ()
    """For a sample of the runs that the observer did see: the plan, and how long the caller waited in all."""
    slowed_counts: Mapping[int, int] = field(default_factory=dict)
    """Like `counts`, for the runs that another observer slowed down, and that `counts` leaves out."""


class _CountsByModel(dict[ModelInfo | None, dict[int, int]]):
    def __missing__(self, model: ModelInfo | None) -> dict[int, int]:
        if len(self) >= _MAX_MODELS:  # models come and go, and this observer never asks for their counts
            self.clear()
        return self.setdefault(model, defaultdict(int))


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
        self.mask = int(observer.mask)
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
        self._felt_ns: deque[list[Any]] = deque(maxlen=_ALL_FELT_RUNS)
        """The model, plan and felt duration of each of the latest runs."""
        self._tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self._skip: Callable[[], int] = (
            skip if callable(skip := getattr(sampler, "skip", None)) else lambda: 0
        )
        self.skips = repeat(True, 0)
        """One item for each run to skip. Any thread may take one in place of calling `offer`."""
        self._decisions_given_back: deque[float] = deque()
        self._unobserved: dict[ModelInfo | None, dict[int, int]] = _CountsByModel()
        # The runs in flight, each with whether `on_run_end` is still due.
        # The key None puts `on_detach` off until `attach` is done.
        self._in_flight: dict[object, bool] = {None: False}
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

    def take_unobserved(self) -> list[LatencyRecord]:
        """Return, for each model, a record of the latencies since the last call."""
        felt, records = [self._felt_ns.popleft() for _ in range(len(self._felt_ns)) if self._felt_ns], []
        for model in dict.fromkeys([*self._unobserved, *(entry[0] for entry in felt)]):
            counts, own = (
                self._unobserved.pop(model, {}),
                [(plan, ns) for of, plan, ns in felt if of is model],
            )
            failed_runs = counts.pop(_FAILED, 0)
            slowed = {_FAILED - 1 - key: counts.pop(key) for key in list(counts) if key < _FAILED}
            records.append(LatencyRecord(self.bus.source, model, (), counts, failed_runs, own, slowed))
        return records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        name = type(self.observer).__name__
        return f"<Subscription of {name}: {self.reason or 'active'}, {self.runs} runs>"

    # Only the bus calls the methods below. For a run, it calls `offer`, then `enter` and `leave`.

    def start(self) -> None:
        """Begin the stay, once attaching is complete."""
        self._in_flight.pop(None, None)
        if self.active and (left_s := self._limits.seconds_left()) < threading.TIMEOUT_MAX:
            self._timer = threading.Timer(left_s, self.detach, [EndReason.ELAPSED])
            self._timer.daemon = True
            self._timer.start()
        self._settle()

    def restart_after_fork(self) -> None:
        """Forget the runs in flight and the latencies so far, which the parent process reports."""
        self._lock, self._in_flight, self._timer = threading.RLock(), {}, None
        self._unobserved.clear()
        self._felt_ns.clear()
        self._guarded(self.observer.on_fork)
        self.start()

    def offer(self) -> float:
        """Decide about a run that is starting. Return 0 to skip it, or else how many runs it stands for."""
        if self._limits.predicates or self.observer.satisfied:
            self._guarded(self._stop_if_due)
        if self.sampler is None:
            return 1.0
        if not self._decisions_given_back and next(self.skips, False):
            return 0.0
        try:
            with self._lock:
                if self._decisions_given_back:
                    return self._decisions_given_back.popleft()
                if self.reason is not None or next(self.skips, False):
                    return 0.0
                weight = self.sampler.decide()
                self.awaited_costs += self._tracks_cost and not weight
                if not self._limits.predicates:  # they must be called before every run
                    self.skips = repeat(True, self._skip())
                return weight
        except Exception as error:
            self.fail(error)
            return 0.0

    def give_back(self, weight: float) -> None:
        """Keep a decision of the sampler for the next run, because the run it was made for did not count."""
        if self.sampler is not None:
            self._decisions_given_back.append(weight)

    def enter(self, run: object) -> bool:
        """Reserve a place in a run that it took. Return False if it has ended or reached a limit since."""
        # Reserve before checking: `detach` sets `reason`, and then looks at these.
        if self._limits.is_endless:
            self._in_flight[run] = True
            if self.reason is None:
                return True
        with self._lock:
            self._in_flight[run] = True
            if self.reason is None and self._limits.allow(self.runs + len(self._in_flight)):
                return True
            del self._in_flight[run]
        self._settle()
        return False

    def leave(self, run: Run, is_counted: bool, last: Frame) -> None:
        """End its part in a run. If it `is_counted`, the run goes towards `runs` and the sampler's costs."""
        is_due, self._in_flight[run] = self._in_flight.get(run), False
        try:
            if is_due and self.hooks.run_end and self.error is None:
                self.hooks.run_end(run)
        except Exception as error:
            self.fail(error)
        finally:
            self.runs += is_counted and is_due is not None  # None if it has left this run already
            del self._in_flight[run]
        if is_due and not is_counted:
            self.give_back(run.weights[self])
        elif is_due and (self._tracks_cost or self.runs < _ALL_FELT_RUNS or not self.runs % _FELT_PERIOD):
            run.felt += ([last.model, last.plan, time.perf_counter_ns() - run.start_ns],)
            self._note_cost(run.felt[-1], not (last.cold or run.status))
        if self._has_stop_rules or self.observer.satisfied:
            self._guarded(self._stop_if_due)
        if self.reason is not None:
            self._settle()

    def transfer(self, stand_in: object, run: Run) -> None:
        """Move a place that was reserved before its run existed."""
        if stand_in in self._in_flight:
            self._in_flight[run] = True
            del self._in_flight[stand_in]

    def leave_whole(self, stand_in: object, whole: WholeRun | None) -> None:
        """Like `leave`, for a run that goes to `on_whole_run`. Without `whole`, only give up the place."""
        try:
            if whole and self.error is None:
                self.hooks.whole_run(whole)  # type: ignore[misc]
        except Exception as error:
            self.fail(error)
        finally:
            if stand_in in self._in_flight:  # nothing here is a call, so no thread or signal comes between
                self.runs += 1
                del self._in_flight[stand_in]
        if whole and (self._tracks_cost or self.runs < _ALL_FELT_RUNS or not self.runs % _FELT_PERIOD):
            _, model, plan, is_cold, _ = whole.kind
            self._note_cost([model, plan, time.perf_counter_ns() - whole.start_ns], not is_cold)
        if self._has_stop_rules or self.reason or self.observer.satisfied:
            self._guarded(self._stop_if_due)
            self._settle()

    def count_unobserved(self, model: ModelInfo | None, duration_ns: int, failed: bool) -> None:
        """Count a run that the observer did not see, under its duration rounded to a few significant bits."""
        if (shift := duration_ns.bit_length() - _SIGNIFICANT_BITS) > 0:
            duration_ns = (duration_ns >> shift << 1 | 1) << shift - 1
        self._unobserved[model][_FAILED if failed else duration_ns] += 1

    def count_slowed(self, model: ModelInfo | None, duration_ns: int, failed: bool) -> None:
        """Count a run that the observer did not see and another slowed down, under a key below `_FAILED`."""
        shift = max(0, duration_ns.bit_length() - _SIGNIFICANT_BITS)
        self._unobserved[model][_FAILED if failed else _FAILED - 1 - (duration_ns >> shift << shift)] += 1

    def report_cost(self, observed: bool, duration_ns: int) -> None:
        """Tell the sampler how long a run took that it was asked about."""
        assert self.sampler is not None
        with self._lock:
            self.awaited_costs -= not observed
            self._guarded(self.sampler.record, observed, duration_ns)

    def _note_cost(self, note: list[Any], is_typical: bool) -> None:
        if is_typical:
            self._felt_ns.append(note)
        if self._tracks_cost:
            self.report_cost(True, note[-1])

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
        is_last = False
        try:
            with self._lock:
                if not self._in_flight and not self.is_finished:
                    is_last = self.is_finished = True
            self.bus.refresh()
        finally:
            if is_last:
                self._say_goodbye()

    def _say_goodbye(self) -> None:
        try:
            if self._timer:
                self._timer.cancel()
            self._guarded(self.observer.on_detach, self)
        finally:
            self._detached.set()
