"""Resizes NHWC images. Coordinates are computed in float32, as LiteRT does, so the same pixels are chosen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import Implementation, Inputs, Node


def _coordinates(node: Node, size: int, new_size: int) -> Array:
    """Return where each output pixel lies on the input's axis."""
    if size < 1 or new_size < 1:
        raise ValueError(f"an axis of {size} cannot be resized to {new_size}")
    ends = 1 if node.options["align_corners"] and new_size > 1 else 0
    scale = np.float32(size - ends) / np.float32(new_size - ends)
    offset = np.float32(0.5 if node.options["half_pixel_centers"] else 0)
    return np.asarray((np.arange(new_size, dtype=np.float32) + offset) * scale)


def _interpolate(node: Node, x: Array, axis: int, out: Array) -> None:
    at = _coordinates(node, x.shape[axis], out.shape[axis])
    if node.options["half_pixel_centers"]:
        at -= 0.5
    weight = (at - np.floor(at)).reshape(-1, *[1] * (3 - axis))
    upper = node.scratch(out.shape)
    for indexes, share, target in ((np.floor(at), 1 - weight, out), (np.ceil(at), weight, upper)):
        node.emit(x.take, indexes.astype(np.intp), axis, target, "clip")
        node.emit(np.multiply, target, share, target)
    node.emit(np.add, out, upper, out)


def _pick_nearest(node: Node, x: Array, axis: int, out: Array) -> None:
    at = _coordinates(node, x.shape[axis], out.shape[axis]).astype(np.float64)
    indexes = np.floor(at + 0.5 if node.options["align_corners"] else at)
    node.emit(x.take, indexes.astype(np.intp), axis, out, "clip")


def _resize(node: Node) -> None:
    resample = _interpolate if node.operator.type == "RESIZE_BILINEAR" else _pick_nearest
    batch, height, _, channels = node[0].shape
    new_height, new_width = node.integers(1)
    widened = node.scratch((batch, height, new_width, channels))
    resample(node, node[0], 2, widened)
    resample(node, widened, 1, node.output((batch, new_height, new_width, channels)))


def _has_one_convention(options: Mapping[str, Any], inputs: Inputs) -> bool:
    return not (options["align_corners"] and options["half_pixel_centers"])


_CONVENTIONS = {"align_corners": False, "half_pixel_centers": False}
_RESIZE = Implementation(_resize, (2,), _CONVENTIONS, shape_inputs=(1,), accepts=_has_one_convention)

IMPLEMENTATIONS = {"RESIZE_BILINEAR": _RESIZE, "RESIZE_NEAREST_NEIGHBOR": _RESIZE}
