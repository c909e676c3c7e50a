"""Judges whether two models' outputs differ by more than rounding, and if so has the place found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from runtime.comparing.answers import decibels, without_padding
from runtime.comparing.finding import FAITHFUL_DB, FAITHFUL_IN_HALVES_DB, SHARP_DROP_DB, Finding
from runtime.comparing.readings import content_mask
from runtime.comparing.reasons import Reasons
from runtime.comparing.side import Sample, Side, aligned
from runtime.comparing.steps import (
    Step,
    module_path,
)
from runtime.errors import engine_message
from runtime.model.graph import Array
from sinks.layer_names import layer_of_name


class Difference(NamedTuple):
    layer: str | None = None
    reason: str | None = None
    pairs: Sequence[tuple[Step, Array]] = ()
    """The last step of each layer that has a partner, with the partner's values in its layout."""


class Search:
    """Watches the outputs on every sample, and looks inside on the one on which they differ most.

    Layers are named as the `reference` has them. The messages call the two models by `labels`.
    """

    def __init__(self, reference: Side, other: Side, labels: tuple[str, str]) -> None:
        self._reference, self._other, self._labels = reference, other, labels
        self._samples = 0
        self._powers = np.zeros(len(reference.outputs))
        self._worst: dict[int, tuple[float, Sample]] = {}
        """For each output, the largest mean squared error and its sample."""
        self._agreeing_shapes: set[tuple[object, ...]] = set()
        self._failure: tuple[Sample, Exception] | None = None

    def add(self, sample: Sample, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self._samples += 1
        mask = content_mask([spec.name for spec in self._reference.inputs], sample)
        noises = [
            _noise(
                *(pair if mask is None or pair[0].shape != pair[1].shape else without_padding(mask, *pair))
            )
            for pair in zip(expected, actual, strict=True)
        ]
        for position, (power, error) in enumerate(noises):
            self._powers[position] += power
            if error > self._worst.get(position, (-1.0,))[0]:
                self._worst[position] = error, sample
        if all(decibels(*noise) >= FAITHFUL_DB for noise in noises):
            self._agreeing_shapes.add(tuple(x.shape for x in sample))

    def add_failure(self, sample: Sample, error: Exception) -> None:
        """Note that the export refused a sample which its module answers."""
        self._failure = self._failure or (sample, error)

    def difference(self) -> Difference:
        """An output's error is held against its power over all samples, since one value may be near zero."""
        levels = {at: decibels(self._powers[at] / self._samples, own[0]) for at, own in self._worst.items()}
        found = Difference()
        if levels and min(levels.values()) < FAITHFUL_DB:
            worst = min(levels, key=levels.__getitem__)
            found = self._inside(self._worst[worst][1], levels)
        return found if found.layer or not self._failure else self._of_failure(*self._failure)

    def _of_failure(self, sample: Sample, error: Exception) -> Difference:
        message = engine_message(error)
        operators = (operator for model in self._other.models for _, operator in model.operators())
        layers = (module_path(op) for op in operators if op.node_name and repr(op.node_name) in message)
        layer = next(filter(None, layers), f"{self._reference.name}.forward")
        shapes = ", ".join(str(list(x.shape)) for x in sample)
        return Difference(
            layer, f"the export fails on {shapes}, as when tracing has fixed a shape: {message}"
        )

    def _inside(self, sample: Sample, levels: Mapping[int, float]) -> Difference:
        sides = self._reference, self._other
        ours, theirs = (side.trace(sample) for side in sides)
        if all(side.has_halves for side in sides) and min(levels.values()) >= FAITHFUL_IN_HALVES_DB:
            return Difference()
        fusing = ""
        if _agree(ours.outputs, [step.values for step in theirs.outputs], levels):
            if _agree(ours.outputs, self._other.answer(sample), levels):
                ours, fusing = self._reference.trace(sample, is_fused=True), self._labels[0]
            else:
                theirs, fusing = self._other.trace(sample, is_fused=True), self._labels[1]
        is_coarse = [side.is_quantized or side.has_halves for side in sides]
        finding = Finding(ours, theirs, levels, is_coarse=any(is_coarse))
        if not (step := finding.step):
            return Difference()
        reasons = Reasons(finding, self._labels).surest_first(self._how_others_agree(sample), is_coarse)
        reason = next(reasons, None)
        if fusing:
            reason = (
                f"only the fused form of {fusing} differs; with the engine's optimizations off they agree"
            )
        elif self._reference.is_training and not (reason and "training" in reason):
            reason = "; ".join(filter(None, [reason, "the module is in training mode, so call its eval()"]))
        return Difference(step.layer or self._place_of(step), reason, finding.pairs())

    def _place_of(self, step: Step) -> str:
        """Name a step in no PyTorch layer. A TFLite name may list all the operators that were fused."""
        if self._reference.is_module:
            return f"{self._reference.name}.forward"
        return "/".join(layer_of_name(step.name, step.type) if ";" in step.name else ()) or step.name

    def _how_others_agree(self, sample: Sample) -> str:
        """Say whether samples of the same "shape" agree, only some of an "other shape", or none."""
        if tuple(x.shape for x in sample) in self._agreeing_shapes:
            return "shape"
        return "other shape" if self._agreeing_shapes else ""


def _noise(expected: Array, actual: Array | None) -> tuple[float, float]:
    """Return the mean squares of the signal and of the error. Equal infinities count as zeros."""
    if actual is None or expected.shape != (actual := aligned(expected, actual)).shape:
        return 0, math.inf
    if expected.dtype.kind not in "biuf" or not expected.size:
        return 0, 0 if np.array_equal(expected, actual) else math.inf
    with np.errstate(all="ignore"):
        signal = np.where(np.isinf(expected), 0, expected).astype(np.float64)
        error = float(np.square(np.where(expected == actual, 0, expected.astype(np.float64) - actual)).mean())
    return float(np.square(signal).mean()), math.inf if math.isnan(error) else error


def _agree(outputs: Sequence[Step], values: Sequence[Array | None], levels: Mapping[int, float]) -> bool:
    """Return whether the outputs that differed as served are now clearly nearer, and near enough."""
    return all(
        (own := outputs[at].values) is not None
        and decibels(*_noise(own, values[at])) >= max(FAITHFUL_DB, level + SHARP_DROP_DB)
        for at, level in levels.items()
        if level < FAITHFUL_DB
    )
