"""Which runs an observer sees, and until when."""

from __future__ import annotations

import itertools
import math
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from instrument.errors import UsageError

if TYPE_CHECKING:
    from instrument.core.subscription import Subscription


class Sampler(Protocol):
    """Picks runs for one subscription, which never calls it from two threads at once."""

    def decide(self) -> float:
        """0 skips the run that is starting; otherwise, how many runs this one stands for."""

    def record(self, observed: bool, duration_ns: int) -> None:
        """What a run that `decide` was asked about took, with the observers' hooks."""


class BurstSampler:
    """Skips `warmup` runs, then takes `burst` runs in a row whenever the subclass starts a burst.

    Bursts exist because the first run of a plan that has been idle is slower than the rest.
    """

    @property
    def tracks_cost(self) -> bool:
        """Whether calling `record` would do anything."""
        return type(self).record is not BurstSampler.record

    def __init__(self, warmup: int, burst: int) -> None:
        _require_count("warmup", warmup, minimum=0)
        _require_count("burst", burst, minimum=1)
        self._burst = burst
        self._skips = itertools.repeat(True, warmup)
        """One item for each run to skip. Any thread may take one, without a lock and in place of `decide`."""
        self._burst_left = 0
        self._weight = 0.0

    def decide(self) -> float:
        if self._burst_left:
            self._burst_left -= 1
            if not self._burst_left:
                self._rest()
        elif next(self._skips, False):
            return 0.0
        else:
            self._weight = self._start_burst()
            if self._weight:
                self._burst_left = self._burst - 1
                if not self._burst_left:
                    self._rest()
        return self._weight

    def record(self, observed: bool, duration_ns: int) -> None:
        """These samplers keep their rate whatever it costs."""

    def _start_burst(self) -> float:
        """The weight of each run of a burst that starts now, or 0 for no burst."""
        raise NotImplementedError

    def _rest(self) -> None:
        """A burst has ended."""


class Every(BurstSampler):
    """The first `burst` runs of every `n`."""

    def __init__(self, n: int, *, warmup: int = 0, burst: int = 1) -> None:
        super().__init__(warmup, burst)
        _require_count("n", n, minimum=1)
        if burst > n:
            raise UsageError(f"a burst of {burst} runs does not fit in every {n}; raise n or lower burst")
        self._period = n

    def _start_burst(self) -> float:
        return self._period / self._burst

    def _rest(self) -> None:
        self._skips = itertools.repeat(True, min(self._period - self._burst, sys.maxsize))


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
    """A burst at once, then at most one every `seconds`."""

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


StopRule = Runs | Elapsed | Callable[["Subscription"], bool]


def _require_count(name: str, value: int, *, minimum: int) -> None:
    if not hasattr(value, "__index__") or value < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def _require_duration(seconds: float) -> None:
    if not 0 <= seconds < math.inf:
        raise UsageError(f"seconds must be finite and not negative, not {seconds!r}")
