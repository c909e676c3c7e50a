"""Times two models in turns, so that whatever the machine does, it does to both."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from runtime.comparing.side import Side
from runtime.model.graph import Array

MIN_ROUNDS = 6  # with fewer, not even the extremes bound a median with 95% confidence

_TURN_NS = 10_000_000
_WARMUP_RUNS = 3
_TAIL = 0.025


class Latencies(NamedTuple):
    a_ns: float
    b_ns: float
    ratio: float
    low: float
    high: float


def time_in_turns(a: Side, b: Side, samples: Sequence[Sequence[Array]], rounds: int) -> Latencies:
    """Give each model a turn in each round, on the same samples, and take the median of the rounds' ratios.

    Which model starts alternates. A turn's first run is not timed, since the other model filled the caches.
    """
    stored = {side: [side.stored(sample) for sample in samples] for side in (a, b)}
    run_ns = max(min(side.time_ns(stored[side][0]) for _ in range(_WARMUP_RUNS)) for side in (a, b))
    positions = itertools.cycle(range(len(samples)))
    medians_ns: dict[Side, list[float]] = {a: [], b: []}
    for round_number in range(rounds):
        turn = list(itertools.islice(positions, math.ceil(_TURN_NS / run_ns)))
        for side in (b, a) if round_number % 2 else (a, b):
            _, *times_ns = (side.time_ns(stored[side][position]) for position in (turn[0], *turn))
            medians_ns[side].append(statistics.median(times_ns))
    ratios = sorted(b_ns / a_ns for a_ns, b_ns in zip(medians_ns[a], medians_ns[b], strict=True))
    outside = _ranks_outside_interval(rounds)
    a_ns, b_ns, ratio = map(statistics.median, (medians_ns[a], medians_ns[b], ratios))
    return Latencies(a_ns, b_ns, ratio, ratios[outside], ratios[-1 - outside])


def _ranks_outside_interval(count: int) -> int:
    """Return how many of `count` sorted values lie below the 95% interval of their median."""
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    return sum(1 for _ in itertools.takewhile(lambda chance: chance <= _TAIL, chances)) - 1
