"""Inputs paired with their targets, checked against the model and cut into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from instrument import UsageError
from runtime.errors import InputError, ModelError
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.graph import Array
from runtime.training.targets import Target


@dataclass(frozen=True)
class Samples:
    inputs: Sequence[Array]
    targets: Sequence[Target]

    @classmethod
    def checked(cls, signature: Signature, inputs: Any, expected: Any) -> Samples:
        """Each side is an array or, for several, a list or a mapping by name."""
        arrays, specs = signature.check(_listed(inputs, len(signature.inputs))), signature.outputs
        values = (
            [expected.get(spec.name) for spec in specs]
            if isinstance(expected, Mapping)
            else _listed(expected, len(specs))
        )
        if len(values) != len(specs) or any(value is None for value in values):
            raise InputError(f"give an expected value for each output: {', '.join(s.name for s in specs)}")
        if not len(arrays[0]):
            raise InputError("the batch is empty")
        return cls(arrays, [Target.checked(np.asarray(v), s) for v, s in zip(values, specs, strict=True)])

    def __len__(self) -> int:
        return len(self.inputs[0])

    def batches(self, size: int, order: Array | None = None) -> Iterator[Samples]:
        """Cut the samples into batches of at most `size`. Errors come before the first batch does."""
        if size < 1:
            raise UsageError("batch must be at least 1")
        for array in (*self.inputs, *(target.values for target in self.targets)):
            if array.shape[:1] != (len(self),):
                raise InputError(f"there are {len(self):,} samples, but one array is {list(array.shape)}")
        order = np.arange(len(self)) if order is None else order
        return (
            Samples([x[rows] for x in self.inputs], [target.rows(rows) for target in self.targets])
            for rows in np.split(order, range(size, len(self), size))
        )


def of_any_batch(signature: Signature) -> Signature:
    """Return the signature with the first axis of each input left free."""
    return replace(signature, inputs=tuple(map(_with_free_batch, signature.inputs)))


def _with_free_batch(spec: TensorSpec) -> TensorSpec:
    if not spec.shape:
        raise ModelError(f"input {spec.name!r} has no batch axis to train along")
    return replace(spec, shape_signature=(-1, *spec.shape_signature[1:]))


def _listed(values: Any, count: int) -> Sequence[Any]:
    is_list = isinstance(values, list | tuple) and (
        count > 1 or isinstance(next(iter(values), None), np.ndarray)
    )
    return list(values) if is_list else [values]
