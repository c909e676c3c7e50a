"""The latencies that a diff compares: those of every call and every request, with their uncertainty."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from instrument import DECODE, PREFILL, rounded_ns
from sinks.analysis.rows import Rows, Tally
from sinks.analysis.runs import NOBODY, Numbers, scrambled
from sinks.analysis.scan import Log

# A disturbance only ever adds time, so the quicker half of the runs says most about the model.
QUANTILES = np.array([0.1, 0.25, 0.5])

_Z_95 = 1.96
_STRETCHES, _MIN_RUNS_IN_A_STRETCH, _MAX_DRAWN = 10, 20, 4000
# Student's t for ten stretches, times the error of their median in units of their interquartile range.
_RANGES_IN_95 = 2.26 * 1.25 / 1.35 / _STRETCHES**0.5
_MAX_KEYS = 1000
_UNCLOCKED = "unobserved"


class Kind(NamedTuple):
    """Runs are like each other only within one kind."""

    plan: str
    is_cold: bool = False

    @property
    def is_unclocked(self) -> bool:
        return self.plan.startswith(_UNCLOCKED)

    def __str__(self) -> str:
        named = self.plan and not self.is_unclocked
        return f"{'cold ' * self.is_cold}{self.plan or 'observed'}{'-plan' if named else ''} runs"


UNOBSERVED = Kind(_UNCLOCKED)


class Latencies:
    """How many runs took each time, and a bounded draw of them with when they began."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.sources: set[str] = set()
        self._drawn: Numbers = np.empty((2, 0), np.int64)

    @property
    def total_ns(self) -> int:
        return sum(time_ns * count for time_ns, count in self.counts.items())

    def add(self, durations_ns: Numbers, starts_ns: Numbers | None = None) -> None:
        times_ns, counts = np.unique(rounded_ns(durations_ns), return_counts=True)
        self.counts.update(dict(zip(times_ns.tolist(), counts.tolist(), strict=True)))
        if starts_ns is not None:
            self._draw(np.stack([starts_ns, durations_ns])[:, starts_ns != NOBODY])

    def merge(self, other: Latencies) -> None:
        self.counts.update(other.counts)
        self.sources |= other.sources
        self._draw(other._drawn)

    def log_quantiles(self) -> tuple[Numbers, Numbers, Numbers]:
        """Return the logarithm of each quantile, and how far its 95% interval reaches below and above it."""
        times_ns = sorted(self.counts)
        reached = np.cumsum([self.counts[time_ns] for time_ns in times_ns])
        spread = _Z_95 * np.sqrt(QUANTILES * (1 - QUANTILES) / reached[-1])
        ranks = np.clip([QUANTILES - spread, QUANTILES, QUANTILES + spread], 0, 1) * reached[-1]
        low, middle, high = np.log(np.maximum(times_ns, 1))[np.searchsorted(reached, ranks)]
        drift = self._drift()
        return middle, np.maximum(middle - low, drift), np.maximum(high - middle, drift)

    def parted_at(self, moment_ns: int) -> list[Latencies]:
        """Return the drawn runs before that moment and those since, or only itself if either are few."""
        starts_ns, durations_ns = self._drawn
        parts = [Latencies(), Latencies()]
        for part, is_own in zip(parts, (starts_ns < moment_ns, starts_ns >= moment_ns), strict=True):
            part.add(durations_ns[is_own], starts_ns[is_own])
        return parts if min(part.counts.total() for part in parts) >= _MIN_RUNS_IN_A_STRETCH else [self]

    def _drift(self) -> Numbers:
        """Return the interval that follows from how stretches of the recording differ.

        Neighbouring runs meet the same machine, so a million of them say no more than those stretches do.
        """
        starts_ns, durations_ns = self._drawn
        if len(starts_ns) < _STRETCHES * _MIN_RUNS_IN_A_STRETCH:
            return np.zeros(len(QUANTILES))
        stretches = np.array_split(np.log(np.maximum(durations_ns[starts_ns.argsort()], 1)), _STRETCHES)
        low, high = np.quantile([np.quantile(each, QUANTILES) for each in stretches], [0.25, 0.75], axis=0)
        drift: Numbers = _RANGES_IN_95 * (high - low)
        return drift

    def _draw(self, more: Numbers) -> None:
        """A run's lot is a hash of its start, so the draw does not depend on the order of reading."""
        self._drawn = np.concatenate([self._drawn, more], axis=1)
        if self._drawn.shape[1] > _MAX_DRAWN:
            lots = scrambled(self._drawn[0])
            self._drawn = self._drawn[:, np.argpartition(lots, _MAX_DRAWN)[:_MAX_DRAWN]]


class _LatencyTally(Tally):
    """The successful rows of a table, under the keys that a subclass gives them."""

    columns: tuple[str, ...] = "source", "start_ns", "duration_ns", "status"

    def __init__(self, log: Log) -> None:
        self._log = log
        self.latencies: dict[Any, Latencies] = defaultdict(Latencies)

    def add(self, rows: Rows) -> None:
        durations_ns, starts_ns = rows.numbers("duration_ns"), rows.wall_ns(self._log.catalog)
        is_sound = (rows.numbers("status") == 0) & (durations_ns != NOBODY)
        for key, members in islice(self._groups(rows), _MAX_KEYS):
            if (own := members[is_sound[members]]).size and self._has_room(key):
                self.latencies[key].add(durations_ns[own], starts_ns[own])
                self.latencies[key].sources.update(rows.batch["source"].take(own).unique().to_pylist())

    def merge(self, other: Self) -> None:
        for key in filter(self._has_room, other.latencies):
            self.latencies[key].merge(other.latencies[key])

    def _has_room(self, key: Hashable) -> bool:
        return key in self.latencies or len(self.latencies) < _MAX_KEYS

    def _groups(self, rows: Rows) -> Iterator[tuple[Hashable, Numbers]]:
        raise NotImplementedError


class CallLatencies(_LatencyTally):
    """Its keys are a model and a `Kind`."""

    table = "calls"
    columns = (*_LatencyTally.columns, "model", "plan", "cold", "clocked")

    def _groups(self, rows: Rows) -> Iterator[tuple[Hashable, Numbers]]:
        keys = rows.models(self._log.models), "plan", rows.numbers("cold"), rows.numbers("clocked")
        for (model, plan, is_cold, is_clocked), members in rows.split(*keys):
            if not is_clocked:
                plan = "-".join(
                    [_UNCLOCKED, *(phase for phase in (PREFILL, DECODE) if phase in (plan or ""))]
                )
            yield (model, Kind(plan or "", bool(is_cold))), members


class RequestLatencies(_LatencyTally):
    """Its keys are the requests' names."""

    table = "requests"
    columns = (*_LatencyTally.columns, "name")

    def _groups(self, rows: Rows) -> Iterator[tuple[Hashable, Numbers]]:
        return ((name or "", members) for (name,), members in rows.split("name"))
