"""Which runs an observer sees, and until when: the samplers, and the rules that end a subscription."""

from __future__ import annotations

import math
import random
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from instrument.errors import UsageError

_PROBES = 3
_REMEMBERED_BURSTS = 8
# Observing also slows the runs after it, whose caches it has emptied, and keeps a writer busy.
_UNSEEN_COST = 1.8


class Sampler(Protocol):
    """Picks runs for one subscription, which never calls it from two threads at once.

    It may also have a method `skip() -> int`, called after each `decide`. That many of the next runs are then
    skipped without asking, which is cheaper, and `record` is not told of them.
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
    """Takes bursts as often as keeps what observing adds within `share` of the serving time.

    It finds that cost by comparing a burst's runs, hooks included, with the unobserved runs just before them.
    """

    def __init__(self, share: float, *, warmup: int = 0, burst: int = 4) -> None:
        if not 0 < share <= 1 or burst < 1 or warmup < 0:
            raise UsageError("Budget takes a share above 0 and at most 1, and a burst of at least 1")
        super().__init__(warmup)
        self._share = share
        self._burst = burst
        self._probes_left, self._burst_left, self._unrecorded = _PROBES, burst, burst
        self._weight = 1.0
        self._unobserved_ns: deque[int] = deque(maxlen=_PROBES * _REMEMBERED_BURSTS)
        self._observed_ns: deque[int] = deque(maxlen=burst * _REMEMBERED_BURSTS)

    def _consider(self) -> float:
        if not self._burst_left:
            return 0.0
        if self._probes_left > 0 or not self._unobserved_ns:
            self._probes_left -= 1
            return 0.0
        self._burst_left -= 1
        return self._weight

    def record(self, observed: bool, duration_ns: int) -> None:
        if not observed:
            self._unobserved_ns.append(duration_ns)
            return
        self._observed_ns.append(duration_ns)
        self._unrecorded -= 1
        if not self._unrecorded:
            usual_ns = max(1, statistics.median(self._unobserved_ns))
            cost_in_runs = _UNSEEN_COST * self._burst * (statistics.fmean(self._observed_ns) / usual_ns - 1)
            skips = max(0, math.ceil(cost_in_runs / self._share) - self._burst - _PROBES)
            self._rest = skips
            self._probes_left, self._burst_left, self._unrecorded = _PROBES, self._burst, self._burst
            self._weight = 1 + (skips + _PROBES) / self._burst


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
