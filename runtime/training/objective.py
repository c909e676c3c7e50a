"""Losses and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from runtime.model.graph import Array

Moments = tuple[Array, ...]

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-7


def _mean_squared_error(y: Array, expected: Array) -> tuple[float, Array]:
    error, per_sample = y - expected, y[0].size
    return float(np.square(error).sum()) / per_sample, error * (2 / per_sample)


def _cross_entropy(logits: Array, expected: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -float((expected * log_p).sum()), np.exp(log_p) * expected.sum(-1, keepdims=True) - expected


LOSSES: Mapping[str, Callable[[Array, Array], tuple[float, Array]]] = {
    "mse": _mean_squared_error,
    "cross-entropy": _cross_entropy,
}
"""Each returns the loss summed over the batch, and its gradient."""


def _sgd(gradient: Array, moments: Moments, step: int) -> tuple[Array, Moments]:
    return gradient, ()


def _adam(gradient: Array, moments: Moments, step: int) -> tuple[Array, Moments]:
    first, second = moments or (np.zeros_like(gradient),) * 2
    first = _BETA1 * first + (1 - _BETA1) * gradient
    second = _BETA2 * second + (1 - _BETA2) * gradient * gradient
    return first / (1 - _BETA1**step) / (np.sqrt(second / (1 - _BETA2**step)) + _EPSILON), (first, second)


OPTIMIZERS: Mapping[str, Callable[[Array, Moments, int], tuple[Array, Moments]]] = {
    "sgd": _sgd,
    "adam": _adam,
}
"""Each returns the direction to move against, and the new moments. Steps count from 1."""
