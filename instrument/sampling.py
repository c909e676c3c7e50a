"""Which runs an observer sees, and until when: the samplers, and the rules that end a subscription."""

from __future__ import annotations

import math
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from instrument.errors import UsageError

_FIRST_RUNS = 3
_CONTROLS_PER_BURST = 2
_MEASURED_RUNS = 64
_MAX_CLOCKED_SHARE = 0.95
# Observing also slows the runs after it, whose caches it has emptied, and keeps a writer busy.
_UNSEEN_COST = 1.5
_FIRST_EVENTS = 40
_RECENT_RUNS, _JUDGED_EVERY_RUNS = 256, 16


class Sampler(Protocol):
    """Picks runs for one subscription, which never calls it from two threads at once.

    It may also have a method `skip() -> int`, called after each `decide`. That many of the next runs are then
    skipped without asking, which is cheaper, and `record` is not told of them. With a method `keep`,
    as `Budget` has, it also says after each run that it took whether a tracer keeps that run's events.
    """

    def decide(self) -> float:
        """Return 0 to skip the run that is starting, or else how many runs this one stands for."""

    def record(self, observed: bool, duration_ns: int) -> None:
        """Gets the duration of a run that `decide` was asked about, with the observers' hooks included."""


class RestingSampler:
    """The base of the built-in samplers. It skips `_rest` runs before it considers another."""

    def __init__(self, warmup: int) -> None:
        _require_count("warmup", warmup, minimum=0)
        self._rest = warmup

    def decide(self) -> float:
        if self._rest:
            self._rest -= 1
            return 0.0
        return self._consider()

    def skip(self) -> int:
        """Hand the rest over to the caller, unless a subclass has its own `decide` to see every run with."""
        rest = min(self._rest, sys.maxsize) if type(self).decide is RestingSampler.decide else 0
        self._rest -= rest
        return rest

    def _consider(self) -> float:
        raise NotImplementedError


class BurstSampler(RestingSampler):
    """Skips `warmup` runs, then takes `burst` runs in a row whenever the subclass starts a burst."""

    def __init__(self, warmup: int, burst: int, rest_after_burst: int = 0) -> None:
        super().__init__(warmup)
        _require_count("burst", burst, minimum=1)
        self._burst, self._rest_after_burst = burst, rest_after_burst
        self._burst_left = 0
        self._weight = 0.0

    @property
    def tracks_cost(self) -> bool:
        """Whether calling `record` would do anything."""
        return type(self).record is not BurstSampler.record

    def record(self, observed: bool, duration_ns: int) -> None:
        """These samplers keep their rate whatever it costs."""

    def skip(self) -> int:
        return 0 if self.tracks_cost else super().skip()

    def _consider(self) -> float:
        if not self._burst_left:
            self._weight = self._start_burst()
            if not self._weight:
                return 0.0
            self._burst_left = self._burst
        self._burst_left -= 1
        if not self._burst_left:
            self._rest = self._rest_after_burst
        return self._weight

    def _start_burst(self) -> float:
        """Return the weight of each run of a burst that starts now, or 0 for no burst."""
        raise NotImplementedError


class Every(BurstSampler):
    """Takes the first `burst` runs of every `n`."""

    def __init__(self, n: int, *, warmup: int = 0, burst: int = 1) -> None:
        _require_count("n", n, minimum=1)
        _require_count("burst", burst, minimum=1)
        if burst > n:
            raise UsageError(f"a burst of {burst} runs does not fit in every {n}; raise n or lower burst")
        super().__init__(warmup, burst, n - burst)
        self._period = n

    def _start_burst(self) -> float:
        return self._period / self._burst


class Probability(BurstSampler):
    """Each run outside a burst starts one with probability `p`. The same seed picks the same runs."""

    def __init__(self, p: float, seed: int | None = None, *, warmup: int = 0, burst: int = 1) -> None:
        super().__init__(warmup, burst)
        if not 0 <= p <= 1:
            raise UsageError(f"p must be between 0 and 1, not {p!r}")
        self._p = p
        self._random = random.Random(seed).random

    def _start_burst(self) -> float:
        if self._random() >= self._p:
            return 0.0
        mean_runs_skipped = (1 - self._p) / self._p
        return 1 + mean_runs_skipped / self._burst


class Interval(BurstSampler):
    """Takes a burst at once, and then at most one every `seconds`."""

    def __init__(
        self, seconds: float, *, warmup: int = 0, burst: int = 1, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(warmup, burst)
        _require_duration(seconds)
        self._seconds = seconds
        self._clock = clock
        self._due_s = -math.inf
        self._runs_skipped = 0

    def _start_burst(self) -> float:
        now_s = self._clock()
        if now_s < self._due_s:
            self._runs_skipped += 1
            return 0.0
        weight = 1 + self._runs_skipped / self._burst
        self._due_s = now_s + self._seconds
        self._runs_skipped = 0
        return weight


class Budget(RestingSampler):
    """Takes as many runs as keeps what observing adds within `share` of the serving time.

    It takes the first three, and then bursts with gaps of random length. The runs in the gaps are the control
    from which it finds the cost, and a stall among either kind is left out of that.

    Of the runs that it takes, a tracer keeps the events of about `events_per_s` a second, and of as many more
    that were slow, cold or failed. With None, it keeps them all.
    """

    def __init__(
        self, share: float, *, warmup: int = 0, burst: int = 4, events_per_s: float | None = 5.0
    ) -> None:
        if not 0 < share <= 1 or burst < 1 or warmup < 0:
            raise UsageError("Budget takes a share above 0 and at most 1, and a burst of at least 1")
        if events_per_s is not None and not events_per_s > 0:
            raise UsageError(f"events_per_s must be above 0, or None, not {events_per_s!r}")
        super().__init__(warmup)
        self._share, self._burst = share, burst
        self._random = random.Random()
        self._controls_left, self._burst_left, self._weight = 0, _FIRST_RUNS, 1.0
        self._unmeasured = _FIRST_RUNS  # they are slow for other reasons than being observed
        self._control_ns: deque[int] = deque(maxlen=_MEASURED_RUNS)
        self._observed_ns: deque[int] = deque(maxlen=_MEASURED_RUNS)
        self.keep = None if events_per_s is None else _EventChoices(events_per_s).keep

    def record(self, observed: bool, duration_ns: int) -> None:
        if observed and self._unmeasured:
            self._unmeasured -= 1
        else:
            (self._observed_ns if observed else self._control_ns).append(duration_ns)

    def _consider(self) -> float:
        if self._controls_left:
            self._controls_left -= 1
            return 0.0
        weight, self._burst_left = self._weight, self._burst_left - 1
        if not self._burst_left:
            self._plan_next_burst()
        return weight

    def _plan_next_burst(self) -> None:
        share = self._affordable_share()
        mean_burst = max(self._burst, share / (1 - share))
        mean_gap = mean_burst * (1 - share) / share
        gap = max(1, self._around(mean_gap))
        self._burst_left = self._burst if mean_burst == self._burst else max(1, self._around(mean_burst))
        self._controls_left = min(gap, _CONTROLS_PER_BURST)
        self._rest, self._weight = gap - self._controls_left, 1 + gap / self._burst_left

    def _affordable_share(self) -> float:
        observed, controls = len(self._observed_ns), len(self._control_ns)
        if observed < 2 * self._burst - 1 or min(observed, controls) < _FIRST_RUNS:
            return 0.5
        cost = _UNSEEN_COST * (_typical_ns(self._observed_ns) / max(1, _typical_ns(self._control_ns)) - 1)
        return self._share / max(cost, self._share / _MAX_CLOCKED_SHARE)

    def _around(self, mean: float) -> int:
        return int(mean * self._random.uniform(0.5, 1.5) + self._random.random())


def _typical_ns(durations_ns: Sequence[int]) -> float:
    """Return a mean that stalls do not move: without the extremes, and at most twice the median."""
    ordered, left_out = sorted(durations_ns), max(1, len(durations_ns) // 8)
    kept = ordered[left_out:-left_out]
    return min(sum(kept) / len(kept), 2 * ordered[len(ordered) // 2])


class _EventChoices:
    """Judges each run among those of its `kind`, so that a prefill is never slow for being no decode step."""

    def __init__(self, events_per_s: float) -> None:
        self._by_kind: dict[object, _EventChoice] = defaultdict(lambda: _EventChoice(events_per_s))

    def keep(
        self, weight: float, start_ns: int, duration_ns: int, is_unusual: bool, kind: object = None
    ) -> tuple[float, bool]:
        return self._by_kind[kind].keep(weight, start_ns, duration_ns, is_unusual)


class _EventChoice:
    """Decides after a run whether its events are kept: as one of a sample, or because it stands out."""

    def __init__(self, events_per_s: float) -> None:
        self._period_ns = 1e9 / events_per_s
        self._first_left = _FIRST_EVENTS  # a short program must have some too
        self._sample_due_ns = self._outliers_paid_ns = 0.0
        self._owed_weight = 0.0
        self._recent_ns: deque[int] = deque(maxlen=_RECENT_RUNS)
        self._runs, self._slow_ns, self._worst_ns = 0, math.inf, 0

    def keep(self, weight: float, start_ns: int, duration_ns: int, is_unusual: bool) -> tuple[float, bool]:
        """Return how many runs its events stand for, or 0 to drop them, and whether it is an outlier.

        `is_unusual` says that it was cold or failed.
        """
        is_slow = duration_ns > self._slow_ns
        self._learn(duration_ns)
        self._owed_weight += weight
        # The sample goes by when a run began. By its end, a long run would be picked more often than others.
        if (self._first_left or start_ns >= self._sample_due_ns) and not is_unusual:
            self._first_left, self._sample_due_ns = max(0, self._first_left - 1), start_ns + self._period_ns
            weight, self._owed_weight = self._owed_weight, 0.0
            return weight, False
        if not (is_slow or is_unusual):
            return 0.0, False
        # Outliers may use some seconds' allowance at once. Then one must be twice as slow as the last.
        paid_ns = max(self._outliers_paid_ns, start_ns) + self._period_ns
        has_room = paid_ns - start_ns <= _FIRST_EVENTS * self._period_ns
        if not (has_room or duration_ns > 2 * self._worst_ns):
            return 0.0, True
        self._outliers_paid_ns, self._worst_ns = paid_ns, duration_ns
        self._owed_weight -= 1
        return 1.0, True

    def _learn(self, duration_ns: int) -> None:
        self._recent_ns.append(duration_ns)
        self._runs += 1
        if self._runs % _JUDGED_EVERY_RUNS == 0:
            ordered = sorted(self._recent_ns)
            self._slow_ns = max(2 * ordered[len(ordered) // 2], 1.25 * ordered[int(0.9 * len(ordered))])


@dataclass(frozen=True)
class Runs:
    """Stop after exactly `n` observed runs, however many threads serve."""

    n: int

    def __post_init__(self) -> None:
        _require_count("n", self.n, minimum=1)


@dataclass(frozen=True)
class Elapsed:
    """Stop `seconds` after attaching, with or without traffic."""

    seconds: float

    def __post_init__(self) -> None:
        _require_duration(self.seconds)


StopRule = Runs | Elapsed | Callable[[Any], bool]
"""A function is called with the subscription, before every run and after each observed one."""


class Limits:
    """The stop rules of one subscription, sorted by kind. Its time starts when it is made."""

    def __init__(self, until: StopRule | Sequence[StopRule] | None) -> None:
        rules = [] if until is None else list(until) if isinstance(until, Sequence) else [until]
        for rule in rules:
            if not isinstance(rule, Runs | Elapsed) and not callable(rule):
                raise UsageError(f"until takes Runs(n), Elapsed(seconds) or a predicate, not {rule!r}")
        self.runs = min((rule.n for rule in rules if isinstance(rule, Runs)), default=math.inf)
        self.predicates = [rule for rule in rules if callable(rule)]
        duration_s = min((rule.seconds for rule in rules if isinstance(rule, Elapsed)), default=math.inf)
        self._deadline_s = time.monotonic() + duration_s
        self.is_endless = self.runs == duration_s == math.inf

    def seconds_left(self) -> float:
        return self._deadline_s - time.monotonic()

    def allow(self, runs: int) -> bool:
        """Whether a run may start that would be the `runs`th."""
        return runs <= self.runs and time.monotonic() < self._deadline_s


def _require_count(name: str, value: int, *, minimum: int) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def _require_duration(seconds: float) -> None:
    if not 0 <= seconds < math.inf:
        raise UsageError(f"seconds must be finite and not negative, not {seconds!r}")
