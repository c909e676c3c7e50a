"""Finds the layer of operators whose own names tell none."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from sinks.layer_names import Layer, layer_of_module, layer_of_name, shared_start

_TORCH_WEIGHT = re.compile(r"([^/]+)\.(\w+_)?(weight|bias)(_\w+)?")


def layer_of_weights(names: Iterable[str]) -> Layer:
    """Return the layer that holds weights with names such as `stem.0.weight` or `model/dense/MatMul`."""
    layers = (
        layer_of_module(found[1]) if (found := _TORCH_WEIGHT.fullmatch(name)) else layer_of_name(name)
        for name in names
    )
    return shared_start(filter(None, layers))


def with_gaps_filled(layers: Sequence[Layer], feeders: Sequence[Sequence[int]]) -> list[Layer]:
    """Give an operator with no layer the one that holds the nearest named operators before and after it.

    The operators come in an order that can be run, and `feeders` has the positions of those that each reads.
    """
    before, after = list(layers), list(layers)
    readers: list[list[int]] = [[] for _ in layers]
    for position, own in enumerate(feeders):
        before[position] = layers[position] or shared_start(filter(None, (before[i] for i in own)))
        for feeder in own:
            readers[feeder].append(position)
    for position in reversed(range(len(layers))):
        following = filter(None, (after[i] for i in readers[position]))
        after[position] = layers[position] or shared_start(following)
    return [shared_start(pair) for pair in zip(before, after, strict=True)]
