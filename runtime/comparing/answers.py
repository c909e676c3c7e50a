"""How close two models' answers are: the noise in a tensor, and the share of answers that are the same."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from runtime.comparing.readings import Reading, content_mask, listing_of, readings_of
from runtime.model.graph import Array

SQNR_LIMIT_DB = 200.0
_KEPT_SAMPLES = 32

_SAME_COSINE = 0.99
_LEAST_DB, _LEAST_DB_BESIDE_ANSWERS = 30.0, 10.0
_THRESHOLDS = (0.5, 0.25)
"""A score above the first is a detection. The second serves for a model that never reaches the first."""
_MOST_CLASSES = 256
_RAREST_CLASS_SHARE = 0.001
_LOST_CLASS_SHARE = 0.5

_PART_GAP = 8.0
"""Columns whose largest values are this many times apart, with none between, are different parts."""
_FEWEST_ROWS_FOR_PARTS, _MOST_COLUMNS_FOR_PARTS = 16, 1024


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
        return decibels(self._signal, self.squared_error)

    def judged_db(self) -> float:
        """Return the SQNR, or one that passes no threshold if the shapes ever differed."""
        return -SQNR_LIMIT_DB if self.reshaped else self.sqnr_db()


class Output(Noise):
    """Adds up one output's noise, for each of its parts, and the answers that both models read from it."""

    def __init__(self) -> None:
        super().__init__()
        self.reading = Reading(None, None)
        self._counts: Array = np.zeros((3, _MOST_CLASSES))
        """How many answers the reference gave, the other model, and both; by class, or by threshold."""
        self._cosine_sum = self._fewer_values = self._more_values = 0.0
        self._rows = 0
        self._sums: Array = np.zeros((3, 0))
        """For each column: its signal, its squared error, and in how many rows it is not zero."""
        self._peaks: Array = np.zeros(0)

    def add(self, expected: Array, actual: Array) -> None:
        super().add(expected, actual)
        self._fewer_values += min(expected.size, actual.size)
        self._more_values += max(expected.size, actual.size)
        if not expected.size or expected.dtype.kind not in "biuf":
            return
        if expected.shape != actual.shape:
            self._counts[0, 0] += len(self.reading.table(expected))  # it agrees nowhere
            return
        wanted, got = self.reading.table(expected), self.reading.table(actual)
        self._add_answers(wanted, got)
        if self.reading.kind != "embedding" and 1 < wanted.shape[1] <= _MOST_COLUMNS_FOR_PARTS:
            self._add_columns(wanted, got)

    def sqnr_db(self) -> float:
        """Return that of the noisiest part, since large boxes would hide the loss of small scores."""
        signals, errors, _ = self._sums
        levels_db = [decibels(signals[part].sum(), errors[part].sum()) for part in self._parts()]
        return min([super().sqnr_db(), *levels_db])

    def share(self) -> float | None:
        """Return the share of equal answers, or None if neither model gave any."""
        expected, actual, both = self._counts
        given = np.maximum(expected, actual)
        if not self.reading.kind or not given.any():
            return None
        if self.reading.kind not in ("pixel", "mask"):
            first = np.flatnonzero(given)[0]
            return float(both[first] / given[first])
        # The commonest class is the background, which would hide what happens to the others.
        classes = np.argsort(given)[:-1]
        classes = classes[given[classes] > _RAREST_CLASS_SHARE * expected.sum()]
        if not classes.size:
            classes = np.argsort(given)[-2:]
            return float(min(both[at] / given[at] for at in classes if given[at]))
        shares = both[classes] / given[classes]
        return float(shares.min() if shares.min() < _LOST_CLASS_SHARE else shares.mean())

    def cosine(self) -> float | None:
        """Return the mean cosine, if it holds embeddings."""
        compared = self._counts[1, 0]
        return float(self._cosine_sum / compared) if self.reading.kind == "embedding" and compared else None

    def size_share(self) -> float:
        """Return how alike the sizes were, from 0 to 1, as when a detector lists what it found."""
        return self._fewer_values / self._more_values if self._more_values else 1.0

    def _add_answers(self, wanted: Array, got: Array) -> None:
        reading = self.reading
        if reading.kind == "detection":
            wanted, got = reading.probabilities(wanted), reading.probabilities(got)
            for at, threshold in enumerate(_THRESHOLDS):
                found, found_too = wanted > threshold, got > threshold
                self._counts[:, at] += found.sum(), found_too.sum(), (found & found_too).sum()
        elif reading.kind in ("pixel", "mask"):
            first, second = _pixel_classes(reading, wanted), _pixel_classes(reading, got)
            for counts, classes in zip(self._counts, (first, second, first[first == second]), strict=True):
                counts += np.bincount(classes[classes >= 0] % _MOST_CLASSES, minlength=_MOST_CLASSES)
        elif reading.kind == "embedding":
            cosines = _cosines(wanted, got)
            self._cosine_sum += float(cosines.sum())
            self._counts[:, 0] += len(wanted), len(got), np.sum(cosines > _SAME_COSINE)
        elif reading.kind == "class":
            self._counts[:, 0] += len(wanted), len(got), np.sum(wanted.argmax(1) == top_classes(got))

    def _add_columns(self, wanted: Array, got: Array) -> None:
        if not self._rows:
            self._sums, self._peaks = np.zeros((3, wanted.shape[1])), np.zeros(wanted.shape[1])
        if wanted.shape[1] != len(self._peaks) or not np.isfinite(wanted).all():
            return
        wanted = wanted.astype(np.float64)
        self._rows += len(wanted)
        self._sums += np.square(wanted).sum(0), np.square(wanted - got).sum(0), np.count_nonzero(wanted, 0)
        # Probabilities have the scale 1, however small they are in these samples.
        peaks = np.abs(wanted).max(0)
        self._peaks = np.maximum(self._peaks, np.where(wanted.min(0) < 0, peaks, np.maximum(peaks, 1)))

    def _parts(self) -> Iterator[Array]:
        """Yield the columns of a detector's scores, and those of each group that has a scale of its own."""
        if self._rows < _FEWEST_ROWS_FOR_PARTS:
            return
        scores = np.array(self.reading.scores, int)
        if scores.size and self._sums[0, scores].any():
            yield scores
        columns = np.setdiff1d(np.flatnonzero(2 * self._sums[2] > self._rows), scores)
        columns = columns[np.argsort(self._peaks[columns])]
        peaks = self._peaks[columns]
        yield from np.split(columns, 1 + np.flatnonzero(peaks[1:] > _PART_GAP * peaks[:-1]))


class Closeness:
    """Adds up, over many samples, how close all of a model's outputs are to those of a reference."""

    def __init__(self, output_names: Sequence[str], input_names: Sequence[str] = ()) -> None:
        self._output_names, self._input_names = output_names, input_names
        self.noises = [Output() for _ in output_names]
        self.samples = 0
        self.first_samples: list[Sequence[Array]] = []
        """The few on which the models are also timed, and the tensors inside them compared."""

    def add(self, sample: Sequence[Array], expected: Sequence[Array], actual: Sequence[Array]) -> None:
        """The first sample decides how each output is read. Without names of outputs, none is compared."""
        self.samples += 1
        if self.samples <= _KEPT_SAMPLES:
            self.first_samples.append(sample)
        if not self.noises:
            return
        if self.samples == 1:
            readings = readings_of(self._output_names, expected, sample)
            for output, reading in zip(self.noises, readings, strict=True):
                output.reading = reading
        pairs = comparable(self._input_names, sample, expected, actual)
        for output, (wanted, got) in zip(self.noises, pairs, strict=True):
            output.add(wanted, got)

    def sqnr_db(self) -> float:
        """Return the noisiest output's SQNR."""
        return min(noise.judged_db() for noise in self.noises)

    def cosine(self) -> float | None:
        """Return the lowest of the outputs' mean cosines, or None if none holds embeddings."""
        return min((c for output in self.noises if (c := output.cosine()) is not None), default=None)

    def worst_answers(self) -> tuple[float | None, str | None]:
        """Return the share of equal answers in the output that agrees least, and what kind they are."""
        shares = [(share, o.reading.kind or "") for o in self.noises if (share := o.share()) is not None]
        return min(shares) if shares else (None, None)

    def same_answers(self) -> tuple[float | None, str | None]:
        """Return `worst_answers`, which are not known if an output changed shape."""
        return (None, None) if any(noise.reshaped for noise in self.noises) else self.worst_answers()

    def notes(self) -> Iterator[str]:
        """Yield a sentence if the samples cannot show what matters most."""
        detectors = [output for output in self.noises if output.reading.kind == "detection"]
        if detectors and all(output.share() is None for output in detectors):
            yield "Neither model detects anything in these samples, so give others to check the detections."


class Floors(NamedTuple):
    """How close to the original's the answers of a changed model must stay."""

    cosine: float = 0.99
    """The mean cosine of each output that holds embeddings."""
    same_answers: float = 0.99
    """The share of equal answers in each output that holds classes, pixels or masks."""
    sqnr_db: float | None = None
    """That of every output. By default it is 30 dB, or 10 dB for an output that another floor judges."""

    def shortfall(self, closeness: Closeness, *, may_reshape: bool = False) -> str:
        """Return the first floor that is missed, in words, or an empty text.

        With `may_reshape`, an output whose size depends on the values only has to be about as large.
        """
        for output in closeness.noises:
            share, cosine = output.share(), output.cosine()
            default_db = _LEAST_DB if share is None else _LEAST_DB_BESIDE_ANSWERS
            least_db = default_db if self.sqnr_db is None else self.sqnr_db
            if output.reshaped and (not may_reshape or output.size_share() < self.same_answers):
                return "an output has another shape"
            if cosine is not None and cosine < self.cosine:
                return f"a cosine of {cosine:.4f} is below {self.cosine:g}"
            if cosine is None and share is not None and share < self.same_answers and not output.reshaped:
                return f"{share:.1%} same answers is below {self.same_answers:.1%}"
            if output.sqnr_db() < least_db:
                return f"an SQNR of {output.sqnr_db():.1f} dB is below {least_db:g} dB"
        return ""


def comparable(
    input_names: Sequence[str], sample: Sequence[Array], expected: Sequence[Array], actual: Sequence[Array]
) -> list[tuple[Array, Array]]:
    """Pair two models' outputs, with a detector's boxes in the same order, and without padded positions."""
    if listing := listing_of(expected, sample):
        actual = listing.in_order_of(expected, actual)
    mask = content_mask(input_names, sample)
    return [
        (wanted, got) if mask is None or wanted.shape != got.shape else without_padding(mask, wanted, got)
        for wanted, got in zip(expected, actual, strict=True)
    ]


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


def decibels(signal: float, squared_error: float) -> float:
    if squared_error == 0:
        return SQNR_LIMIT_DB
    ratio = float(signal) / float(squared_error)
    level_db = 10 * math.log10(ratio) if ratio > 0 else -math.inf
    return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, level_db))


def _cosines(expected: Array, actual: Array) -> Array:
    """Equal rows have a cosine of 1, even if they are zero. Any other without a direction has 0."""
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.where((a == b).all(1), 1.0, np.nan_to_num(cosines, posinf=0, neginf=0))


def top_classes(table: Array) -> Array:
    """A row with a NaN has the class -1."""
    return np.where(np.isnan(table).any(1), -1, table.argmax(1))


def _pixel_classes(reading: Reading, table: Array) -> Array:
    if reading.axis is None:
        return table.ravel().astype(np.int64)
    if reading.kind == "pixel":
        return top_classes(table)
    scores = reading.probabilities(table)
    return top_classes(np.column_stack([np.full(len(scores), _THRESHOLDS[0]), scores]))
