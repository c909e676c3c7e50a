"""Whether a plan gives the fused plan's answers, bit for bit.

An engine may merge neighbouring operators into one kernel that rounds differently. Which ones is the
engine's secret, so we compare instead of guessing.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from runtime.errors import InferenceError
from runtime.graph.model import Array, Model
from runtime.graph.random_inputs import random_inputs, takes_random_inputs
from runtime.planning.plans import Plan

_log = logging.getLogger("optap")

_REHEARSALS = 3
_LIVE_TRIALS = 3


class Agreement:
    """In a trial, the observed run is repeated on the fused plan, which gives the caller's answer."""

    def __init__(self, model: Model, plan_name: str | None) -> None:
        """With no `plan_name`, a difference is not logged."""
        self._model = model
        self._plan_name = plan_name
        self._has_differed = False
        self._live_trials_left = _LIVE_TRIALS

    def rehearse(self, fused: Plan, plan: Plan) -> bool:
        """Compare on random inputs, with instances that serve nobody yet. False if they differ."""
        generator = np.random.default_rng(0)
        for index in self._model.entry_subgraphs * _REHEARSALS * takes_random_inputs(self._model):
            inputs = random_inputs(self._model.subgraphs[index], generator)
            with suppress(InferenceError):  # the model may refuse made-up inputs
                plan.write_state(fused.read_state())
                self._note(fused.run(index, inputs, 0), plan.run(index, inputs, 0))
        return not self._has_differed

    def wants_trial(self, is_cold: bool) -> bool:
        """Always once the plans have differed; until then a few cold runs, whose timings do not count."""
        return self._has_differed or (is_cold and self._live_trials_left > 0)

    def compare(self, answer: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._live_trials_left -= 1
        self._note(answer, outputs)

    def _note(self, answer: Sequence[Array], outputs: Sequence[Array]) -> None:
        if not self._has_differed and not _is_identical(list(answer), list(outputs)):
            self._has_differed = True
            if self._plan_name is None:
                return
            _log.warning(
                "the %s plan of %r rounds differently from the fused plan, so each observed run will also run"
                " fused, for its answer",
                self._plan_name,
                self._model.name,
            )


def _is_identical(a: Any, b: Any) -> bool:
    """Of arrays, and of the text, sequences and maps that ONNX models put in object arrays."""
    if type(a) is not type(b):
        return False
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_is_identical, a, b))
    if not isinstance(a, np.ndarray):
        return repr(a) == repr(b)  # so that a NaN equals a NaN
    if a.dtype.kind == "O":
        return _is_identical(a.tolist(), b.tolist())
    return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
