"""Whether a plan gives the fused plan's answers, bit for bit.

An engine may merge neighbouring operators into one kernel that rounds differently. Which ones is the
engine's secret, so we compare instead of guessing.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from runtime.errors import InferenceError
from runtime.graph.model import Array, Model
from runtime.graph.random_inputs import random_input
from runtime.planning.plans import Plan

_log = logging.getLogger("optap")

_REHEARSALS = 3
_LIVE_TRIALS = 3


class Agreement:
    """In a trial, the observed run is repeated on the fused plan, which gives the caller's answer."""

    def __init__(self, model: Model, plan_name: str) -> None:
        self._model = model
        self._plan_name = plan_name
        self._has_differed = False
        self._live_trials_left = _LIVE_TRIALS

    def rehearse(self, fused: Plan, plan: Plan) -> None:
        """Compare on random inputs, with instances that serve nobody yet."""
        if any(operator.type == "WHILE" for _, operator in self._model.operators()):
            return  # made-up inputs might never end the loop
        generator = np.random.default_rng(0)
        for index in self._model.entry_subgraphs * _REHEARSALS:
            subgraph = self._model.subgraphs[index]
            inputs = [
                random_input(subgraph.tensors[i].dtype, subgraph.tensors[i].shape, generator)
                for i in subgraph.inputs
            ]
            with suppress(InferenceError):  # the model may refuse made-up inputs
                plan.write_state(fused.read_state())
                self._note(fused.run(index, inputs, 0), plan.run(index, inputs, 0))

    def wants_trial(self, is_cold: bool) -> bool:
        """Always once the plans have differed; until then a few cold runs, whose timings do not count."""
        return self._has_differed or (is_cold and self._live_trials_left > 0)

    def compare(self, answer: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._live_trials_left -= 1
        self._note(answer, outputs)

    def _note(self, answer: Sequence[Array], outputs: Sequence[Array]) -> None:
        pairs = zip(answer, outputs, strict=True)
        if not self._has_differed and any(a.shape != b.shape or a.tobytes() != b.tobytes() for a, b in pairs):
            self._has_differed = True
            _log.warning(
                "the %s plan of %r rounds differently from the fused plan, so each observed run will also run"
                " fused, for its answer",
                self._plan_name,
                self._model.name,
            )
