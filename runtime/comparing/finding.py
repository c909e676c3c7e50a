"""Finds the step at which one run of a model departs from another."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from runtime.comparing.answers import SQNR_LIMIT_DB
from runtime.comparing.steps import INPUT, WEIGHT, Pairing, Step, Trace, laid_out_like, level_db
from runtime.model.graph import Array

FAITHFUL_DB = 90
"""Outputs this close differ only by the rounding of float32."""
FAITHFUL_IN_HALVES_DB = 35
ROUNDING_DB = 60
"""Rounding may add up to this over a deep model, but it never comes at one step."""
SAME_DB, _EXACT_DB = 105, 130
SHARP_DROP_DB = 15
_AMPLIFIED_DB = 45
"""By how much the layers after a fault are taken to enlarge its error at most."""
RUINED_DB = 12

_SELECTS = re.compile("getitem|split|chunk|slice|narrow|select|unbind|unpack|gather", re.IGNORECASE)
BATCH_NORM = re.compile("batch_?norm", re.IGNORECASE)
_CLIPS = re.compile("relu6?|clip|clamp|hardtanh", re.IGNORECASE)
_SQUASHES = re.compile("softmax|sigmoid|logistic|arg_?m(ax|in)", re.IGNORECASE)
"""Near a tie, a little noise ruins their results."""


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
        if is_judged and levels[step] < min(below_db, before - SHARP_DROP_DB):
            found.append(step)
        reached[step] = min(before, levels[step]) if is_judged and step.varies else before
    return found


class Finding:
    """The first step of our run that goes wrong, and its counterpart in theirs."""

    def __init__(
        self, ours: Trace, theirs: Trace, levels: Mapping[int, float], *, is_coarse: bool, overall_db: float
    ) -> None:
        """`levels` are the outputs' on their worst samples, and `overall_db` the lowest on all together."""
        worst_db = min(levels.values())
        differing = [at for at, level in levels.items() if level < FAITHFUL_DB]
        self.pairing = pairing = Pairing(ours, theirs)
        self.whole = ours
        self.ours, self.theirs = (
            run.leading_to(run.outputs[at] for at in differing) for run in (ours, theirs)
        )
        self.levels: dict[Step, float] = {}
        for whole, part in ((ours, self.ours), (theirs, self.theirs)):
            self.levels |= _vouched_levels(part, pairing, {whole.outputs[at]: levels[at] for at in differing})
        self.same_db = min(SAME_DB, max(worst_db, 5) + _AMPLIFIED_DB)
        ruined = _drops(self.ours, self.levels, RUINED_DB) if is_coarse and worst_db < RUINED_DB else []
        if any(overall_db < RUINED_DB or not _SQUASHES.fullmatch(step.type) for step in ruined):
            self.same_db = RUINED_DB  # a fault stands out from the noise that is to be expected
        suspects = _drops(self.ours, self.levels, self.same_db)
        self.their_suspects = [s for s in _drops(self.theirs, self.levels, self.same_db) if s.varies]
        self.folded: tuple[Step, Array] | None = None
        """A batch normalization that the other model has folded away, and its scales there over ours."""
        self.extra: Step | None = None
        if all(step.values is None for step in theirs.steps if step.type == INPUT):  # it shows no tensors
            suspects = list(self.ours.outputs)
        # A side branch that the other model computes in another way has nothing to vouch for it either.
        chosen = next((step for step in suspects if self._counterpart(step)), None)
        self.step = chosen or next((step for step in suspects if step.varies), None)
        if not self.step and worst_db < ROUNDING_DB:
            is_apart = (s for s in self.ours.steps if s.varies and self.levels[s] < ROUNDING_DB)
            self.step = next(is_apart, self.ours.outputs[0])
        self.other = self._counterpart(self.step) if self.step else None
        if self.step:
            self.step = self._in_their_layer() or self._within_fusion(self.step)

    def is_wrong(self, step: Step) -> bool:
        return self.levels[step] < self.same_db

    def _counterpart(self, step: Step) -> Step | None:
        """Return the step of the same size at which their run goes wrong, if possible in this layer."""
        pairing, own = self.pairing, step.values
        others = self.their_suspects
        if not step.varies:  # such as position embeddings, which are often folded into a constant
            others = [s for s in self.theirs.steps if not s.varies and pairing.level(s) < self.same_db]
        alike = [s for s in others if own is not None and s.values is not None and s.values.size == own.size]
        named = [other for other in alike if pairing.layer(other) == pairing.layer(step) != ""]
        if pairing.partners.get(step) in alike and pairing.level(step) > RUINED_DB:
            return pairing.partners[step]
        return next(iter(named or (alike if step.varies else [])), None)

    def _in_their_layer(self) -> Step | None:
        """If they go wrong in a layer all of whose steps are right, they do more there. Return its last."""
        layer = self.pairing.layer
        for other in self.their_suspects[:1]:
            own = [step for step in self.ours.steps if layer(step) == layer(other) != "" and step.varies]
            if own and not any(map(self.is_wrong, own)):
                self.extra = other
                return own[-1]
        return None

    def _within_fusion(self, step: Step) -> Step:
        """Where they fuse a convolution, its normalization and its clipping, tell which is wrong."""
        other = self.other
        if other is None or step.numbers is None or other.numbers is None:
            return step
        is_unfolded = any(BATCH_NORM.search(s.type) for s in self.theirs.readers.get(other, ()))
        while len(readers := self.ours.readers.get(step, [])) == 1:
            reader, own, made = readers[0], step.numbers, readers[0].numbers
            if own is None or made is None or own.shape != made.shape or own.ndim < 2:
                break
            theirs = laid_out_like(made, other.numbers)
            is_clipped = np.mean(theirs == 0) > 0.05
            is_activation = _CLIPS.fullmatch(reader.type) or (is_clipped and len(reader.reads) == 1)
            kept = (theirs > 0) & (theirs < theirs.max()) if is_clipped else np.full(own.shape, True)
            if BATCH_NORM.search(reader.type) and not is_unfolded:
                (slopes, offsets, fit_db), (our_slopes, our_offsets, _) = (
                    _lines(own, values, kept) for values in (theirs, made)
                )
                is_rescaled = level_db(our_offsets, offsets) > ROUNDING_DB > level_db(our_slopes, slopes)
                is_rescaled &= np.abs(our_offsets).max() > 1e-3  # other statistics would move the offsets too
                if fit_db < FAITHFUL_DB or is_rescaled or not _has_same_filters(step, other):
                    break
                with np.errstate(all="ignore"):
                    self.folded = reader, slopes / our_slopes
            elif not (is_activation and level_db(own[kept], theirs[kept]) > FAITHFUL_DB):
                break
            step = reader
        return step

    def pairs(self) -> list[tuple[Step, Array]]:
        """Return the last step of each layer that has a partner, and the partner's values."""
        last = {}
        for step in self.whole.steps:
            other = self.pairing.partners.get(step) if self.pairing.level(step) > RUINED_DB else None
            other = self.other if step is self.step and not self.extra else other
            if other and step.varies and step.reads:
                last[step.name] = step, other
        return [
            (step, laid_out_like(step.numbers, other.numbers))
            for step, other in last.values()
            if step.numbers is not None
            and other.numbers is not None
            and step.numbers.size == other.numbers.size
        ]


def _has_same_filters(*steps: Step) -> bool:
    """Return False if two layers' filters are seen to differ by more than a factor each."""
    banks = [
        w.numbers for step in steps for w in step.weights if w.numbers is not None and w.numbers.ndim > 2
    ]
    if len(banks) != 2 or banks[0].size != banks[1].size or len(banks[0]) != len(banks[1]):
        return True
    ours, theirs = (np.sort(np.abs(bank.reshape(len(bank), -1))) for bank in banks)
    return level_db(ours * theirs[:, -1:], theirs * ours[:, -1:]) > FAITHFUL_DB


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
