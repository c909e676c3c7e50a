"""Reads the tensors that modules take and return, without running any of the program's code.

So it looks only inside containers whose storage it can reach directly, and it asks `type(value)`, because
`isinstance` would read a proxy's `__class__`. A tensor's subclass and PyTorch's modes are switched off.
"""

from __future__ import annotations

import inspect
from collections import Counter, UserDict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import DisableTorchFunction

from instrument import Probe, TensorGroup, TensorInfo, raise_if_interruption
from runtime.engines.torch.tree import Node

CPU = "cpu"

_MAX_DEPTH = 4
MAX_ITEMS = 1024
"""A longer container is data, such as a list of samples, and to search it all would slow the request."""
_MAX_GROUPS = 8192
SCALARS = frozenset([type(None), bool, int, float, str])
_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64
_BASE: Any = torch._C.TensorBase
_SHAPE, _IS_NESTED, _DEVICE = _BASE.shape.__get__, _BASE.is_nested.__get__, _BASE.device.__get__


def shapes_inside(value: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors in any value. A ragged size is -1."""
    with DisableTorchFunction():
        return [_shape_of(tensor) for _, tensor in named_tensors(value)]


def device_inside(value: Any) -> str:
    """Name the kind of device of the first tensor in any value that is not on the CPU."""
    with DisableTorchFunction():
        kinds = (str(_DEVICE(tensor).type) for _, tensor in named_tensors(value))
        return next((kind for kind in kinds if kind != CPU), CPU)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    if _IS_NESTED(tensor) and not _has_own_dispatch(type(tensor)):
        return (-1,) * int(_BASE.dim(tensor))
    return tuple(size if type(size) is int else -1 for size in _SHAPE(tensor))


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def named_tensors(value: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in nested containers, each with its keys after `name`."""
    kind = type(value)
    if issubclass(kind, Tensor):
        # Anything that is asked of a subclass with its own dispatch may be answered by its Python code.
        if not _has_own_dispatch(kind) or kind.__module__.startswith("torch."):
            yield name, value
    elif depth:
        for position, (key, item) in enumerate(tuple(islice(_items(value), MAX_ITEMS))):
            if type(item) not in SCALARS:
                label = key if type(key) in SCALARS else position
                yield from named_tensors(item, f"{name}:{label}", depth - 1)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what a tuple, list, dict, UserDict or dataclass stores, whatever methods its class overrides."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, tuple):
        return enumerate(tuple.__iter__(value))
    if issubclass(kind, list):
        return enumerate(list.__iter__(value))
    for base in kind.__mro__ if kind.__dictoffset__ else ():
        if base is UserDict:
            data = object.__getattribute__(value, "__dict__").get("data")
            return dict.items(data) if issubclass(type(data), dict) else ()
        if "__dataclass_fields__" in vars(base):
            return dict.items(object.__getattribute__(value, "__dict__"))
    return ()


def as_array(tensor: Any) -> NDArray[Any] | None:
    """Return the values, in place if they are on the CPU, or None for a tensor that has no dense values."""
    no_modes = nullcontext if _has_own_dispatch(type(tensor)) else torch._C._DisableTorchDispatch
    try:
        with DisableTorchFunction(), no_modes():
            tensor = _BASE.detach(tensor)
            if tensor.is_quantized:
                tensor = tensor.dequantize()
            elif tensor.is_nested:
                tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
            if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
                tensor = tensor.float()  # exact for bfloat16 and the 8-bit floats
            array: NDArray[Any] = tensor.numpy(force=True)
    except (RuntimeError, TypeError, ValueError) as error:  # it is sparse, lazy, meta, or inside vmap
        raise_if_interruption(error)
        return None
    return array


class TensorNames:
    """Gives each tensor of a model the same name and position in every run."""

    def __init__(self, root: Node, module: Any) -> None:
        self.root = root
        self._positions: dict[Node | None, dict[str, int]] = {}
        self._groups: dict[object, TensorGroup] = {}
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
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
    """Publishes a run's tensors as they are made, since a later module may overwrite them in place.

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
