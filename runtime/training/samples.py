"""Inputs paired with what the model should answer, checked against the model and cut into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from instrument import UsageError
from runtime.errors import InputError, ModelError
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.graph import Array

_FEW_HELD_OUT, _MOST_HELD_OUT = 16, 1000


@dataclass(frozen=True)
class Target:
    """The expected values of one output, with the samples along the first axis."""

    name: str
    values: Array
    class_count: int | None
    """Set if `values` are class numbers. They become one-hot rows only a batch at a time, to save memory."""

    @classmethod
    def checked(cls, values: Array, spec: TensorSpec) -> Target:
        """Raise InputError unless `values` are numbers, and any class numbers among them exist."""
        classes = spec.shape[-1] if spec.shape else 1
        if values.dtype.kind not in "biuf":
            raise InputError(f"the expected values of {spec.name!r} must be numbers, not {values.dtype.name}")
        if classes == 1 and values.ndim == len(spec.shape) - 1:
            values = values[..., None]
        elif (
            classes > 1
            and values.dtype.kind in "iu"
            and values.shape[1:] in (spec.shape[1:-1], (*spec.shape[1:-1], 1))
        ):
            if values.size and not 0 <= values.min() <= values.max() < classes:
                raise InputError(f"the class numbers of {spec.name!r} must be from 0 to {classes - 1}")
            return cls(spec.name, values.reshape(-1, *spec.shape[1:-1], 1), classes)
        return cls(spec.name, values, None)

    def rows(self, indices: Array) -> Target:
        return replace(self, values=self.values[indices])

    def as_output(self) -> Array:
        """Return the values as float32, in the shape of the model's output."""
        values = self.values == np.arange(self.class_count) if self.class_count else self.values
        return values.astype(np.float32)

    @property
    def is_integer(self) -> bool:
        return self.values.dtype.kind in "biu"

    @property
    def names_classes(self) -> bool:
        """Whether the values are class numbers or one-hot rows."""
        return bool(
            self.class_count or (self._has_rows and self._is_binary and (self.values.sum(-1) == 1).all())
        )

    @property
    def is_labels(self) -> bool:
        """Whether an answer is either right or wrong: the values name classes, or are a single 0 or 1."""
        return self.names_classes or (self._is_binary and not self._has_rows)

    def share_right(self, output: Array) -> float:
        """Return the share of the labels that `output` gets right.

        The answer is the class with the highest score. A single score answers 1 when it is above a half.
        """
        if self.names_classes:
            return float(np.mean(output.argmax(-1) == self.as_output().argmax(-1)))
        return float(np.mean((output > 0.5) == self.values))

    @property
    def _has_rows(self) -> bool:
        return self.values.ndim > 1 and self.values.shape[-1] > 1

    @property
    def _is_binary(self) -> bool:
        return bool(((self.values == 0) | (self.values == 1)).all())


def default_loss(target: Target) -> str:
    """Class numbers get cross-entropy. Rows of 0 and 1 do not, since the next may mark several classes."""
    return "cross-entropy" if target.class_count else "mse"


def doubt_about(loss: str, target: Target, *, is_asked_for: bool) -> str | None:
    """Return a warning if `loss` may well be the wrong one for the target."""
    if loss != "mse" or not target.is_integer:
        return None
    if target.names_classes:
        return f"the class labels of {target.name!r} are fitted with mse; choose the loss cross-entropy"
    if not is_asked_for:
        return (
            f"the integers expected of {target.name!r} do not pick one of several classes, so they are"
            " fitted with mse; choose that loss by name if it is what you want"
        )
    return None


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

    def equals(self, other: Samples) -> bool:
        return all(map(np.array_equal, self._arrays, other._arrays))

    def split(self, share: float | None) -> tuple[Array, Samples | None]:
        """Return the rows to train on, and the samples that are held out. The draw is always the same.

        By default it is a tenth, but 16 as long as that is at most a quarter, and never over 1,000.
        """
        total = len(self)
        if share is None:
            count = min(max(total // 10, min(_FEW_HELD_OUT, (total + 2) // 4)), _MOST_HELD_OUT)
        elif share == 0 or (0 < share < 1 and 0 < round(share * total) < total):
            count = round(share * total)
        else:
            raise InputError(
                f"a validation of {share:g} does not split {total:,} samples; give a share such as 0.1"
            )
        held, kept = np.split(np.random.default_rng(0).permutation(total), [count])
        return np.sort(kept), next(self.batches(count, held)) if count else None

    @property
    def _arrays(self) -> list[Array]:
        return [*self.inputs, *(target.values for target in self.targets)]

    def batches(self, size: int, order: Array | None = None) -> Iterator[Samples]:
        """Cut the samples into batches of at most `size`. Errors come before the first batch does."""
        if size < 1:
            raise UsageError("batch must be at least 1")
        for array in self._arrays:
            if array.shape[:1] != (len(self),):
                raise InputError(f"there are {len(self):,} samples, but one array is {list(array.shape)}")
        order = np.arange(len(self)) if order is None else order
        return (
            Samples([x[rows] for x in self.inputs], [target.rows(rows) for target in self.targets])
            for rows in np.split(order, range(size, len(order), size))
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
