"""Makes up inputs for a model when there are no real ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime.model.graph import Array, Model, Shape, Subgraph


def random_input(dtype: np.dtype[Any] | None, shape: Shape, generator: np.random.Generator) -> Array:
    """Return random values. Integers over 16 bits are usually indexes, so they get only 0 or 1."""
    if dtype is None or dtype.kind in "SO":
        return np.full(shape, b"text")
    if dtype.kind in "fc":
        return np.asarray(generator.uniform(-1, 1, shape), dtype)
    if dtype.kind == "b" or dtype.itemsize > 2:
        return np.asarray(generator.integers(0, 2, shape), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True), dtype)


def random_inputs(subgraph: Subgraph, generator: np.random.Generator) -> list[Array]:
    tensors = [subgraph.tensors[i] for i in subgraph.inputs]
    return [random_input(tensor.dtype, tensor.shape, generator) for tensor in tensors]


def takes_random_inputs(model: Model) -> bool:
    """Return False for a model with a loop, which random inputs might never end."""
    return not any(operator.type.upper() in ("WHILE", "LOOP") for _, operator in model.operators())
