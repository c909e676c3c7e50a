"""Finds the first layer at which two models part, and the likely reason. See docs/compare.md."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from runtime.comparing.answers import SQNR_LIMIT_DB
from runtime.comparing.side import Sample, Side, aligned
from runtime.comparing.steps import (
    INPUT,
    WEIGHT,
    Pairing,
    Step,
    Trace,
    laid_out_like,
    level_db,
    module_path,
    ratio_db,
)
from runtime.errors import engine_message
from runtime.model.graph import Array

_FAITHFUL_DB = 90
"""Outputs this close differ only by the rounding of float32."""
_FAITHFUL_IN_HALVES_DB = 35
_ROUNDING_DB = 60
"""Rounding may add up to this over a deep model, but it never comes at one step."""
_SAME_DB, _EXACT_DB = 105, 130
_SHARP_DROP_DB = 15
_AMPLIFIED_DB = 45
"""By how much the layers after a fault are taken to enlarge its error at most."""
_RUINED_DB = 12

_SELECTS = re.compile("getitem|split|chunk|slice|narrow|select|unbind|unpack|gather", re.IGNORECASE)
_BATCH_NORM = re.compile("batch_?norm", re.IGNORECASE)
_NORM = re.compile("(batch|layer|group|instance|rms)_?norm", re.IGNORECASE)
_CLIPS = re.compile("relu6?|clip|clamp|hardtanh", re.IGNORECASE)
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
        self._powers = np.zeros(len(reference.outputs))
        self._worst: dict[int, tuple[float, Sample]] = {}
        """For each output, the largest mean squared error and its sample."""
        self._agreeing_shapes: set[tuple[object, ...]] = set()
        self._failure: tuple[Sample, Exception] | None = None

    def add(self, sample: Sample, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        self._samples += 1
        noises = list(map(_noise, expected, actual))
        for position, (power, error) in enumerate(noises):
            self._powers[position] += power
            if error > self._worst.get(position, (-1.0,))[0]:
                self._worst[position] = error, sample
        if all(ratio_db(*noise) >= _FAITHFUL_DB for noise in noises):
            self._agreeing_shapes.add(tuple(x.shape for x in sample))

    def add_failure(self, sample: Sample, error: Exception) -> None:
        """Note that the export refused a sample which its module answers."""
        self._failure = self._failure or (sample, error)

    def difference(self) -> Difference:
        """An output's error is held against its power over all samples, since one value may be near zero."""
        levels = {at: ratio_db(self._powers[at] / self._samples, own[0]) for at, own in self._worst.items()}
        found = Difference()
        if levels and min(levels.values()) < _FAITHFUL_DB:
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
        if all(side.has_halves for side in sides) and min(levels.values()) >= _FAITHFUL_IN_HALVES_DB:
            return Difference()
        served = self._other.answer(sample)
        fusing = ""
        if _agree(ours.outputs, [step.values for step in theirs.outputs], levels):
            if _agree(ours.outputs, served, levels):
                ours, fusing = self._reference.trace(sample, is_fused=True), self._labels[0]
            else:
                theirs, fusing = self._other.trace(sample, is_fused=True), self._labels[1]
            if fusing == self._labels[0] and self._reference.is_module:
                return Difference()  # PyTorch's fast path for transformers leaves zeros where the padding is
        is_coarse = [side.is_quantized or side.has_halves for side in sides]
        finding = _Finding(ours, theirs, levels, self._labels, is_coarse=any(is_coarse))
        if not (step := finding.step):
            return Difference()
        reasons: Iterator[str] = finding.reasons(self._how_others_agree(sample), is_coarse)
        reason = next(reasons, None)
        if fusing:
            reason = (
                f"only the fused form of {fusing} differs; with the engine's optimizations off they agree"
            )
        elif self._reference.is_training and not (reason and "training" in reason):
            reason = "; ".join(filter(None, [reason, "the module is in training mode, so call its eval()"]))
        top = f"{self._reference.name}.forward" if self._reference.is_module else step.name
        return Difference(step.layer or top, reason, finding.pairs())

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
        and ratio_db(*_noise(own, values[at])) >= max(_FAITHFUL_DB, level + _SHARP_DROP_DB)
        for at, level in levels.items()
        if level < _FAITHFUL_DB
    )


def _vouched_levels(trace: Trace, pairing: Pairing, ends: Mapping[Step, float]) -> dict[Step, float]:
    """Return how well each step is known to agree: by its own partner, or by those of the steps after it.

    So a tensor that a converter has fused away is cleared by its successor. Parts vouch only all together.
    """
    levels: dict[Step, float] = {}
    for step in reversed(trace.steps):
        readers = trace.readers.get(step, ())
        parts = [levels[reader] for reader in readers if _SELECTS.search(reader.type)]
        wholes = [levels[reader] for reader in readers if not _SELECTS.search(reader.type)]
        levels[step] = ends.get(step, max(pairing.level(step), *wholes, min(parts, default=-SQNR_LIMIT_DB)))
    return levels


def _drops(trace: Trace, levels: Mapping[Step, float], below_db: float) -> list[Step]:
    """Return the steps that agree far less than all that they read. Indexes and constants only pass it on."""
    reached: dict[Step, float] = {}
    found = []
    for step in trace.steps:
        before = min([_EXACT_DB, *(reached[read] for read in step.reads)])
        is_judged = step in trace.outputs or (step.numbers is not None and step.type not in (INPUT, WEIGHT))
        if is_judged and levels[step] < min(below_db, before - _SHARP_DROP_DB):
            found.append(step)
        reached[step] = min(before, levels[step]) if is_judged and step.varies else before
    return found


class _Finding:
    """The first step of our run that goes wrong, and its counterpart in theirs."""

    def __init__(
        self,
        ours: Trace,
        theirs: Trace,
        levels: Mapping[int, float],
        labels: tuple[str, str],
        *,
        is_coarse: bool,
    ) -> None:
        self._we, self._they = labels
        worst_db = min(levels.values())
        differing = [at for at, level in levels.items() if level < _FAITHFUL_DB]
        self._pairing = pairing = Pairing(ours, theirs)
        self._whole = ours
        self._ours, self._theirs = (
            run.leading_to(run.outputs[at] for at in differing) for run in (ours, theirs)
        )
        self._levels: dict[Step, float] = {}
        for whole, part in ((ours, self._ours), (theirs, self._theirs)):
            self._levels |= _vouched_levels(
                part, pairing, {whole.outputs[at]: levels[at] for at in differing}
            )
        self._same_db = min(_SAME_DB, max(worst_db, 5) + _AMPLIFIED_DB)
        if is_coarse and worst_db < _RUINED_DB and _drops(self._ours, self._levels, _RUINED_DB):
            self._same_db = _RUINED_DB  # a fault stands out from the noise that is to be expected
        suspects = _drops(self._ours, self._levels, self._same_db)
        self._their_suspects = [s for s in _drops(self._theirs, self._levels, self._same_db) if s.varies]
        self._folded: tuple[Step, Array] | None = None
        """A batch normalization that the other model has folded away, and its scales there over ours."""
        self._extra: Step | None = None
        if all(step.values is None for step in theirs.steps if step.type == INPUT):  # it shows no tensors
            suspects = list(self._ours.outputs)
        # A side branch that the other model computes in another way has nothing to vouch for it either.
        chosen = next((step for step in suspects if self._counterpart(step)), None)
        self.step = chosen or next((step for step in suspects if step.varies), None)
        if not self.step and worst_db < _ROUNDING_DB:
            is_apart = (s for s in self._ours.steps if s.varies and self._levels[s] < _ROUNDING_DB)
            self.step = next(is_apart, self._ours.outputs[0])
        self._other = self._counterpart(self.step) if self.step else None
        if self.step:
            self.step = self._in_their_layer() or self._within_fusion(self.step)

    def _counterpart(self, step: Step) -> Step | None:
        """Return the step of the same size at which their run goes wrong, in the same layer if there is one."""
        pairing, own = self._pairing, step.values
        others = self._their_suspects
        if not step.varies:  # such as position embeddings, which are often folded into a constant
            others = [s for s in self._theirs.steps if not s.varies and pairing.level(s) < self._same_db]
        alike = [s for s in others if own is not None and s.values is not None and s.values.size == own.size]
        named = [other for other in alike if pairing.layer(other) == pairing.layer(step) != ""]
        if pairing.partners.get(step) in alike and pairing.level(step) > _RUINED_DB:
            return pairing.partners[step]
        return next(iter(named or (alike if step.varies else [])), None)

    def _in_their_layer(self) -> Step | None:
        """If they go wrong in a layer all of whose steps are right, they do more there. Return its last."""
        layer = self._pairing.layer
        for other in self._their_suspects[:1]:
            own = [step for step in self._ours.steps if layer(step) == layer(other) != "" and step.varies]
            if own and all(self._levels[step] >= self._same_db for step in own):
                self._extra = other
                return own[-1]
        return None

    def _within_fusion(self, step: Step) -> Step:
        """Where they compute a convolution, its normalization and its clipping as one, tell which is wrong."""
        other = self._other
        if other is None or step.numbers is None or other.numbers is None:
            return step
        is_unfolded = any(_BATCH_NORM.search(s.type) for s in self._theirs.readers.get(other, ()))
        while len(readers := self._ours.readers.get(step, ())) == 1 and readers[0].numbers is not None:
            reader, own = readers[0], step.numbers
            if own is None or own.shape != reader.numbers.shape or own.ndim < 2:
                break
            theirs = laid_out_like(reader.numbers, other.numbers)
            is_clipped = np.mean(theirs == 0) > 0.05
            kept = (theirs > 0) & (theirs < theirs.max()) if is_clipped else np.full(own.shape, True)
            if _BATCH_NORM.search(reader.type) and not is_unfolded:
                (slopes, offsets, fit_db), (our_slopes, our_offsets, _) = (
                    _lines(own, values, kept) for values in (theirs, reader.numbers)
                )
                is_rescaled = level_db(our_offsets, offsets) > _ROUNDING_DB > level_db(our_slopes, slopes)
                is_rescaled &= np.abs(our_offsets).max() > 1e-3  # other statistics would move the offsets too
                if fit_db < _FAITHFUL_DB or is_rescaled or not _has_same_filters(step, other):
                    break
                with np.errstate(all="ignore"):
                    self._folded = reader, slopes / our_slopes
            elif not (_CLIPS.fullmatch(reader.type) and level_db(own[kept], theirs[kept]) > _FAITHFUL_DB):
                break
            step = reader
        return step

    def pairs(self) -> list[tuple[Step, Array]]:
        """Return the last step of each layer that has a partner, and the partner's values."""
        last = {}
        for step in self._whole.steps:
            other = self._pairing.partners.get(step) if self._pairing.level(step) > _RUINED_DB else None
            other = self._other if step is self.step and not self._extra else other
            if other and step.varies and step.reads:
                last[step.name] = step, other
        return [
            (step, laid_out_like(step.numbers, other.numbers))
            for step, other in last.values()
            if step.numbers is not None
            and other.numbers is not None
            and step.numbers.size == other.numbers.size
        ]

    def reasons(self, others_agree: str, is_coarse: Sequence[bool]) -> Iterator[str]:
        """Yield what may explain the difference, the surest first."""
        step, other, we, they, pairing = self.step, self._other, self._we, self._they, self._pairing
        assert step is not None
        first = self._extra or other or next(iter(self._their_suspects), None)
        if any(s.is_training for s in self._ours.steps if s is step or s.layer == step.layer != ""):
            yield f"{we} runs this layer in training mode; call eval() before exporting and comparing"
        if first and first.is_training:
            yield f"{they} runs this layer in training mode; call eval() before exporting"
        yield from self._fixed_by_tracing(step, others_agree)
        if self._extra:
            yield f"{they} has an operator here, {self._extra.type}, which changes the values further"
        used = [{s.name for s in run.steps if s.type == INPUT} for run in (self._ours, self._theirs)]
        if len(used[0]) > len(used[1]):
            yield f"{they} ignores an input; it reads only {', '.join(sorted(used[1])) or 'constants'}"
        if any(is_coarse) and self._levels[step] > _RUINED_DB:
            yield f"{they if is_coarse[1] else we} computes in lower precision"
        if self._folded and self._folded[0] is step:
            yield self._of_folded_norm(*self._folded)
        if changed := [w for w in step.weights if pairing.level(w) < _SAME_DB]:
            if all(self._is_rounded(weight) for weight in changed):
                yield f"{they} holds this layer's weights in lower precision"
            if other and (other.weights or not other.varies):
                yield self._of_weights(step, changed)
        yield from self._of_activation(step)
        if _NORM.search(step.type) and other and not changed:
            yield "the weights are the same, so the epsilon of the normalization is likely to differ"
        if other and step.numbers is not None and other.numbers is not None:
            theirs = laid_out_like(step.numbers, other.numbers)
            factor = float(np.vdot(theirs, step.numbers) / np.vdot(step.numbers, step.numbers))
            if level_db(step.numbers * factor, theirs) > _FAITHFUL_DB:
                yield f"{they} has {factor:.4g} times the values of {we}"
            if level_db(step.numbers.astype(np.float16), theirs) > _ROUNDING_DB + 2 * _SHARP_DROP_DB:
                yield f"{they} computes in lower precision"
        if step.weights and not changed:
            yield f"the weights are the same, so the settings of this {step.type}, or its input's order, differ"
        if first:
            yield f"{we} computes {step.type} here, and {they} goes another way from its {first.type} {first.name!r}"

    def _fixed_by_tracing(self, step: Step, others_agree: str) -> Iterator[str]:
        layers = [{self._pairing.layer(s) for s in run.steps} for run in (self._whole, self._theirs)]
        if decision := step.after_decision:
            is_of_floats = any(
                s.varies and s.numbers is not None for s in self._whole.leading_to([decision]).steps
            )
            if is_of_floats or others_agree == "shape":
                place = decision.layer or "forward"
                yield f"Python reads a tensor's value in {place}, and tracing fixed that branch or number"
        if others_agree == "other shape":
            yield "inputs of another shape agree, so tracing has fixed a size, or a branch on one"
        for other in self._their_suspects[:1]:
            is_named = len(layers[0] & layers[1] - {""}) > 0 or len(layers[1]) <= 2
            if (
                is_named
                and self._pairing.layer(other) not in layers[0]
                and self._pairing.layer(step) not in layers[1]
            ):
                yield f"{self._they} runs {other.layer} in its place, as when tracing has fixed a branch"

    def _is_rounded(self, weight: Step) -> bool:
        """Return whether its partner's values fit in 16 bits, as those of float16 and bfloat16 do."""
        partner = self._pairing.partners.get(weight)
        if partner is None or partner.numbers is None or self._pairing.level(weight) < _FAITHFUL_IN_HALVES_DB:
            return False
        return not (partner.numbers.astype(np.float32).view(np.uint32) & 0x1FFF).any()

    def _of_weights(self, step: Step, changed: Sequence[Step]) -> str:
        if any(_BATCH_NORM.search(s.type) for s in self._ours.readers.get(step, ())):
            return f"{self._they} has other weights or settings here, or in a normalization folded into it"
        names = ", ".join(weight.name for weight in changed if weight.name)
        return f"{self._they} has other weights" + f" for {names}" * bool(names)

    def _of_folded_norm(self, norm: Step, ratios: Array) -> str:
        """Another epsilon adds the same to each channel's variance, so 1 / ratio² is linear in 1 / variance."""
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
        pairing = Pairing(Trace(made, ()), self._theirs)
        for trial in made:
            if pairing.level(trial) > _SAME_DB and self._levels[pairing.partners[trial]] < self._same_db:
                yield f"the activation differs: {self._they} applies {trial.name}, and {self._we} {step.type}"


def _has_same_filters(*steps: Step) -> bool:
    """Return False if two layers' weights are seen to differ by more than a factor for each output channel."""
    banks = [
        w.numbers for step in steps for w in step.weights if w.numbers is not None and w.numbers.ndim > 2
    ]
    if len(banks) != 2 or banks[0].size != banks[1].size or len(banks[0]) != len(banks[1]):
        return True
    ours, theirs = (np.sort(np.abs(bank.reshape(len(bank), -1))) for bank in banks)
    return level_db(ours * theirs[:, -1:], theirs * ours[:, -1:]) > _FAITHFUL_DB


def _lines(x: Array, y: Array, kept: Array) -> tuple[Array, Array, float]:
    """Fit a line in each channel to the kept values. Return the slopes, the offsets and the fit's SQNR."""
    x, y, kept = (
        np.moveaxis(array, 1, 0).reshape(x.shape[1], -1).astype(np.float64) for array in (x, y, kept)
    )
    counts = np.maximum(kept.sum(1), 1)
    mean_x, mean_y = (kept * x).sum(1) / counts, (kept * y).sum(1) / counts
    x, y = kept * (x - mean_x[:, None]), kept * (y - mean_y[:, None])
    slopes = (x * y).sum(1) / np.maximum((x * x).sum(1), 1e-300)
    return slopes, mean_y - slopes * mean_x, level_db(y, x * slopes[:, None])
