"""Reductions, and the normalisations built on them."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import FLOAT, NUMBERS, Implementation, Node
from runtime.stepwise.numpy.operators.elementwise import FUSED, activate


def _kept_shape(x: Array, axes: Collection[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _reduction_output(node: Node) -> tuple[tuple[int, ...], Array]:
    """Return the axes to reduce, and a view of the output that keeps them with size 1."""
    x = node[0]
    axes = tuple(sorted({normalize_axis_index(axis, x.ndim) for axis in node.integers(1)})) if x.ndim else ()
    kept = _kept_shape(x, axes)
    dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return axes, node.output(kept if node.options["keep_dims"] else dropped).reshape(kept)


def _reduce(combine: np.ufunc, node: Node) -> None:
    x = node[0]
    axes, out = _reduction_output(node)
    if x.size or combine.identity is not None:
        node.emit(combine.reduce, x, axes, out.dtype, out, True)
    else:
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        node.emit(out.fill, limits.min if combine is np.maximum else limits.max)


def _reducer(combine: np.ufunc, types: Collection[str]) -> Implementation:
    return Implementation(partial(_reduce, combine), (2,), {"keep_dims": False}, types, shape_inputs=(1,))


def _average(node: Node, x: Array, axes: tuple[int, ...], out: Array) -> None:
    node.emit(np.add.reduce, x, axes, None, out, True)
    node.emit(np.divide, out, np.float32(math.prod(x.shape[axis] for axis in axes)), out)


def _mean(node: Node) -> None:
    _average(node, node[0], *_reduction_output(node))


def _arg_extreme(method: str, node: Node) -> None:
    x = node[0]
    axis = normalize_axis_index(node.integers(1)[0], x.ndim)
    out = node.output(x.shape[:axis] + x.shape[axis + 1 :])
    found = node.scratch(out.shape, np.intp)
    node.emit(getattr(x, method), axis, found)
    node.copy(out, found)


def _less_row_maximum(node: Node) -> tuple[Array, Array]:
    """Subtract each row's maximum into the output. Return it, and scratch for one value per row."""
    x = node[0]
    out, per_row = node.output(x.shape), node.scratch((*x.shape[:-1], 1))
    node.emit(np.maximum.reduce, x, -1, None, per_row, True, -np.inf)
    node.emit(np.subtract, x, per_row, out)
    return out, per_row


def _softmax(node: Node) -> None:
    out, total = _less_row_maximum(node)
    if node.options["beta"] != 1:
        node.emit(np.multiply, out, np.float32(node.options["beta"]), out)
    node.emit(np.exp, out, out)
    node.emit(np.add.reduce, out, -1, None, total, True)
    node.emit(np.divide, out, total, out)


def _log_softmax(node: Node) -> None:
    out, total = _less_row_maximum(node)
    powers = node.scratch(out.shape)
    node.emit(np.exp, out, powers)
    node.emit(np.add.reduce, powers, -1, None, total, True)
    node.emit(np.log, total, total)
    node.emit(np.subtract, out, total, out)


def _scale_by_rms(node: Node, x: Array, axes: tuple[int, ...], out: Array) -> None:
    """out = x / sqrt(mean(x * x) + epsilon) * gamma"""
    squares, rms = node.scratch(x.shape), node.scratch(_kept_shape(x, axes))
    node.emit(np.square, x, squares)
    _average(node, squares, axes, rms)
    node.emit(np.add, rms, np.float32(node.options["epsilon"]), rms)
    node.emit(np.sqrt, rms, rms)
    node.emit(np.divide, x, rms, out)
    node.emit(np.multiply, out, node[1], out)


def _rms_norm(node: Node) -> None:
    _scale_by_rms(node, node[0], (node[0].ndim - 1,), node.output(node[0].shape))


def _instance_norm(node: Node) -> None:
    x = node[0]
    out, mean = node.output(x.shape), node.scratch(_kept_shape(x, (1, 2)))
    _average(node, x, (1, 2), mean)
    node.emit(np.subtract, x, mean, out)
    _scale_by_rms(node, out, (1, 2), out)
    node.emit(np.add, out, node[2], out)
    activate(node, out)


IMPLEMENTATIONS = {
    "SUM": _reducer(np.add, NUMBERS),
    "REDUCE_PROD": _reducer(np.multiply, NUMBERS),
    "REDUCE_MAX": _reducer(np.maximum, NUMBERS),
    "REDUCE_MIN": _reducer(np.minimum, NUMBERS),
    "REDUCE_ANY": _reducer(np.logical_or, ("bool",)),
    "REDUCE_ALL": _reducer(np.logical_and, ("bool",)),
    "MEAN": Implementation(_mean, (2,), {"keep_dims": False}, FLOAT, shape_inputs=(1,)),
    "ARG_MAX": Implementation(partial(_arg_extreme, "argmax"), (2,), {"output_type": 0}, NUMBERS, (1,)),
    "ARG_MIN": Implementation(partial(_arg_extreme, "argmin"), (2,), {"output_type": 0}, NUMBERS, (1,)),
    "SOFTMAX": Implementation(_softmax, (1,), {"beta": 0.0}),
    "LOG_SOFTMAX": Implementation(_log_softmax, (1,)),
    "RMS_NORM": Implementation(_rms_norm, (2,), {"epsilon": 0.0}),
    "INSTANCE_NORM": Implementation(
        _instance_norm,
        (3,),
        {**FUSED, "epsilon": 0.0},
        accepts=lambda options, inputs: inputs[0] is not None and len(inputs[0].shape) == 4,
    ),
}
