"""One InferenceSession as an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.base import Engine
from runtime.graph.model import Array, Subgraph


def feeds_of(subgraph: Subgraph, inputs: Sequence[Array]) -> dict[str, Any]:
    """The inputs by name, with text as str, since onnxruntime misreads bytes."""
    return {
        subgraph.tensors[tensor].name: np.char.decode(array) if array.dtype.kind == "S" else array
        for tensor, array in zip(subgraph.inputs, inputs, strict=True)
    }


def as_array(value: Any) -> Array:
    """A sequence or a map becomes the one item of an array without axes."""
    if isinstance(value, np.ndarray):
        return value
    holder = np.empty((), object)
    holder[()] = value
    return holder


class SessionEngine(Engine):
    """Unlike other engines, it serves any number of threads at once."""

    def __init__(self, session: Any, subgraph: Subgraph) -> None:
        self.output_names = [output.name for output in session.get_outputs()]
        self._session = session
        self._subgraph = subgraph

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        return list(map(as_array, self._session.run(self.output_names, feeds_of(self._subgraph, inputs))))
