"""Publishes a run's tensors as they are made, since a later module may overwrite them in place."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from instrument import Probe, TensorGroup, TensorInfo
from runtime.engines.torch.tree import Node
from runtime.engines.torch.values import as_array, named_tensors

_MAX_GROUPS = 8192


class TensorNames:
    """Gives each tensor of a model the same name and position in every run."""

    def __init__(self, root: Node, forward: Any) -> None:
        self.root = root
        self._positions: dict[Node | None, dict[str, int]] = {}
        self._groups: dict[object, TensorGroup] = {}
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self.arguments = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def group(self, node: Node | None, names: tuple[str, ...], reads: tuple[str, ...]) -> TensorGroup:
        """Describe these outputs of a module or, for None, these inputs of the model."""
        if group := self._groups.get((node, names, reads)):
            return group
        positions, infos = self._positions.setdefault(node, {}), []
        for name in names:
            position = positions.setdefault(name, len(positions))
            if node is None:
                infos.append(TensorInfo(name, 0, position, TensorInfo.INPUT, id=name))
            else:
                id = node.index, position
                infos.append(
                    TensorInfo(name, 0, node.index, position, node.type, id=id, reads=reads, is_opaque=True)
                )
        if len(self._groups) >= _MAX_GROUPS:
            self._groups.clear()
        return self._groups.setdefault((node, names, reads), TensorGroup(infos))


class RunTensors:
    """The tensors of one run.

    What happens between modules cannot be seen, so every tensor counts as computed from the model's inputs.
    """

    def __init__(self, names: TensorNames, probe: Probe) -> None:
        self._names, self._probe = names, probe
        self._inputs: tuple[str, ...] = ()
        self._calls = Counter[Node]()

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Publish the model's inputs, under the names of `forward`'s parameters."""
        known = self._names.arguments
        named = [(known[i] if i < len(known) else f"input{i}", value) for i, value in enumerate(args)]
        tensors = [pair for name, value in (*named, *kwargs.items()) for pair in named_tensors(value, name)]
        self._inputs = self._publish(None, tensors)

    def entering(self, node: Node, caller: Node | None, args: tuple[Any, ...], kwargs: Any) -> None:
        """If a module is handed NaN or Inf, publish that as its caller's work, so that it is not blamed.

        Only the first tensor is looked at: the others are often masks, which hold -inf on purpose.
        """
        _, tensor = next(named_tensors((args, kwargs)), ("", None))
        array = None if tensor is None else as_array(tensor)
        if array is not None and array.dtype.kind in "fc" and not np.isfinite(array).all():
            self._publish(caller or self._names.root, [(f"{node.path}:input", tensor)])

    def outputs(self, node: Node, result: Any) -> None:
        """Publish a module's outputs. Those of its second call in a run are named `path#2`."""
        self._calls[node] += 1
        name = (node.path or "output") + (f"#{self._calls[node]}" if self._calls[node] > 1 else "")
        self._publish(node, named_tensors(result, name))

    def _publish(self, node: Node | None, tensors: Iterable[tuple[str, Any]]) -> tuple[str, ...]:
        arrays = {name: array for name, tensor in tensors if (array := as_array(tensor)) is not None}
        if arrays:
            self._probe.tensors(self._names.group(node, tuple(arrays), self._inputs), list(arrays.values()))
        return tuple(arrays)
