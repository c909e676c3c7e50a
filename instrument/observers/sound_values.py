"""The extremes of tensors without the values that belong in no range: NaN, infinities and masks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import Tensors
from instrument.records import Extremes

_HALF_MASK_BELOW = -6e4
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def sound_extremes(tensors: Tensors) -> tuple[list[float], dict[int, tuple[int, int, int]]]:
    """Return the `bounds` and the `excluded` counts, as `Extremes` describes them."""
    bounds, excluded = tensors.extremes(), {}
    if not (math.isfinite(sum(bounds)) and min(bounds) > _HALF_MASK_BELOW and max(bounds) <= _FLOAT32_MAX):
        for position, (low, high) in enumerate(zip(bounds[::2], bounds[1::2], strict=True)):
            is_sound = low > _HALF_MASK_BELOW and high <= _FLOAT32_MAX
            if not is_sound and tensors.kind(position) == "f":
                low, high, counts = _sifted(tensors.array(position))
                bounds[2 * position : 2 * position + 2] = low, high
                if any(counts):
                    excluded[position] = counts
    return bounds, excluded


def _sifted(array: NDArray[Any]) -> tuple[float, float, tuple[int, int, int]]:
    """Return the extremes without NaNs, infinities and mask values, and how many of each there were."""
    is_nan, is_infinite = np.isnan(array), np.isinf(array) | (array > np.float64(_FLOAT32_MAX))
    is_mask = (array <= (_HALF_MASK_BELOW if array.itemsize == 2 else Extremes.MASK_BELOW)) & ~is_infinite
    rest = array[~(is_nan | is_infinite | is_mask)]
    low, high = (float(rest.min()), float(rest.max())) if rest.size else (math.nan, math.nan)
    return low, high, (int(is_nan.sum()), int(is_infinite.sum()), int(is_mask.sum()))
