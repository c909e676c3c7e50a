"""A sampler that spends a fixed share of the serving time."""

from __future__ import annotations

import math
import statistics
from collections import deque

from instrument.errors import UsageError
from instrument.sampling.samplers import RestingSampler

_PROBES = 3
_REMEMBERED_BURSTS = 8
# Observing also slows the runs after it, whose caches it has emptied, and keeps a writer busy.
_UNSEEN_COST = 1.8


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
