"""How close two models' answers are: the noise in a tensor, and the share of answers that are the same."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.model.graph import Array

SQNR_LIMIT_DB = 200.0
_KEPT_SAMPLES = 32

_SAME_COSINE = 0.99
_LEAST_DB, _LEAST_DB_BESIDE_ANSWERS = 30.0, 10.0
_NARROWEST_EMBEDDING = 64
_MOST_PIXEL_CLASSES = 256
_MOST_COLOURS = _BOX_VALUES = 4
_EMBEDDING_NAME = re.compile("embed|hidden_state|pooler_output|feature_vector", re.IGNORECASE)
_SCORES_NAME = re.compile("logit|score|class|prob", re.IGNORECASE)


class Noise:
    """Adds up the error of one tensor over many samples."""

    def __init__(self) -> None:
        self._signal = self.squared_error = self.max_error = 0.0
        self.compared = self.reshaped = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.reshaped += 1
            return
        self.compared += 1
        if expected.dtype.kind not in "biuf":
            self.squared_error += 0 if np.array_equal(expected, actual) else math.inf
            return
        is_masked = np.isinf(expected) & (expected == actual)  # as attention masks are
        signal, actual = np.where(is_masked, 0, expected).astype(np.float64), np.where(is_masked, 0, actual)
        self._signal += float(np.square(signal).sum())
        errors = np.abs(signal - actual)
        self.squared_error += float(np.square(errors).sum())
        self.max_error = float(np.max(errors, initial=self.max_error))

    def sqnr_db(self) -> float:
        if self.squared_error == 0:
            return SQNR_LIMIT_DB
        ratio = self._signal / self.squared_error
        level_db = 10 * math.log10(ratio) if ratio > 0 else -math.inf
        return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, level_db))

    def judged_db(self) -> float:
        """Return the SQNR, or one that passes no threshold if the shapes ever differed."""
        return -SQNR_LIMIT_DB if self.reshaped else self.sqnr_db()


def all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in map(np.asarray, arrays) if array.dtype.kind == "f")


class _Reading(NamedTuple):
    """How to read answers from an output: as a class, pixel, mask or embedding along `axis`."""

    kind: str
    axis: int = -1


class Agreement:
    """Adds up, over many samples, the share of answers that two models have in common."""

    def __init__(self, output_names: Sequence[str]) -> None:
        self._names = output_names
        self._readings: list[_Reading | None] = []
        self._shares: dict[int, list[float]] = {}
        self._cosines: dict[int, list[float]] = {}

    def add(self, sample: Sequence[Array], expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """The first sample decides how each output is read. An output of another shape agrees nowhere."""
        self._readings = self._readings or [
            _reading(name, output, sample, is_alone=len(expected) == 1)
            for name, output in zip(self._names, expected, strict=True)
        ]
        for position, (reading, wanted, got) in enumerate(zip(self._readings, expected, actual, strict=True)):
            if reading and wanted.size:
                share = float(np.mean(_same(reading, wanted, got))) if wanted.shape == got.shape else 0.0
                self._shares.setdefault(position, []).append(share)
                if reading.kind == "embedding" and wanted.shape == got.shape:
                    cosine = float(np.mean(_cosines(wanted, got, reading.axis)))
                    self._cosines.setdefault(position, []).append(cosine)

    def of_output(self, position: int) -> tuple[float | None, float | None]:
        """Return one output's share of equal answers, and its mean cosine if it holds embeddings."""
        shares, cosines = self._shares.get(position), self._cosines.get(position)
        return statistics.fmean(shares) if shares else None, statistics.fmean(cosines) if cosines else None

    def cosine(self) -> float | None:
        """Return the lowest of the outputs' mean cosines, or None if none holds embeddings."""
        return min(map(statistics.fmean, self._cosines.values()), default=None)

    def share(self) -> float | None:
        """Return the share for the output that agrees least, or None if no output holds answers."""
        return min(map(statistics.fmean, self._shares.values()), default=None)

    def kind(self) -> str | None:
        """Return what an answer of that output is: "class", "pixel", "mask" or "embedding"."""
        worst = min(self._shares, key=lambda at: statistics.fmean(self._shares[at]), default=None)
        reading = None if worst is None else self._readings[worst]
        return reading.kind if reading else None


class Closeness:
    """Adds up, over many samples, how close all of a model's outputs are to those of a reference."""

    def __init__(self, output_names: Sequence[str]) -> None:
        self.noises = [Noise() for _ in output_names]
        self.agreement = Agreement(output_names)
        self.samples = 0
        self.first_samples: list[Sequence[Array]] = []
        """The few on which the models are also timed, and the tensors inside them compared."""

    def add(self, sample: Sequence[Array], expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """Without names of outputs, this only counts and keeps the sample."""
        self.samples += 1
        if self.samples <= _KEPT_SAMPLES:
            self.first_samples.append(sample)
        if self.noises:
            self.agreement.add(sample, expected, actual)
            for noise, wanted, got in zip(self.noises, expected, actual, strict=True):
                noise.add(wanted, got)

    def sqnr_db(self) -> float:
        """Return the noisiest output's SQNR."""
        return min(noise.judged_db() for noise in self.noises)

    def same_answers(self) -> tuple[float | None, str | None]:
        """Return the agreement's share and kind, neither of which is known if an output changed shape."""
        if any(noise.reshaped for noise in self.noises):
            return None, None
        return self.agreement.share(), self.agreement.kind()


class Floors(NamedTuple):
    """How close to the original's the answers of a changed model must stay."""

    cosine: float = 0.99
    """The mean cosine of each output that holds embeddings."""
    same_answers: float = 0.99
    """The share of equal answers in each output that holds classes, pixels or masks."""
    sqnr_db: float | None = None
    """That of every output. By default it is 30 dB, or 10 dB for an output that another floor judges."""

    def shortfall(self, closeness: Closeness) -> str:
        """Return the first floor that is missed, in words, or an empty text."""
        for position, noise in enumerate(closeness.noises):
            share, cosine = closeness.agreement.of_output(position)
            default_db = _LEAST_DB if share is None else _LEAST_DB_BESIDE_ANSWERS
            least_db = default_db if self.sqnr_db is None else self.sqnr_db
            if noise.reshaped:
                return "an output has another shape"
            if cosine is not None and cosine < self.cosine:
                return f"a cosine of {cosine:.4f} is below {self.cosine:g}"
            if cosine is None and share is not None and share < self.same_answers:
                return f"{share:.1%} same answers is below {self.same_answers:.1%}"
            if noise.sqnr_db() < least_db:
                return f"an SQNR of {noise.sqnr_db():.1f} dB is below {least_db:g} dB"
        return ""


def without_padding(mask: Array, expected: Array, actual: Array) -> tuple[Array, Array]:
    """Leave out the positions where a [batch, length] mask is zero, if the output has a value for each.

    `actual` may have been cut short, or padded further, after the last position that counts.
    """
    if expected.shape[:2] != mask.shape or (expected.ndim == 2 and actual.shape == expected.shape):
        return expected, actual  # a pooled output may be as wide as the mask by chance
    rows, columns = np.nonzero(mask)
    if actual.ndim < 2 or len(actual) != len(mask) or actual.shape[1] <= columns.max(initial=0):
        return expected, actual
    if expected.ndim == 2:
        return expected[rows, columns], actual[rows, columns]
    return expected[rows, columns][None], actual[rows, columns][None]


def _cosines(expected: Array, actual: Array, axis: int) -> Array:
    """Equal vectors have a cosine of 1, even if they are zero. Any other without a direction has 0."""
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = (a * b).sum(axis) / (np.linalg.norm(a, axis=axis) * np.linalg.norm(b, axis=axis))
    return np.where((a == b).all(axis), 1.0, np.nan_to_num(cosines, posinf=0, neginf=0))


def _same(reading: _Reading, expected: Array, actual: Array) -> Array:
    kind, axis = reading
    if kind == "mask":
        same = (expected > 0.5) == (actual > 0.5)
    elif kind == "embedding":
        same = _cosines(expected, actual, axis) > _SAME_COSINE
    else:
        same = (expected.argmax(axis) == actual.argmax(axis)) & ~np.isnan(actual).any(axis)
    return np.asarray(same)


def _reading(name: str, output: Array, inputs: Sequence[Array], *, is_alone: bool) -> _Reading | None:
    if output.dtype.kind not in "fiu" or output.ndim < 2 or not output.size:
        return None
    if output.shape in map(np.shape, inputs):  # a reconstruction, or a state that is fed back
        return None
    image = next((np.shape(x) for x in inputs if np.ndim(x) == 4), None)
    if image and output.ndim == 4:
        return _image_reading(output, image)
    width = output.shape[-1]
    if width == 1 or (output.dtype.kind != "f" and not (is_alone and output.ndim == 2)):
        return None
    if _are_probabilities(output, -1):
        return _Reading("class")
    if _SCORES_NAME.search(name) and not _EMBEDDING_NAME.search(name):
        return _Reading("class")
    has_unit_length = output.min() < 0 and np.allclose(np.linalg.norm(output, axis=-1), 1, atol=1e-3)
    if has_unit_length or _EMBEDDING_NAME.search(name) or (output.ndim > 2 and width >= _NARROWEST_EMBEDDING):
        return _Reading("embedding")
    return _Reading("class") if output.ndim == 2 and (is_alone or width > _BOX_VALUES) else None


def _image_reading(output: Array, image: Sequence[int]) -> _Reading | None:
    axis = 1 if image[-1] > _MOST_COLOURS and image[1] < image[-1] else -1
    channels = output.shape[axis]
    if output.dtype.kind != "f":
        return None
    if channels == 1:
        return _Reading("mask") if image[axis] > 1 and output.min() >= 0 and output.max() <= 1 else None
    if _are_probabilities(output, axis):
        return _Reading("pixel", axis)
    if channels == image[axis]:  # an image of another size
        return None
    return _Reading("pixel" if channels <= _MOST_PIXEL_CLASSES else "embedding", axis)


def _are_probabilities(output: Array, axis: int) -> bool:
    return bool(output.min() >= 0 and np.allclose(output.sum(axis), 1, atol=0.05))
