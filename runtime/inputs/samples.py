"""Samples of a model's inputs: read from .npy and .npz files, along the first axis, or made at random."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.inputs.files import InputFiles
from runtime.inputs.signature import TensorSpec, format_shape
from runtime.model.graph import Array, Model, Shape, Subgraph
from sinks.files import StrPath

_SUFFIXES = (".npy", ".npz")


def read_samples(
    path: StrPath, specs: Sequence[TensorSpec], *, keeps_real_numbers: bool = False, mixed: bool = False
) -> Iterator[list[Array]]:
    """Yield a list of arrays for each sample in a file, or in a folder's files in name order.

    An .npz names its arrays after the model's inputs; for a model with one input, the one array that
    fits is taken. Values are converted to the input's type if it can hold them, and never rescaled. With
    `keeps_real_numbers`, values for a quantized input that are not of its type are given as float32.
    """
    files, is_empty = InputFiles.of(path).files(mixed=mixed), True
    for file in files:
        with _naming(file):
            for sample in _samples_of(read_arrays(file), specs, keeps_real_numbers):
                is_empty = False
                yield sample
    if is_empty and files:
        raise InputError(f"{path} holds no samples: the first axis, along which they lie, has length 0")
    if is_empty:
        raise InputError(f"{path} holds no samples; give a .npy, an .npz or a folder of them")


def read_batch(path: str | os.PathLike[str], specs: Sequence[TensorSpec]) -> list[Array]:
    """Return one array for each input, with all its samples joined along the batch axis."""
    return _joined(read_samples(path, specs), path)


def read_targets(
    path: StrPath,
    specs: Sequence[TensorSpec],
    inputs: StrPath | None = None,
    input_specs: Sequence[TensorSpec] = (),
) -> list[Array]:
    """Return one array for each output, with its expected values or class numbers along the first axis."""
    parts = []
    for file in _files(Path(path)):
        with _naming(file):
            parts.append(_targets_of(read_arrays(file), specs))
    if not parts:
        raise InputError(f"{path} holds no targets; give a .npy, an .npz or a folder of them")
    return _joined(parts, path)


def random_samples(specs: Sequence[TensorSpec], count: int) -> list[list[Array]]:
    """Return `count` samples of random inputs in the declared shapes. Every call gives the same ones."""
    generator = np.random.default_rng(0)
    return [[random_input(spec.dtype, spec.shape, generator) for spec in specs] for _ in range(count)]


def random_input(dtype: np.dtype[Any] | None, shape: Shape, generator: np.random.Generator) -> Array:
    """Return random values. Integers over 16 bits are usually indexes, so they get only 0 or 1."""
    if dtype is None or dtype.kind in "SO":
        return np.full(shape, b"text")
    if dtype.kind in "fc":
        return np.asarray(generator.uniform(-1, 1, shape), dtype)
    if dtype.kind == "b" or dtype.itemsize > 2:
        return np.asarray(generator.integers(0, 2, shape), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True), dtype)


def random_inputs(subgraph: Subgraph, generator: np.random.Generator) -> list[Array]:
    tensors = [subgraph.tensors[i] for i in subgraph.inputs]
    return [random_input(tensor.dtype, tensor.shape, generator) for tensor in tensors]


def takes_random_inputs(model: Model) -> bool:
    """Return False for a model with a loop, which random inputs might never end."""
    return not any(operator.type.upper() in ("WHILE", "LOOP") for _, operator in model.operators())


def read_arrays(file: Path) -> dict[str, Array]:
    """Return the arrays by name; an .npy is mapped and named by its stem. InputError omits the path."""
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        with loaded:
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except MemoryError as error:
        raise InputError(f"it is damaged or too large ({error}); split it into a folder of files") from error
    except Exception as error:  # numpy, zipfile and each decompressor have errors of their own
        if isinstance(error, OSError) and error.filename:  # it could not be opened
            raise
        raise InputError(
            "not a whole .npy or .npz file of plain numbers; write it with numpy.save"
        ) from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and not f.name.startswith("."))


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error.__cause__


def _joined(parts: Iterable[Sequence[Array]], path: str | os.PathLike[str]) -> list[Array]:
    columns = list(zip(*parts, strict=True))
    try:
        return [np.concatenate(arrays) for arrays in columns]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: its samples differ in shape or type; a batch needs them alike") from error


def _targets_of(arrays: Mapping[str, Array], specs: Sequence[TensorSpec]) -> list[Array]:
    """Pick each output's array. If none has the only output's name, the only integer vector is taken."""
    labels = [array for array in arrays.values() if array.ndim == 1 and array.dtype.kind in "iu"]
    if len(specs) == len(labels) == 1 and specs[0].tensor_name not in arrays:
        arrays = {specs[0].name: labels[0], **arrays}
    targets = []
    for spec in specs:
        array = np.atleast_1d(_pick(arrays, spec, is_only=len(specs) == 1))
        if array.ndim > len(spec.shape):  # each sample has a batch axis of its own
            array = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
        targets.append(array)
    return targets


def _samples_of(
    arrays: Mapping[str, Array], specs: Sequence[TensorSpec], keeps_real_numbers: bool
) -> Iterator[list[Array]]:
    stacks = [_as_stack(_pick(arrays, spec, is_only=len(specs) == 1), spec) for spec in specs]
    if len({len(stack) for stack in stacks}) > 1:
        counts = ", ".join(
            f"{len(stack)} for {spec.name!r}" for spec, stack in zip(specs, stacks, strict=True)
        )
        raise InputError(f"every input needs the same number of samples, but there are {counts}")
    if keeps_real_numbers:
        specs = [
            replace(spec, dtype=np.dtype(np.float32)) if spec.scale and stack.dtype != spec.dtype else spec
            for spec, stack in zip(specs, stacks, strict=True)
        ]
    for sample in zip(*stacks, strict=True):
        yield [_convert(np.asarray(array), spec) for array, spec in zip(sample, specs, strict=True)]


def _pick(arrays: Mapping[str, Array], spec: TensorSpec, *, is_only: bool) -> Array:
    for name in (spec.name, spec.tensor_name):
        if name in arrays:
            return arrays[name]
    if is_only:
        fitting = [a for a in arrays.values() if len(arrays) == 1 or _stacked(a, spec) is not None]
        if len(fitting) == 1:
            return fitting[0]
    held = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in arrays.items())
    raise InputError(f"no array for input {spec.name!r} ({spec}) among {held}; name one so in an .npz")


def _stacked(array: Array, spec: TensorSpec) -> Array | None:
    """View the array as [samples, *input shape], adding missing batch or sample axes, or return None."""
    views = [array, array[:, None], array[None], array[None, None]] if array.ndim else [array[None]]
    return next((view for view in views if spec.fits(view.shape[1:])), None)


def _as_stack(array: Array, spec: TensorSpec) -> Array:
    stack = _stacked(array, spec)
    if stack is None:
        shape = format_shape(array.shape)
        if array.shape[:1] == (0,):
            raise InputError(f"there are no samples for input {spec.name!r}: its array is empty, {shape}")
        raise InputError(f"input {spec.name!r} is {spec}, but its samples, along the first axis, are {shape}")
    return stack


def _convert(array: Array, spec: TensorSpec) -> Array:
    if spec.dtype.kind == "S":
        return spec.check(array)
    if array.dtype.kind not in "biuf" and array.dtype != spec.dtype:
        raise InputError(f"input {spec.name!r} is {spec}, but its samples are {array.dtype.name}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(spec.dtype, order="C")
    if spec.dtype.kind in "biu" and not np.array_equal(converted, array):
        fix = (
            f"; quantize them with scale {spec.scale:g} and zero point {spec.zero_point}"
            if spec.scale
            else ""
        )
        raise InputError(
            f"input {spec.name!r} is {spec}, which cannot hold these {array.dtype.name} values{fix}"
        )
    return converted
