"""Durations in logarithmic buckets: exact counts and sums, quantiles within 0.8%, and they add up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sinks.analysis.runs import Numbers

_BUCKETS_PER_DOUBLING_BITS = 7
BUCKET_BITS = 13


def buckets_of(durations_ns: Numbers) -> Numbers:
    """Return each duration's bucket: its float exponent and first mantissa bits, a cheap logarithm."""
    bits = np.maximum(durations_ns, 1).astype(np.float64).view(np.int64)
    return (bits >> 52 - _BUCKETS_PER_DOUBLING_BITS) - (1023 << _BUCKETS_PER_DOUBLING_BITS)


@dataclass(frozen=True)
class Histogram:
    """A histogram of durations that stores only the buckets in use, in rising order."""

    buckets: Numbers
    counts: Numbers
    sums_ns: Numbers

    @classmethod
    def of(cls, counts: Mapping[int, int]) -> Histogram:
        """From durations in ns, and how often each occurred."""
        durations_ns, times = (np.array(list(column), np.int64) for column in (counts, counts.values()))
        return cls.combined(buckets_of(durations_ns), times, durations_ns * times)

    @classmethod
    def combined(cls, buckets: Numbers, counts: Numbers, sums_ns: Numbers) -> Histogram:
        """Build a histogram from entries in any order, adding up those that share a bucket."""
        order = np.argsort(buckets, kind="stable")
        ordered = buckets[order]
        starts = np.flatnonzero(np.diff(ordered, prepend=-1))
        return cls(
            ordered[starts], np.add.reduceat(counts[order], starts), np.add.reduceat(sums_ns[order], starts)
        )

    def __add__(self, other: Histogram) -> Histogram:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Histogram.combined(*map(np.concatenate, pairs))

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def total_ns(self) -> int:
        return int(self.sums_ns.sum())

    def quantile_ns(self, fraction: float) -> int:
        """Return a quantile, interpolated as numpy does, taking each duration as its bucket's mean."""
        rank = fraction * (self.count - 1)
        around = np.searchsorted(self.counts.cumsum(), [np.floor(rank), np.ceil(rank)], side="right")
        low, high = self.sums_ns[around] / self.counts[around]
        return round(float(low + (high - low) * (rank % 1)))

    def statistics(self) -> dict[str, int]:
        quantiles = {"median_ns": 0.5, "p95_ns": 0.95, "p99_ns": 0.99}
        return {
            "count": self.count,
            **{name: self.quantile_ns(fraction) for name, fraction in quantiles.items()},
            "mean_ns": round(self.total_ns / self.count),
        }
