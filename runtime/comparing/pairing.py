"""Lines up two models' inputs and outputs, and reads samples and labels that suit both."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from runtime.comparing.side import Side, as_real, is_quantized
from runtime.errors import InputError
from runtime.inputs.files import read_samples, read_targets
from runtime.inputs.signature import TensorSpec, format_specs
from runtime.model.graph import Array

Inputs = str | os.PathLike[str] | Iterable[Sequence[Array]]
Labels = str | os.PathLike[str] | ArrayLike


def line_up(a: Side, b: Side) -> None:
    """Make B take its inputs and give its outputs in A's order, or refuse models that share no input."""
    b.follow(a)
    if len(a.inputs) != len(b.inputs) or not all(map(_agree, a.inputs, b.inputs)):
        raise InputError(
            f"the models need the same inputs, but {a.name} takes {format_specs(a.inputs)} "
            f"and {b.name} takes {format_specs(b.inputs)}"
        )


def real_samples(inputs: Inputs, a: Side, b: Side) -> Iterator[list[Array]]:
    """Yield each sample as real numbers. Integers of a quantized input's own type are taken as stored."""
    specs = [_shared(mine, theirs) for mine, theirs in zip(a.inputs, b.inputs, strict=True)]
    if isinstance(inputs, str | os.PathLike):
        inputs = read_samples(inputs, specs, keeps_real_numbers=True)
    for sample in inputs:
        if isinstance(sample, np.ndarray) or len(sample) != len(specs):
            raise InputError(f"each sample must be a list with an array for each of {format_specs(specs)}")
        yield [
            _real(np.asarray(x), mine, spec) for x, mine, spec in zip(sample, a.inputs, specs, strict=True)
        ]


def class_numbers(labels: Labels, scores: TensorSpec) -> Array:
    """Return one class number for each row of scores. Labels may also be rows of scores, or one-hot."""
    array = read_targets(labels, [scores])[0] if isinstance(labels, str | os.PathLike) else np.asarray(labels)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the labels are {array.dtype.name}; give class numbers, counted from 0")
    numbers: Array = array.argmax(-1) if array.ndim > 1 and array.shape[-1] > 1 else array
    return numbers.ravel()


def _real(array: Array, *specs: TensorSpec) -> Array:
    """Return an input as real numbers, by the first of `specs` that stores it."""
    storing = next((spec for spec in specs if is_quantized(spec) and spec.dtype == array.dtype), None)
    return as_real(array, storing) if storing else array


def _agree(a: TensorSpec, b: TensorSpec) -> bool:
    sizes = zip(a.shape_signature, b.shape_signature, strict=False)
    fits = len(a.shape) == len(b.shape) and all(-1 in pair or pair[0] == pair[1] for pair in sizes)
    kinds = {"f" if is_quantized(spec) else spec.dtype.kind for spec in (a, b)}
    return len(kinds) == 1 and (fits or not (a.has_rank and b.has_rank))


def _shared(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """Describe what both inputs take: floats if either does, in the sizes that either has fixed."""
    spec = replace(b if is_quantized(a) and not is_quantized(b) else a, name=a.name, tensor_name=b.name)
    if a.has_rank and b.has_rank:
        return replace(spec, shape_signature=tuple(map(max, a.shape_signature, b.shape_signature)))
    return spec
