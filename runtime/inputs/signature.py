"""A model's entry points as callers see them, and the check of their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy import ndarray  # looking it up in numpy would cost every request a little

from runtime.errors import InputError
from runtime.inputs.metadata import Metadata, metadata_of
from runtime.model.graph import Array, Model, Shape, Tensor, boxed

_PYTHON_NUMBER_KINDS = (("f", "f"), ("i", "f"), ("i", "i"), ("i", "u"))


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. For a quantized one, real = scale * (stored - zero_point)."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    """The shape that the file declares."""
    shape_signature: Shape
    """The same with -1 for each axis whose size may change from run to run."""
    scale: float | None = None
    zero_point: int | None = None
    tensor_name: str = ""
    """The tensor's own name, which works as `name` does; they differ where a signature renames it."""
    has_rank: bool = True
    """If not, any shape fits."""
    metadata: Metadata = field(default_factory=Metadata, repr=False, compare=False)

    @classmethod
    def of(cls, tensor: Tensor, name: str) -> TensorSpec:
        scale = zero_point = None
        quantization = tensor.quantization
        if quantization and quantization.scale.size == quantization.zero_point.size == 1:
            scale, zero_point = quantization.scale.item(), quantization.zero_point.item()
        dtype = tensor.dtype or np.dtype(np.bytes_ if tensor.element_type == "string" else object)
        sizes = tensor.shape_signature or tensor.shape
        return cls(name, dtype, tensor.shape, sizes, scale, zero_point, tensor.name, tensor.has_rank)

    def __str__(self) -> str:
        return f"{self.dtype.name} {format_shape(self.shape_signature) if self.has_rank else '[...]'}"

    @property
    def is_quantized(self) -> bool:
        return bool(self.scale) and self.dtype.kind in "iu"

    def as_real(self, array: Array) -> Array:
        """Return the real numbers that stored integers stand for. Any other array comes back as it is."""
        if not self.scale or array.dtype.kind not in "iu":
            return array
        return ((array.astype(np.float64) - (self.zero_point or 0)) * self.scale).astype(np.float32)

    def quantized(self, array: Array) -> Array:
        """Return real numbers as the integers that this quantized tensor stores, clipped to its range."""
        limits = np.iinfo(self.dtype)
        steps = np.round(np.asarray(array) / (self.scale or 1)) + (self.zero_point or 0)
        stored: Array = np.clip(steps, limits.min, limits.max).astype(self.dtype)
        return stored

    def fits(self, shape: Shape) -> bool:
        if not self.has_rank:
            return True
        expected = self.shape_signature
        return len(shape) == len(expected) and all(e in (-1, n) for e, n in zip(expected, shape, strict=True))

    def check(self, value: Any) -> Array:
        """`value` as an array of this type, converted only where nothing is lost."""
        array = self._as_array(value)
        if not self.fits(array.shape):
            hint = "; add a batch axis with x[None]" if self.fits((1, *array.shape)) else ""
            raise InputError(
                f"input {self.name!r} must be {self}, but has shape {format_shape(array.shape)}{hint}"
            )
        return array

    def _as_array(self, value: Any) -> Array:
        if self.dtype.kind == "O":
            if self.has_rank:
                raise InputError(f"input {self.name!r} has an element type that numpy lacks")
            is_boxed = isinstance(value, np.ndarray) and value.dtype.kind == "O" and not value.ndim
            return value if is_boxed else boxed(value)
        try:
            array = np.asarray(value)
            if array.dtype.kind in "SUO" and self.dtype.kind == "S":
                return array
            if array.dtype.newbyteorder("=") == self.dtype:
                return array.astype(self.dtype, copy=False)
            # Python's numbers have no width of their own, so they take the input's.
            if not hasattr(value, "dtype") and (array.dtype.kind, self.dtype.kind) in _PYTHON_NUMBER_KINDS:
                return np.array(value, self.dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(f"input {self.name!r} must be {self}: {error}") from error
        hint = f"convert it with .astype(np.{self.dtype.name})"
        if self.scale is not None and array.dtype.kind == "f":
            hint = f"quantize it with scale {self.scale:g} and zero point {self.zero_point}"
        raise InputError(f"input {self.name!r} must be {self}, but is {array.dtype.name}; {hint}")


@dataclass(frozen=True)
class Signature:
    """Inputs and outputs, in the order that `Session.run` takes and returns them."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    subgraph: int = field(default=0, repr=False)
    input_shapes: tuple[Shape, ...] = field(init=False, repr=False, compare=False)
    """The shapes that the file declares."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_shapes", tuple(spec.shape for spec in self.inputs))

    def check(self, values: Sequence[Any]) -> Sequence[Array]:
        """Arrays by position, from arrays by position or from one mapping by name.

        It returns `values` itself only if they have the declared `input_shapes`.
        """
        specs = self.inputs
        if len(values) == len(specs):
            position = 0
            for value in values:  # every request comes this way, and `enumerate` would show
                spec = specs[position]
                position += 1  # noqa: SIM113
                if type(value) is not ndarray or value.dtype is not spec.dtype or value.shape != spec.shape:
                    break
            else:
                return values
        if len(values) == 1 and isinstance(values[0], Mapping):
            values = self._by_position(values[0])
        if len(values) != len(specs):
            raise InputError(
                f"got {len(values)} inputs, but the model takes {len(specs)}: {format_specs(specs)}"
            )
        return [spec.check(value) for spec, value in zip(specs, values, strict=True)]

    def matches(self, other: Signature) -> bool:
        """Whether a caller could not tell the two apart, names aside."""
        mine, theirs = (
            (s.subgraph, [[(spec.dtype, spec.shape) for spec in side] for side in (s.inputs, s.outputs)])
            for s in (self, other)
        )
        return mine == theirs

    def _by_position(self, values: Mapping[str, Any]) -> list[Any]:
        keys = [spec.name if spec.name in values else spec.tensor_name for spec in self.inputs]
        if unknown := [key for key in values if key not in keys]:
            raise InputError(f"there is no input {unknown[0]!r}; the model takes {format_specs(self.inputs)}")
        for spec, key in zip(self.inputs, keys, strict=True):
            if key not in values:
                raise InputError(f"input {spec.name!r} ({spec}) is missing")
        return [values[key] for key in keys]


def signatures_of(model: Model) -> dict[str | None, Signature]:
    """Return each named signature and, under None, the one that runs by default."""
    named = {s.key: _signature(model, s.subgraph, s.inputs, s.outputs) for s in model.signatures}
    default = next((s for s in named.values() if s.subgraph == 0), None) or _signature(model, 0, {}, {})
    signatures: dict[str | None, Signature] = {None: default}
    signatures.update(named.items())
    return signatures


def format_specs(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} ({spec})" for spec in specs)


def format_shape(shape: Shape) -> str:
    return f"[{', '.join('?' if size < 0 else str(size) for size in shape)}]"


def _signature(
    model: Model, number: int, input_names: Mapping[str, int], output_names: Mapping[str, int]
) -> Signature:
    subgraph = model.subgraphs[number]
    metadata = metadata_of(model, subgraph)

    def specs(indexes: Sequence[int], names: Mapping[str, int]) -> tuple[TensorSpec, ...]:
        aliases = {index: name for name, index in names.items()}
        tensors = [(index, subgraph.tensors[index]) for index in indexes]
        return tuple(
            replace(TensorSpec.of(t, aliases.get(i, t.name)), metadata=metadata[i]) for i, t in tensors
        )

    return Signature(
        specs(subgraph.inputs, input_names), specs(subgraph.outputs, output_names), subgraph.index
    )
