"""Judges whether two models' outputs differ by more than rounding, and if so says where and why."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from runtime.comparing.answers import comparable, decibels
from runtime.comparing.finding import (
    BATCH_NORM,
    FAITHFUL_DB,
    FAITHFUL_IN_HALVES_DB,
    RUINED_DB,
    SAME_DB,
    SHARP_DROP_DB,
    Finding,
)
from runtime.comparing.side import Sample, Side, aligned
from runtime.comparing.steps import INPUT, OPAQUE, Pairing, Step, Trace, laid_out_like, level_db, module_path
from runtime.errors import engine_message
from runtime.model.graph import Array
from sinks.layer_names import layer_of_name

_NORM = re.compile("(batch|layer|group|instance|rms)_?norm", re.IGNORECASE)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu's tanh approximation": lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "leaky relu": lambda x: np.where(x > 0, x, x / 100),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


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
        self._powers, self._errors = np.zeros((2, len(reference.outputs)))
        self._worst: dict[int, tuple[float, Sample]] = {}
        """For each output, the largest mean squared error and its sample."""
        self._agreeing_shapes: set[tuple[object, ...]] = set()
        self._failure: tuple[Sample, Exception] | None = None

    def add(self, sample: Sample, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self._samples += 1
        pairs = comparable(self._reference.names()[1], sample, expected, actual)
        noises = [_noise(*pair) for pair in pairs]
        for position, (power, error) in enumerate(noises):
            self._powers[position] += power
            self._errors[position] += error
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
        overall_db = min(map(decibels, self._powers, self._errors))
        finding = Finding(ours, theirs, levels, is_coarse=any(is_coarse), overall_db=overall_db)
        if not (step := finding.step):
            return Difference()
        reasons = _Reasons(finding, step, self._labels).surest_first(
            self._how_others_agree(sample), is_coarse
        )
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


class _Reasons:
    """Says why two models are likely to differ at the step that was found."""

    def __init__(self, found: Finding, step: Step, labels: tuple[str, str]) -> None:
        self._found, self._step = found, step
        self._we, self._they = labels

    def surest_first(self, others_agree: str, is_coarse: Sequence[bool]) -> Iterator[str]:
        """Yield what may explain the difference."""
        found, step, other, we, they = self._found, self._step, self._found.other, self._we, self._they
        first = found.extra or other or next(iter(found.their_suspects), None)
        if any(s.is_training for s in found.ours.steps if s is step or s.layer == step.layer != ""):
            yield f"{we} runs this layer in training mode; call eval() before exporting and comparing"
        if first and first.is_training:
            yield f"{they} runs this layer in training mode; call eval() before exporting"
        is_rounding = any(is_coarse) and found.levels[step] > RUINED_DB
        yield from self._fixed_by_tracing(step, others_agree)
        if not is_rounding:  # a quantizer gives its nodes names of their own
            yield from self._of_other_layer(step)
        if found.extra:
            yield f"{they} has an operator here, {found.extra.type}, which changes the values further"
        used = [{s.name for s in run.steps if s.type == INPUT} for run in (found.ours, found.theirs)]
        if len(used[0]) > len(used[1]):
            yield f"{they} ignores an input; it reads only {', '.join(sorted(used[1])) or 'constants'}"
        if is_rounding:
            yield f"{they if is_coarse[1] else we} computes in lower precision"
        if found.folded and found.folded[0] is step:
            yield self._of_folded_norm(*found.folded)
        weights = self._paired_weights(step)
        if changed := [weight for weight in step.weights if weights.level(weight) < SAME_DB]:
            if all(_is_rounded(weight, weights) for weight in changed):
                yield f"{they} holds this layer's weights in lower precision"
            if other and (other.weights or not other.varies):
                yield self._of_weights(step, changed)
        yield from self._of_activation(step)
        if _NORM.search(step.type) and other and not changed:
            yield "the weights are the same, so the epsilon of the normalization is likely to differ"
        if other and step.numbers is not None and other.numbers is not None:
            theirs = laid_out_like(step.numbers, other.numbers)
            factor = float(np.vdot(theirs, step.numbers) / np.vdot(step.numbers, step.numbers))
            if level_db(step.numbers * factor, theirs) > FAITHFUL_DB:
                yield f"{they} has {factor:.4g} times the values of {we}"
            if level_db(step.numbers.astype(np.float16), theirs) > FAITHFUL_DB:
                yield f"{they} computes in lower precision"
        if step.weights and not changed:
            yield f"the weights are the same, so the settings of this {step.type}, or its input, differ"
        if first and step.type != OPAQUE:
            yield f"{we} computes {step.type} here, and {they} departs at its {first.type} {first.name!r}"

    def _fixed_by_tracing(self, step: Step, others_agree: str) -> Iterator[str]:
        found = self._found
        if decision := step.after_decision:
            is_of_floats = any(
                s.varies and s.numbers is not None for s in found.whole.leading_to([decision]).steps
            )
            if is_of_floats or others_agree == "shape":
                place = decision.layer or "forward"
                yield f"Python reads a tensor's value in {place}, and tracing fixed that branch or number"
        if others_agree == "other shape":
            yield "inputs of another shape agree, so tracing has fixed a size, or a branch on one"

    def _of_other_layer(self, step: Step) -> Iterator[str]:
        found, layer = self._found, self._found.pairing.layer
        ours, theirs = (set(map(layer, run.steps)) for run in (found.whole, found.theirs))
        is_named = bool(ours & theirs - {""}) or len(theirs) <= 2
        for other in found.their_suspects[:1]:
            if is_named and layer(other) not in ours and layer(step) not in theirs:
                yield f"{self._they} runs {other.layer} in its place, as when tracing has fixed a branch"

    def _paired_weights(self, step: Step) -> Pairing:
        """Pair the step's weights with those of their steps that go wrong, in its layer if they name it."""
        wrong = [s for s in self._found.theirs.steps if self._found.is_wrong(s)]
        named = [s for s in wrong if self._found.pairing.layer(s) == self._found.pairing.layer(step) != ""]
        return Pairing(Trace(step.weights, ()), Trace([w for s in named or wrong for w in s.weights], ()))

    def _of_weights(self, step: Step, changed: Sequence[Step]) -> str:
        if any(BATCH_NORM.search(s.type) for s in self._found.ours.readers.get(step, ())):
            return f"{self._they} has other weights or settings here, or in a normalization folded into it"
        if step.type in ("lstm", "gru"):  # whose gates an exporter puts in another order
            return f"{self._they} has other weights or settings here"
        names = ", ".join(weight.name for weight in changed if weight.name)
        return f"{self._they} has other weights" + f" for {names}" * bool(names)

    def _of_folded_norm(self, norm: Step, ratios: Array) -> str:
        """Another epsilon shows as the same amount added to each channel's variance."""
        for weight in norm.reads:
            if "var" in weight.name and weight.values is not None and weight.values.size == ratios.size:
                with np.errstate(all="ignore"):
                    added = np.nan_to_num((ratios**-2 - 1) * (weight.values + 1e-5), posinf=0)
                low, middle, high = np.quantile(added, [0.25, 0.5, 0.75])
                if high - low < abs(middle) / 10 < 0.01:
                    return f"the epsilon of the normalization differs, by about {middle:+.2g} in {self._they}"
        return f"{self._they} has other weights or statistics for this normalization"

    def _of_activation(self, step: Step) -> Iterator[str]:
        """Try the usual activations on the step's input, and look for the results in both runs."""
        given = next((read.numbers for read in step.reads if read.varies), None)
        if given is None or step.weights or step.numbers is None or step.numbers.shape != given.shape:
            return
        with np.errstate(all="ignore"):
            made = [
                Step(name, "", INPUT, (), apply(given.astype(np.float64)))
                for name, apply in _ACTIVATIONS.items()
            ]
        pairing = Pairing(Trace(made, ()), self._found.theirs)
        for trial in made:
            if pairing.level(trial) > SAME_DB and self._found.is_wrong(pairing.partners[trial]):
                yield f"the activation differs: {self._they} applies {trial.name}, and {self._we} {step.type}"


def _is_rounded(weight: Step, pairing: Pairing) -> bool:
    """Return whether its partner is near, and has the short mantissa of float16 or bfloat16."""
    partner = pairing.partners.get(weight)
    if partner is None or partner.numbers is None or pairing.level(weight) < FAITHFUL_IN_HALVES_DB:
        return False
    return not (partner.numbers.astype(np.float32).view(np.uint32) & 0x1FFF).any()
