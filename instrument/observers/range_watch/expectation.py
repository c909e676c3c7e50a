"""Turns a tensor's calibration into the limits that a run is held to."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorInfo
from instrument.observers.range_watch.baseline import INT8_STEPS, Baseline

_ROUNDING_SHARE = 0.03  # how far quantization noise may move an extreme, as a share of the range
_SATURATED_VALUES = 0.05  # divided by the calibration runs: the share of values at a limit that is let pass
_LEAST_VALUES = 0.001
_BOUNDED_INPUT_VALUES = 0.03  # an ordinary image has a few white pixels
_PILED_SHARE = 0.05
_ACTIVATION_BOUNDS = 1, 6
_DOUBT_DEVIATIONS = 2.5


def expectation_of(info: TensorInfo, baseline: Baseline) -> tuple[list[float], list[float]]:
    """Return a tensor's limits, and the usual shares of runs that go under, go over and collapse.

    The limits are a floor, a ceiling, the share of values that may saturate at each, and the least span.
    """
    sides = (
        _side(info, baseline, -baseline.low, -baseline.minima),
        _side(info, baseline, baseline.high, baseline.maxima),
    )
    (depth, at_lowest, under), (ceiling, at_highest, over) = sides
    collapsed = float(np.mean(baseline.spans < 2 * baseline.collapsed_below))
    return [-depth, ceiling, at_lowest, at_highest, baseline.collapsed_below], [under, over, collapsed]


def _side(
    info: TensorInfo, baseline: Baseline, end: float, extremes: NDArray[Any]
) -> tuple[float, float, float]:
    """Judge one end of a range, whose sign has been made positive, from the calibration's extremes there.

    Return the value past which a run counts, the share of values that may saturate, and the usual share
    of runs that count.
    """
    if not info.scale:
        return end + baseline.margin, 0.0, float(np.mean(extremes > end + baseline.margin))
    is_input = info.position == info.INPUT
    limit = end - max(info.scale, 0 if is_input else _ROUNDING_SHARE * baseline.width)
    reached = int(np.sum(np.abs(extremes - end) <= baseline.width / INT8_STEPS))
    is_bounded = reached > max(2, _PILED_SHARE * len(extremes)) or any(
        math.isclose(end, bound, rel_tol=0.01) for bound in _ACTIVATION_BOUNDS
    )
    # Where the float tensor cannot go further either, as after a ReLU or a softmax, saturating loses nothing.
    if limit <= 0 or (is_bounded and not is_input):
        return math.inf, 0.0, 0.0
    passed = _BOUNDED_INPUT_VALUES if is_bounded else max(_LEAST_VALUES, _SATURATED_VALUES / baseline.runs)
    return limit, passed, _at_most(float(np.mean(extremes > limit)), baseline.runs)


def _at_most(share: float, runs: int) -> float:
    """Return the largest true share that is likely if this one was seen in so many runs (Wilson's bound)."""
    doubt = _DOUBT_DEVIATIONS**2 / runs
    return (share + doubt / 2 + math.sqrt(doubt * share * (1 - share) + doubt**2 / 4)) / (1 + doubt)
