"""One InferenceSession as a whole model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.backends.base import WholeModel
from runtime.graph.model import Array, Subgraph, boxed


def feeds_of(subgraph: Subgraph, inputs: Sequence[Array]) -> dict[str, Any]:
    """The inputs by name, as onnxruntime takes them."""
    feeds: dict[str, Any] = {}
    for index, array in zip(subgraph.inputs, inputs, strict=True):
        tensor = subgraph.tensors[index]
        if tensor.element_type == "unknown":  # a sequence, a map or an optional
            feeds[tensor.name] = array.item()
        else:  # it misreads text that comes as bytes
            feeds[tensor.name] = np.char.decode(array) if array.dtype.kind == "S" else array
    return feeds


def as_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else boxed(value)


class SessionModel(WholeModel):
    """It serves any number of threads at once."""

    def __init__(self, session: Any, subgraph: Subgraph) -> None:
        self.output_names = [output.name for output in session.get_outputs()]
        self._session = session
        self._subgraph = subgraph

    def run(self, subgraph: int, inputs: Sequence[Array], options: Any = None) -> list[Array]:
        """`options` are onnxruntime's RunOptions."""
        feeds = feeds_of(self._subgraph, inputs)
        return list(map(as_array, self._session.run(self.output_names, feeds, options)))
