"""What a RangeWatch finds, as values, as a sentence and as counter readings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from instrument.core.batches import TensorInfo
from instrument.core.events import RANGES_CATEGORY, ModelInfo, Reading

Kind = Literal["clips", "collapsed"]

NAMED_TENSORS = 3
BEYOND, AT_LIMIT, STEPS = "% of its range beyond it", "% of its values at the limit", "of 255 steps"


@dataclass(frozen=True)
class Departure:
    """How one tensor differs from its calibration."""

    name: str
    """The tensor's name in the float model."""
    tensor: TensorInfo
    """The tensor as the watched model has it."""
    kind: Kind
    share_of_runs: float
    amount: float
    """The median over those runs, in `units`."""
    units: str
    calibrated: tuple[float, float]
    seen: tuple[float, float]
    """The median minimum and maximum of those runs."""

    def __str__(self) -> str:
        amount = f"{self.amount:.3g}" if self.amount < 100 else f"{self.amount:,.0f}"
        how = {
            BEYOND: f"clips, by {amount}% of its range,",
            AT_LIMIT: f"clips, with {amount}% of its values at the limit,",
            STEPS: f"has collapsed into {amount} of 255 steps",
        }[self.units]
        return (
            f"{'input' if self.tensor.position == TensorInfo.INPUT else 'tensor'} {self.name!r} {how} in"
            f" {self.share_of_runs:.0%} of recent runs (it spans {self.seen[0]:.4g} to {self.seen[1]:.4g},"
            f" and was calibrated for {self.calibrated[0]:.4g} to {self.calibrated[1]:.4g})"
        )

    def readings(self) -> list[tuple[str, Reading]]:
        name = f"{self.kind.capitalize()}: {self.name}"
        return [
            (name, Reading(100 * self.share_of_runs, "% of runs", RANGES_CATEGORY)),
            (name, Reading(self.amount, self.units, RANGES_CATEGORY)),
        ]


@dataclass(frozen=True)
class RangeFinding:
    """The tensors of one model that no longer fit their ranges."""

    model: ModelInfo | None
    tensors: tuple[Departure, ...]
    """In the order that the model computes them, so the first is nearest to the cause."""
    run: int
    """The number of the last run that was checked, as a log has it."""

    def __str__(self) -> str:
        others = len(self.tensors) - NAMED_TENSORS
        return (
            f"traffic has left the calibrated ranges of {self.model.name if self.model else 'the model'}: "
            + "; ".join(map(str, self.tensors[:NAMED_TENSORS]))
            + (f"; and {others} more" if others > 0 else "")
        )


def count_readings(tensors: tuple[Departure, ...]) -> list[tuple[str, Reading]]:
    return [
        (name, Reading(sum(each.kind == kind for each in tensors), "tensors", RANGES_CATEGORY))
        for name, kind in (("Tensors that clip", "clips"), ("Tensors that collapsed", "collapsed"))
    ]
