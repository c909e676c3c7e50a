"""Finds the tensors in what a module takes and returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]

_MAX_DEPTH = 4
_SHAPE = attrgetter("shape")
_PLAIN = {type(None), bool, int, float, str}
_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def named_tensors(value: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in nested sequences, mappings and dataclasses, each with its keys after `name`."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Tensor):
        yield name, value
        return
    if not depth:
        return
    if isinstance(value, tuple | list):
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = getattr(value, "__dict__", {}).items()
    else:
        return
    for key, item in items:
        if type(item) not in _PLAIN:
            yield from named_tensors(item, f"{name}:{key}", depth - 1)


def tensors_in(values: Iterable[Any], depth: int = _MAX_DEPTH) -> list[Any]:
    """List the tensors among these values and inside them, more quickly than `named_tensors` would."""
    tensors = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
        elif kind is tuple and depth:
            tensors += tensors_in(value, depth - 1)
        elif kind not in _PLAIN:
            tensors += [tensor for _, tensor in named_tensors(value, "", depth)]
    return tensors


def shapes_of(values: Iterable[Any]) -> Shapes:
    """Return the shapes of the tensors among these values, or none if one is nested. It never raises."""
    try:
        return tuple(map(_SHAPE, tensors_in(values)))
    except Exception:
        return ()


def as_array(tensor: Any) -> NDArray[Any] | None:
    """Return the values, in place if they are on the CPU, or None for a tensor that has no dense values."""
    try:
        tensor = tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.is_nested:
            tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()  # exact for bfloat16 and the 8-bit floats
        array: NDArray[Any] = tensor.numpy(force=True)
    except (RuntimeError, TypeError):  # it is sparse, on the meta device, or inside vmap
        return None
    return array
