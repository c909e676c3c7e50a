"""Says why two models are likely to differ at the step that was found."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from runtime.comparing.finding import (
    BATCH_NORM,
    FAITHFUL_DB,
    FAITHFUL_IN_HALVES_DB,
    RUINED_DB,
    SAME_DB,
    Finding,
)
from runtime.comparing.steps import INPUT, OPAQUE, Pairing, Step, Trace, laid_out_like, level_db
from runtime.model.graph import Array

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


class Reasons:
    def __init__(self, found: Finding, labels: tuple[str, str]) -> None:
        self._found = found
        self._we, self._they = labels

    def surest_first(self, others_agree: str, is_coarse: Sequence[bool]) -> Iterator[str]:
        """Yield what may explain the difference."""
        step, other, we, they = self._found.step, self._found.other, self._we, self._they
        assert step is not None
        first = self._found.extra or other or next(iter(self._found.their_suspects), None)
        if any(s.is_training for s in self._found.ours.steps if s is step or s.layer == step.layer != ""):
            yield f"{we} runs this layer in training mode; call eval() before exporting and comparing"
        if first and first.is_training:
            yield f"{they} runs this layer in training mode; call eval() before exporting"
        yield from self._fixed_by_tracing(step, others_agree)
        if self._found.extra:
            yield f"{they} has an operator here, {self._found.extra.type}, which changes the values further"
        used = [
            {s.name for s in run.steps if s.type == INPUT} for run in (self._found.ours, self._found.theirs)
        ]
        if len(used[0]) > len(used[1]):
            yield f"{they} ignores an input; it reads only {', '.join(sorted(used[1])) or 'constants'}"
        if any(is_coarse) and self._found.levels[step] > RUINED_DB:
            yield f"{they if is_coarse[1] else we} computes in lower precision"
        if self._found.folded and self._found.folded[0] is step:
            yield self._of_folded_norm(*self._found.folded)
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
        layers = [
            {self._found.pairing.layer(s) for s in run.steps}
            for run in (self._found.whole, self._found.theirs)
        ]
        if decision := step.after_decision:
            is_of_floats = any(
                s.varies and s.numbers is not None for s in self._found.whole.leading_to([decision]).steps
            )
            if is_of_floats or others_agree == "shape":
                place = decision.layer or "forward"
                yield f"Python reads a tensor's value in {place}, and tracing fixed that branch or number"
        if others_agree == "other shape":
            yield "inputs of another shape agree, so tracing has fixed a size, or a branch on one"
        for other in self._found.their_suspects[:1]:
            is_named = len(layers[0] & layers[1] - {""}) > 0 or len(layers[1]) <= 2
            if (
                is_named
                and self._found.pairing.layer(other) not in layers[0]
                and self._found.pairing.layer(step) not in layers[1]
            ):
                yield f"{self._they} runs {other.layer} in its place, as when tracing has fixed a branch"

    def _paired_weights(self, step: Step) -> Pairing:
        """Pair the step's weights with those of their steps that go wrong, in its layer if they name it."""
        wrong = [s for s in self._found.theirs.steps if self._found.levels[s] < self._found.same_db]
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
            if (
                pairing.level(trial) > SAME_DB
                and self._found.levels[pairing.partners[trial]] < self._found.same_db
            ):
                yield f"the activation differs: {self._they} applies {trial.name}, and {self._we} {step.type}"


def _is_rounded(weight: Step, pairing: Pairing) -> bool:
    """Return whether its partner is near, and has the short mantissa of float16 or bfloat16."""
    partner = pairing.partners.get(weight)
    if partner is None or partner.numbers is None or pairing.level(weight) < FAITHFUL_IN_HALVES_DB:
        return False
    return not (partner.numbers.astype(np.float32).view(np.uint32) & 0x1FFF).any()
