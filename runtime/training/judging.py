"""Whether training left a model worse than it began."""

from __future__ import annotations

import math
from dataclasses import dataclass

from runtime.training.samples import Samples
from runtime.training.step import TrainingState
from sinks.text import counted

# Each is what a harmless step may cost on samples that it did not learn from.
_LOSS_RISE, _LABELLED_LOSS_RISE, _ROUNDING_LOSS, _LABELLED_LOSS = 1.02, 1.1, 1e-9, 0.05
_ACCURACY_FALL, _LONE_ACCURACY_FALL = 0.02, 0.1


@dataclass(frozen=True)
class Evaluation:
    """How well the model does on a set of samples."""

    loss: float
    """The mean over the samples."""
    accuracy: float | None
    """The share of right answers, from 0 to 1, averaged over the outputs that have labels. Else None."""

    def is_worse_than(self, start: Evaluation) -> bool:
        """Compare two results on the same samples. docs/training.md gives the rule."""
        if not math.isfinite(self.loss):
            return math.isfinite(start.loss)
        if self.accuracy is None or start.accuracy is None:
            return self.loss > start.loss * _LOSS_RISE + _ROUNDING_LOSS
        fall = start.accuracy - self.accuracy
        if fall > (_ACCURACY_FALL if self.loss > start.loss else _LONE_ACCURACY_FALL):
            return True
        return fall >= 0 and self.loss > start.loss * _LABELLED_LOSS_RISE + _LABELLED_LOSS

    def __str__(self) -> str:
        return f"loss {self.loss:.4g}" + ("" if self.accuracy is None else f", accuracy {self.accuracy:.1%}")


class Judge:
    """Holds the samples on which training is judged, how the model began on them, and its best epoch."""

    def __init__(self, samples: Samples, start: Evaluation, batch: int, *, is_held_out: bool) -> None:
        self.samples, self.start, self.batch = samples, start, batch
        self._which = counted(len(samples), "held-out sample" if is_held_out else "training sample")
        self.best: tuple[Evaluation, int, TrainingState] | None = None

    def note(self, result: Evaluation, epoch: int, state: TrainingState) -> None:
        def merit(each: Evaluation) -> tuple[float, float]:
            return each.accuracy or 0, -each.loss

        if math.isfinite(result.loss) and (self.best is None or merit(result) > merit(self.best[0])):
            self.best = result, epoch, state

    def objection(self, result: Evaluation) -> str | None:
        if not result.is_worse_than(self.start):
            return None
        return f"training made the model worse on {self._which}: from {self.start} to {result}"
