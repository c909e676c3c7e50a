"""Times several things in turns, so that a busy machine slows all alike, and bounds their ratios."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

MIN_ROUNDS = 6  # with fewer, not even the extremes bound a median with 95% confidence

_TAIL = 0.025

OnProgress = Callable[[int, int, str], object]
"""Takes the steps done, the steps in all, and what they are steps of."""


def no_progress(done: int, total: int, what: str) -> None:
    """Show nothing."""


class Turn(NamedTuple):
    """What one side cost in one round, for each input."""

    wall_ns: float
    cpu_ns: float
    """That of all the process's threads."""
    call_ns: float = 0
    """How long one call took, where a call holds several inputs."""
    memory_bytes: float = 0


class Ratio(NamedTuple):
    """The median of the rounds' ratios, and its 95% interval."""

    median: float
    low: float
    high: float


class Rounds:
    """Gives each side a turn in each round. A side is called with the round's number."""

    def __init__(self, sides: Sequence[Callable[[int], Turn]]) -> None:
        self._sides = sides
        self._turns: list[list[Turn]] = [[] for _ in sides]
        self.count = 0

    def play(self) -> None:
        """Play one more round. The order is reversed every time."""
        order = list(zip(self._sides, self._turns, strict=True))
        for side, turns in reversed(order) if self.count % 2 else order:
            turns.append(side(self.count))
        self.count += 1

    def median(self, figure: str, side: int) -> float:
        """Return a side's median of one field of Turn."""
        return float(statistics.median(self._values(figure, side)))

    def ratio(self, figure: str, side: int, over: int = 0) -> Ratio:
        """Return one side's figure over another's. It takes MIN_ROUNDS rounds."""
        pairs = zip(self._values(figure, side), self._values(figure, over), strict=True)
        ratios = sorted(max(new, 1) / max(old, 1) for new, old in pairs)  # a coarse clock may read zero
        outside = _ranks_outside_interval(len(ratios))
        return Ratio(statistics.median(ratios), ratios[outside], ratios[-1 - outside])

    def _values(self, figure: str, side: int) -> Iterable[float]:
        return (getattr(turn, figure) for turn in self._turns[side])


def _ranks_outside_interval(count: int) -> int:
    """Return how many of `count` sorted values lie below the 95% interval of their median."""
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    return sum(1 for _ in itertools.takewhile(lambda chance: chance <= _TAIL, chances)) - 1
