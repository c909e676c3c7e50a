"""Measures variants of a recipe against the float model's answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from runtime.comparing.agreement import Agreement
from runtime.comparing.noise import SQNR_LIMIT_DB, Noise, all_finite
from runtime.comparing.side import Side
from runtime.model.graph import Array
from runtime.model.loading import ModelSource
from runtime.quantization.recipe import Quantized, Recipe
from runtime.quantization.report import Report
from runtime.session import Session

Sample = Sequence[Array]
OnProgress = Callable[[int, int, str], None]

_MOST_ANSWER_BYTES = 256 << 20


class Figures(NamedTuple):
    """How close a variant is to the float model, in the terms of a Report."""

    samples: int
    same_answers: float | None
    sqnr_db: float

    def __str__(self) -> str:
        same = "" if self.same_answers is None else f"{self.same_answers:.1%} same answers and "
        return f"{same}an output SQNR of {self.sqnr_db:.1f} dB"


class Target(NamedTuple):
    """The least that the user accepts. None asks for nothing."""

    same_answers: float | None
    sqnr_db: float | None

    def is_met_by(self, figures: Figures | Report) -> bool:
        pairs = (self.same_answers, figures.same_answers), (self.sqnr_db, figures.sqnr_db)
        return all(least is None or got is None or got >= least for least, got in pairs)

    def is_possible(self) -> bool:
        """Tell whether the float model itself would meet it."""
        return self.is_met_by(Figures(0, 1.0, SQNR_LIMIT_DB))


class Judge:
    """Keeps the float model's answers to some samples, but for those with NaN or infinity.

    Each pass over the samples has a session of its own, so that a model with state always starts alike.
    """

    def __init__(
        self,
        source: ModelSource,
        samples: Sequence[Sample],
        quantize: Callable[[Recipe], Quantized],
        signature: str | None,
    ) -> None:
        self._quantize, self._signature = quantize, signature
        self.samples: list[Sample] = []
        self._expected: list[list[Array]] = []
        size_bytes = 0
        with Session(source) as session:
            reference = Side(session, signature)
            self._names = [spec.name for spec in reference.outputs]
            for sample in samples:
                expected = reference.answer(sample)
                if all_finite([*sample, *expected]):
                    self.samples.append(sample)
                    self._expected.append(expected)
                    size_bytes += sum(array.nbytes for array in expected)
                if size_bytes > _MOST_ANSWER_BYTES:
                    break

    def figures(self, recipe: Recipe, most_samples: int | None = None) -> Figures:
        noises, agreement = [Noise() for _ in self._names], Agreement(self._names)
        samples = self.samples[:most_samples]
        with Session(self._quantize(recipe).content) as session:
            candidate = Side(session, self._signature)
            for sample, expected in zip(samples, self._expected, strict=False):
                actual = candidate.answer(sample)
                agreement.add(sample, expected, actual)
                for noise, wanted, got in zip(noises, expected, actual, strict=True):
                    noise.add(wanted, got)
        sqnr_db = min(-SQNR_LIMIT_DB if noise.reshaped else noise.sqnr_db() for noise in noises)
        return Figures(len(samples), agreement.share(), sqnr_db)
