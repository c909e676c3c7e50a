"""What a model's outputs hold, as far as their shapes, names and values tell: classes, detections, pixels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from runtime.engines.inspection import kept_positions
from runtime.model.graph import Array

MOST_COLOURS = 4

_NARROWEST_EMBEDDING = 64
_MOST_PIXEL_CLASSES = 256
_BOX_VALUES = 4
_FEWEST_ANCHORS = 16
_MOST_LISTED = 1000
_PLAIN_LIST_WIDTHS = range(5, 8)
"""Those of a box with its score, and perhaps its class and the number of its image."""
_FEWEST_FALLS = 8
"""In a wider table, a column is taken as sorted only if it falls this often."""
_BACKGROUND_SHARE = 0.6
"""A class that wins at this share of the anchors is the background."""
_FAINT_SCORE = 0.1
_EMBEDDING_NAME = re.compile("embed|hidden_state|pooler_output|feature_vector", re.IGNORECASE)
_SCORES_NAME = re.compile("logit|score|class|prob", re.IGNORECASE)
_CONFIDENCE_NAME = re.compile(f"{_SCORES_NAME.pattern}|conf|cls", re.IGNORECASE)
_PLACES_NAME = re.compile("kps|key_?point|landm|regress", re.IGNORECASE)
_MASK_NAME = re.compile("logit|mask|seg", re.IGNORECASE)


class Reading(NamedTuple):
    """How to read an output, which is taken as a table with its columns along `axis`."""

    kind: str | None
    """What an answer is: "class", "detection", "pixel", "mask" or "embedding". None if it holds none."""
    axis: int | None = -1
    """None if the whole output is one column."""
    scores: range = range(0)
    """The columns that say what is detected, which leaves out boxes and the background."""
    activation: str = ""
    """What turns the values into probabilities, if they are logits: "sigmoid" or "softmax"."""
    has_objectness: bool = False
    """Whether the first of the scores says if there is an object, and the others only which it would be."""

    def table(self, output: Array) -> Array:
        if self.axis is None or not output.ndim:
            return output.reshape(-1, 1)
        return np.moveaxis(output, self.axis, -1).reshape(-1, output.shape[self.axis])

    def probabilities(self, table: Array) -> Array:
        """Return of an output's table a column for each class that can be detected."""
        table = table.astype(np.float32)
        with np.errstate(all="ignore"):
            if self.activation == "softmax":
                table = np.exp(table - table.max(1, keepdims=True))
                table /= table.sum(1, keepdims=True)
            table = table[:, self.scores.start : self.scores.stop]
            if self.activation == "sigmoid":
                table = 1 / (1 + np.exp(-table))
        return table[:, :1] * table[:, 1:] if self.has_objectness else table


class Listing(NamedTuple):
    """The outputs of a detector that lists what it found, a row for each box and the surest first."""

    rows: tuple[int, ...]
    """The first axes of each of them, of which the last is the list's."""
    readings: dict[int, Reading]
    """By the output's position."""

    def in_order_of(self, expected: Sequence[Array], actual: Sequence[Array]) -> list[Array]:
        """Return `actual` with each row in the place of the nearest expected one, for near ties may swap."""
        if any(expected[at].shape != actual[at].shape for at in self.readings):
            return list(actual)
        plain = [at for at in self.readings if expected[at].ndim <= len(self.rows) + 1]
        ours, theirs = (
            np.concatenate([_lists(outputs[at], self.rows) for at in plain], -1)
            for outputs in (expected, actual)
        )
        orders = np.array(list(map(_nearest_rows, ours, theirs)))
        chosen = np.arange(len(orders))[:, None], orders
        return [
            _lists(x, self.rows)[chosen].reshape(x.shape) if at in self.readings else x
            for at, x in enumerate(actual)
        ]


def listing_of(outputs: Sequence[Array], inputs: Sequence[Array]) -> Listing | None:
    """Find the outputs that have a row for each box, beside a column of scores that never rise."""
    images = next((len(x) for x in inputs if np.ndim(x) == 4), 0)
    numbers = {at: x for at, x in enumerate(outputs) if x.dtype.kind in "fiu" and x.size}
    for rows in (x.shape[:-1] for x in numbers.values() if x.ndim > 1 and x.shape[-1] >= _BOX_VALUES):
        is_of_images = images and rows != (images,) and math.prod(rows[:-1]) in (1, images)
        if not is_of_images or rows[-1] > _MOST_LISTED:
            continue
        members = {at: x for at, x in numbers.items() if x.shape[: len(rows)] == rows}
        readings = {at: Reading(None, None if x.shape == rows else -1) for at, x in members.items()}
        tables = {at: _lists(x, rows) for at, x in members.items() if x.ndim <= len(rows) + 1}
        is_plain = sum(table.shape[-1] for table in tables.values()) in _PLAIN_LIST_WIDTHS
        for at, table in tables.items():
            columns = _sorted_scores(table, 1 if is_plain else _FEWEST_FALLS)
            if columns and table.shape[-1] != _BOX_VALUES:
                readings[at] = Reading("detection", readings[at].axis, range(columns[-1], columns[-1] + 1))
                return Listing(rows, readings)
    return None


def _lists(output: Array, rows: tuple[int, ...]) -> Array:
    """Return an output as [images, boxes, values]."""
    return output.reshape(math.prod(rows[:-1]), rows[-1], -1)


def _sorted_scores(lists: Array, fewest_falls: int) -> list[int]:
    """Return the columns that hold probabilities from the highest down, and are no softmax's."""
    before, after = lists[:, :-1], lists[:, 1:]
    is_sorted = (before >= after).all((0, 1)) & ((before > after).sum((0, 1)) >= fewest_falls)
    is_unit = ((lists >= 0) & (lists <= 1)).all((0, 1)) & ((lists > 0) & (lists < 1)).any((0, 1))
    return [] if _sum_to_one(lists, -1) else np.flatnonzero(is_sorted & is_unit).tolist()


def _nearest_rows(expected: Array, actual: Array) -> Array:
    """Return for each expected row the number of another actual one. Those with the nearest choose first."""
    order = np.arange(len(expected))
    if np.array_equal(expected, actual) or not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return order
    spans = np.ptp(expected, axis=0).astype(np.float64)
    ours, theirs = (rows / np.where(spans > 0, spans, 1) for rows in (expected, actual))
    distances = np.square(ours).sum(1)[:, None] - 2 * ours @ theirs.T + np.square(theirs).sum(1)
    for row in np.argsort(distances.min(1), kind="stable"):
        order[row] = distances[row].argmin()
        distances[:, order[row]] = np.inf
    return order


def readings_of(names: Sequence[str], outputs: Sequence[Array], inputs: Sequence[Array]) -> list[Reading]:
    """Decide from one sample how to read each output."""
    image = next((np.shape(x) for x in inputs if np.ndim(x) == 4), None)
    readings, listing = [], listing_of(outputs, inputs)
    for position, (name, output) in enumerate(zip(names, outputs, strict=True)):
        others = [other.shape for at, other in enumerate(outputs) if at != position]
        is_like_input = output.shape in map(np.shape, inputs)  # a reconstruction, or a state that is fed back
        if output.dtype.kind not in "fiu" or output.ndim < 2 or not output.size:
            reading = Reading(None, None)
        elif image and (output.ndim == 4 or (output.ndim == 3 and output.dtype.kind != "f")):
            reading = _image_reading(name, output, image, is_like_input=is_like_input)
        elif is_like_input:
            reading = Reading(None)
        else:
            detections = next(_detection_readings(name, output, others, image), None)
            reading = detections or _vector_reading(name, output, is_alone=not others, has_image=bool(image))
        readings.append(listing.readings.get(position, reading) if listing else reading)
    anchors = {len(r.table(x)) for r, x in zip(readings, outputs, strict=True) if r.kind == "detection"}
    for position, (reading, output) in enumerate(zip(readings, outputs, strict=True)):
        if reading.kind in ("class", "embedding"):  # boxes and key points can look like either
            axes = [axis for axis in (-1, -2) if output.size // output.shape[axis] in anchors]
            readings[position] = Reading(None, axes[0]) if axes else reading
    return readings


def content_mask(names: Sequence[str], inputs: Sequence[Array]) -> Array | None:
    """Return where a batch of sequences, [batch, length], has content and no padding, if its inputs tell."""
    named = list(zip(names or [""] * len(inputs), map(np.asarray, inputs), strict=False))
    for name, x in sorted(named, key=lambda pair: "mask" not in pair[0].lower()):
        if (kept := kept_positions(name, x)) is not None:
            return kept
    ids = next((x for _, x in named if x.ndim == 2 and x.dtype.kind == "i" and x.max(initial=0) > 1), None)
    return None if ids is None else np.logical_or.accumulate(ids[:, ::-1] != 0, axis=1)[:, ::-1]


def _vector_reading(name: str, output: Array, *, is_alone: bool, has_image: bool) -> Reading:
    width = output.shape[-1]
    without_answers = Reading(
        None, -2 if has_image and output.ndim > 2 and 1 < output.shape[-2] < width else -1
    )
    if width == 1 or (output.dtype.kind != "f" and not (is_alone and output.ndim == 2)):
        return without_answers
    if _sum_to_one(output, -1) or (_SCORES_NAME.search(name) and not _EMBEDDING_NAME.search(name)):
        return Reading("class")
    has_unit_length = output.min() < 0 and np.allclose(np.linalg.norm(output, axis=-1), 1, atol=1e-3)
    if has_unit_length or _EMBEDDING_NAME.search(name) or (output.ndim > 2 and width >= _NARROWEST_EMBEDDING):
        return Reading("embedding")
    return Reading("class") if output.ndim == 2 and (is_alone or width > _BOX_VALUES) else without_answers


def _image_reading(name: str, output: Array, image: Sequence[int], *, is_like_input: bool) -> Reading:
    axis = 1 if image[-1] > MOST_COLOURS and image[1] < image[-1] else -1
    channels = output.shape[axis] if output.ndim == 4 else 1
    if output.dtype.kind != "f":  # the model has picked each pixel's class itself
        is_map = channels == 1 and min(output.shape[1:3] if axis < 0 else output.shape[-2:]) > _BOX_VALUES
        are_classes = output.min() >= 0 and output.max() < _MOST_PIXEL_CLASSES
        return Reading("pixel" if is_map and are_classes and not is_like_input else None, None)
    is_unit = output.min() >= 0 and output.max() <= 1
    if channels == 1:
        if is_unit and (image[axis] > 1 or _MASK_NAME.search(name)):
            return Reading("mask", axis, range(1))
        return Reading("mask", axis, range(1), "sigmoid") if _MASK_NAME.search(name) else Reading(None, axis)
    if _sum_to_one(output, axis):
        return Reading("pixel", axis)
    if channels == image[axis] and not _MASK_NAME.search(name):  # an image, of the same size or another
        return Reading(None, axis)
    table = Reading(None, axis).table(output)
    if len(table) >= _FEWEST_ANCHORS and is_unit and _is_faint(table).all():  # a heat map for each class
        return Reading("mask", axis, range(channels))
    if len(table) >= _FEWEST_ANCHORS and not is_unit and (joined := _joined_reading(table, axis)):
        return joined
    return Reading("pixel" if channels <= _MOST_PIXEL_CLASSES else "embedding", axis)


def _detection_readings(
    name: str, output: Array, others: Sequence[tuple[int, ...]], image: Sequence[int] | None
) -> Iterator[Reading]:
    """Yield each way in which the output has a row of scores for each of a detector's anchors."""
    if output.dtype.kind != "f" or _EMBEDDING_NAME.search(name) or _PLACES_NAME.search(name):
        return
    batch = image[0] if image else 1
    axes: list[int | None] = [-1, -2] if output.ndim > 2 else [-1, None]
    for axis in axes:
        table = Reading(None, axis).table(output)
        anchors = output.shape if axis is None else tuple(np.delete(output.shape, axis))
        beside = [
            shape[at]
            for shape in others
            for at in (-1, -2)
            if len(shape) > 1 and tuple(np.delete(shape, at)) == anchors
        ]
        has_boxes = any(width == _BOX_VALUES or (image and width > _BOX_VALUES) for width in beside)
        is_tall = len(table) >= batch * table.shape[1]
        if len(table) < batch * _FEWEST_ANCHORS or not (has_boxes or (image and is_tall and axis)):
            continue
        if axis == -2 and not is_tall:
            continue
        if not has_boxes and (joined := _joined_reading(table, axis)):
            yield joined
        elif scores := _scores_reading(table, axis, bool(_CONFIDENCE_NAME.search(name)), has_boxes):
            yield scores


def _scores_reading(table: Array, axis: int | None, is_named: bool, has_boxes: bool) -> Reading | None:
    """Read a table that holds only scores, if it does."""
    width = table.shape[1]
    is_likely = is_named or (has_boxes and width != _BOX_VALUES)
    is_unit = table.min() >= 0 and table.max() <= 1
    wins = np.bincount(table.argmax(1), minlength=width) / len(table)
    has_background = width > 1 and max(wins[0], wins[-1]) >= _BACKGROUND_SHARE
    foreground = range(1, width) if wins[0] > wins[-1] else range(width - 1)
    if width > 1 and _sum_to_one(table, 1):
        return Reading("detection", axis, foreground) if has_background else None
    if is_unit:
        return Reading("detection", axis, range(width)) if is_likely or _is_faint(table).all() else None
    if _are_low_logits(table) or (width == 1 and is_likely):
        return Reading("detection", axis, range(width), "sigmoid")
    return Reading("detection", axis, foreground, "softmax") if is_likely and has_background else None


def _joined_reading(table: Array, axis: int | None) -> Reading | None:
    """Read a table whose rows hold both a box and its scores, if it is one."""
    width = table.shape[1]
    if width <= _BOX_VALUES or _sum_to_one(table, 1):
        return None
    is_unit = (table.min(0) >= 0) & (table.max(0) <= 1) & (table.max(0) > 0)
    is_faint = is_unit & _is_faint(table)
    is_dense = np.mean(table[:, :_BOX_VALUES] != 0) > _BACKGROUND_SHARE  # unlike features after a ReLU
    is_unit[_BOX_VALUES:] |= ~table[:, _BOX_VALUES:].any(0)
    activation = ""
    if is_unit[:-_BOX_VALUES].all() and not is_unit[-_BOX_VALUES:].any():
        scores = range(width - _BOX_VALUES)
    elif is_faint[0] or _are_low_logits(table):
        return None
    elif is_unit[_BOX_VALUES:].all() or (is_dense and is_faint[_BOX_VALUES]):  # key points may follow
        scores = range(_BOX_VALUES, _BOX_VALUES + int(np.cumprod(is_unit[_BOX_VALUES:]).sum()))
    elif is_dense and is_faint[-1]:  # or lie between
        scores = range(width - int(np.cumprod(is_faint[::-1]).sum()), width)
    elif _are_low_logits(table[:, _BOX_VALUES:]):
        scores, activation = range(_BOX_VALUES, width), "sigmoid"
    else:
        return None
    columns = table[:, scores.start : scores.stop]
    if len(scores) > 1 and not activation:
        if _sum_to_one(columns, 1) and (inner := _scores_reading(columns, axis, True, True)):
            return inner._replace(scores=scores[inner.scores.start : inner.scores.stop])
        if is_faint[scores.start] and np.median(columns[:, 1:].max(1)) > 2 * _FAINT_SCORE:
            return Reading("detection", axis, scores, has_objectness=True)
    return Reading("detection", axis, scores, activation)


def _is_faint(table: Array) -> Array:
    """Tell for each column of probabilities whether it is near zero in most rows."""
    return np.asarray(np.median(table, 0) < _FAINT_SCORE)


def _are_low_logits(table: Array) -> bool:
    """Tell whether every column would be near zero in most rows after a sigmoid."""
    return bool((np.median(table, 0) < -1).all() and np.mean(table > 0) < _FAINT_SCORE)


def _sum_to_one(output: Array, axis: int) -> bool:
    return bool(output.min() >= 0 and np.allclose(output.sum(axis), 1, atol=0.05))
