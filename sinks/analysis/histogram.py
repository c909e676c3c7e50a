"""Durations in logarithmic buckets: exact counts and sums, quantiles within 0.8%, and they add up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from sinks.analysis.runs import Numbers

_BUCKETS_PER_DOUBLING_BITS = 7
_BUCKET_BITS = 13
_BUCKET_MASK = (1 << _BUCKET_BITS) - 1
_MAX_PENDING_ROWS = 100_000
_CELLS_PER_ROW = 4
USUAL_FRACTION, STALL_RATIO = 0.75, 2
"""A stall takes over that many times the duration at that quantile."""
_TAIL_FRACTION = 0.01

_Key = TypeVar("_Key")


def buckets_of(durations_ns: Numbers) -> Numbers:
    """Number the buckets of `instrument.rounded_ns`, by a float's exponent and first mantissa bits."""
    bits = np.maximum(durations_ns, 1).astype(np.float64).view(np.int64)
    return (bits >> 52 - _BUCKETS_PER_DOUBLING_BITS) - (1023 << _BUCKETS_PER_DOUBLING_BITS)


@dataclass(frozen=True)
class Histogram:
    """A histogram of durations that stores only the buckets in use, in rising order."""

    buckets: Numbers
    counts: Numbers
    sums_ns: Numbers

    @classmethod
    def total(cls, parts: Sequence[Histogram]) -> Histogram:
        if len(parts) == 1:
            return parts[0]
        buckets, counts, sums_ns = _columns(parts)
        order = np.argsort(buckets, kind="stable")
        starts = np.flatnonzero(np.diff(buckets[order], prepend=-1))
        return cls(
            buckets[order[starts]], *(np.add.reduceat(each[order], starts) for each in (counts, sums_ns))
        )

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

    def typical_limit(self) -> int:
        """Return the last bucket that holds no stall: that of twice the duration at p75.

        So a kind of run that makes up over a quarter of all is typical, however long it takes.
        """
        at = np.searchsorted(self.counts.cumsum(), int(USUAL_FRACTION * (self.count - 1)), side="right")
        return int(buckets_of(self.sums_ns[at : at + 1] // self.counts[at] * STALL_RATIO)[0])

    def up_to(self, bucket: int) -> Histogram:
        end = np.searchsorted(self.buckets, bucket, side="right")
        return Histogram(self.buckets[:end], self.counts[:end], self.sums_ns[:end])

    def tail_ns(self) -> int:
        """Return the sum over the slowest hundredth, or over the slowest one of fewer than a hundred."""
        slower = self.count - self.counts.cumsum()
        taken = np.clip(max(1, round(_TAIL_FRACTION * self.count)) - slower, 0, self.counts)
        return round(float((self.sums_ns * (taken / self.counts)).sum()))

    def statistics(self) -> dict[str, int]:
        quantiles = {"median_ns": 0.5, "p95_ns": 0.95, "p99_ns": 0.99}
        return {
            "count": self.count,
            **{name: self.quantile_ns(fraction) for name, fraction in quantiles.items()},
            "mean_ns": round(self.total_ns / self.count),
        }


class Histograms(Generic[_Key]):
    """Many histograms, which are filled together. Each has a key, and a number to stand for it in arrays."""

    def __init__(self) -> None:
        self.keys: list[_Key] = []
        self._numbers: dict[_Key, int] = {}
        # They are kept as one, with a key's number in the bits above the bucket.
        self._parts: list[Histogram] = []
        self._pending_rows = 0

    def number(self, key: _Key) -> int:
        if (number := self._numbers.setdefault(key, len(self.keys))) == len(self.keys):
            self.keys.append(key)
        return number

    def count(self, numbers: Numbers, durations_ns: Numbers, summed_ns: Numbers | None = None) -> None:
        """Count each duration under a key's number. Its bucket adds up `summed_ns` if given, or else it."""
        if not len(numbers):
            return
        buckets, sums_ns = buckets_of(durations_ns), durations_ns if summed_ns is None else summed_ns
        low = int(buckets.min())
        width = int(buckets.max()) - low + 1
        if len(self.keys) * width > _CELLS_PER_ROW * len(numbers):
            self._keep(Histogram(numbers << _BUCKET_BITS | buckets, np.ones_like(buckets), sums_ns))
            return
        cells = numbers * width + buckets - low  # a full table is small enough, and much quicker to fill
        counts = np.bincount(cells)
        used = np.flatnonzero(counts)
        sums_ns = np.bincount(cells, sums_ns)[used].astype(np.int64)
        self._keep(Histogram(used // width << _BUCKET_BITS | used % width + low, counts[used], sums_ns))

    def merge(self, other: Histograms[_Key]) -> None:
        numbers = np.array(list(map(self.number, other.keys)), np.int64)
        for part in other._parts:
            buckets = numbers[part.buckets >> _BUCKET_BITS] << _BUCKET_BITS | part.buckets & _BUCKET_MASK
            self._keep(Histogram(buckets, part.counts, part.sums_ns))

    def compact(self) -> None:
        if self._pending_rows:
            table = pa.table(_columns(self._parts), ["bucket", "count", "ns"])
            sums = table.group_by("bucket", use_threads=False).aggregate([("count", "sum"), ("ns", "sum")])
            sums = sums.sort_by("bucket")
            self._parts = [Histogram(*(sums[name].to_numpy() for name in ("bucket", "count_sum", "ns_sum")))]
            self._pending_rows = 0

    @cached_property
    def by_key(self) -> dict[_Key, Histogram]:
        """The histograms that have counts. Nothing may be added once they have been asked for."""
        self.compact()
        if not self._parts:
            return {}
        (whole,) = self._parts
        cuts = np.searchsorted(whole.buckets >> _BUCKET_BITS, np.arange(len(self.keys) + 1)).tolist()
        buckets = whole.buckets & _BUCKET_MASK
        return {
            key: Histogram(buckets[start:end], whole.counts[start:end], whole.sums_ns[start:end])
            for key, (start, end) in zip(self.keys, pairwise(cuts), strict=True)
            if start < end
        }

    def _keep(self, part: Histogram) -> None:
        if len(part.buckets):
            self._parts.append(part)
            self._pending_rows += len(part.buckets)
        # Waiting for as many rows as are compacted keeps the work linear, however many keys there are.
        if self._pending_rows > _MAX_PENDING_ROWS and self._pending_rows >= len(self._parts[0].buckets):
            self.compact()


def _columns(parts: Sequence[Histogram]) -> list[Numbers]:
    return [np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)]
