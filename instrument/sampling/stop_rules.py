"""The rules by which a subscription ends on its own."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from instrument.errors import UsageError
from instrument.sampling.samplers import require_count, require_duration


@dataclass(frozen=True)
class Runs:
    """Stop after exactly `n` observed runs, however many threads serve."""

    n: int

    def __post_init__(self) -> None:
        require_count("n", self.n, minimum=1)


@dataclass(frozen=True)
class Elapsed:
    """Stop `seconds` after attaching, with or without traffic."""

    seconds: float

    def __post_init__(self) -> None:
        require_duration(self.seconds)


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
        stay_s = min((rule.seconds for rule in rules if isinstance(rule, Elapsed)), default=math.inf)
        self._deadline_s = time.monotonic() + stay_s
        self.is_endless = self.runs == stay_s == math.inf

    def seconds_left(self) -> float:
        return self._deadline_s - time.monotonic()

    def allow(self, runs: int) -> bool:
        """Whether a run may start that would be the `runs`th."""
        return runs <= self.runs and time.monotonic() < self._deadline_s
