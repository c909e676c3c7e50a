"""Whether a plan gives the fused plan's answers, bit for bit.

An engine may merge neighbouring operators into one kernel that rounds differently. Which ones is the
engine's secret, so we compare instead of guessing.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from runtime.errors import InferenceError
from runtime.graph.model import Model
from runtime.graph.random_inputs import random_inputs, takes_random_inputs
from runtime.planning.plans import Plan

_REHEARSALS = 6


def agree(model: Model, fused: Plan, plan: Plan) -> bool:
    """Compare on random inputs, with instances that serve nobody yet. False if they differ or cannot tell."""
    generator, verdicts = np.random.default_rng(0), []
    for index in model.entry_subgraphs * _REHEARSALS * takes_random_inputs(model):
        request = index, random_inputs(model.subgraphs[index], generator)
        with suppress(InferenceError):  # the model may refuse made-up inputs
            plan.write_state(fused.read_state())
            verdicts.append(_is_identical(fused.run(request, None), plan.run(request, None)))
    return bool(verdicts) and all(verdicts)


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
