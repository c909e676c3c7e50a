"""The shapes of what an application feeds to an InferenceSession."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from instrument import raise_if_interruption

_MAX_RANK = 32


def fed_shapes(names: Sequence[str], feeds: Any) -> tuple[tuple[int, ...], ...]:
    """Return the shapes in the order of the model's input `names`, or none if they cannot be told."""
    try:
        return tuple([_shape_of(feeds[name]) for name in names if name in feeds])
    except Exception as error:  # onnxruntime tells the caller what is wrong with such inputs
        raise_if_interruption(error)
        return ()


def bound_arrays(binding: Any) -> Any:
    """Return by name the arrays that `bind_cpu_input` gave to an IOBinding. No other input can be found."""
    return getattr(binding, "_numpy_obj_references", None)


def _shape_of(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", None)
    if type(shape) is tuple:
        return shape
    if hasattr(value, "is_tensor"):  # an OrtValue
        return tuple(value.shape()) if value.is_tensor() else ()
    sizes: list[int] = []
    while isinstance(value, list | tuple) and len(sizes) < _MAX_RANK:
        sizes.append(len(value))
        value = value[0] if value else None
    return *sizes, *getattr(value, "shape", ())
