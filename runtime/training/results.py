"""What a trainer reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Evaluation:
    """How well the model does on a set of samples."""

    loss: float
    """The mean over the samples."""
    accuracy: float | None
    """The share of right answers, from 0 to 1, averaged over the outputs that have labels. Else None."""


@dataclass(frozen=True)
class Epoch:
    """The outcome of one pass over the training samples."""

    number: int
    """It counts from 1, across all of a trainer's calls to `fit`."""
    loss: float
    """The mean over the training samples, each taken before the step that learned from it."""
    validation: Evaluation | None
    """The result on the validation samples at the end of the epoch, if there are any."""
