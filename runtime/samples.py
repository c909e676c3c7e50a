"""Reads a model's inputs from .npy and .npz files, with samples along the first axis."""

from __future__ import annotations

import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.graph.model import Array
from runtime.graph.random_inputs import random_input
from runtime.signature import TensorSpec, format_shape

_SUFFIXES = (".npy", ".npz")
_HEADER_ERRORS = (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError)
_DAMAGE_ERRORS = (*_HEADER_ERRORS, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_samples(path: str | os.PathLike[str], specs: Sequence[TensorSpec]) -> Iterator[list[Array]]:
    """One list of arrays for each sample in a file, or in a folder's files in name order.

    An .npz names its arrays after the model's inputs; for a model with one input, the one array that
    fits is taken. Values are converted to the input's type if it can hold them, and never rescaled.
    """
    path = Path(path)
    is_empty = True
    for file in _files(path):
        try:
            for sample in _samples_of(_load(file), specs):
                is_empty = False
                yield sample
        except InputError as error:
            raise InputError(f"{file}: {error}") from error.__cause__
    if is_empty:
        raise InputError(f"{path} holds no samples; give a .npy, an .npz or a folder of them")


def read_targets(path: str | os.PathLike[str], specs: Sequence[TensorSpec]) -> list[Array]:
    """For each output, all its expected values or class numbers, along the first axis."""
    parts = []
    for file in _files(Path(path)):
        arrays = _load(file)
        if (
            len(specs) == 1
            and len(labels := [a for a in arrays.values() if a.ndim == 1 and a.dtype.kind in "iu"]) == 1
        ):
            arrays.setdefault(specs[0].name, labels[0])
        picked = [np.atleast_1d(_pick(arrays, spec, is_only=len(specs) == 1)) for spec in specs]
        parts.append(
            [a[:, 0] if a.ndim > len(spec.shape) else a for a, spec in zip(picked, specs, strict=True)]
        )
    if not parts:
        raise InputError(f"{path} holds no targets; give a .npy, an .npz or a folder of them")
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def random_samples(specs: Sequence[TensorSpec], count: int) -> list[list[Array]]:
    generator = np.random.default_rng(0)
    return [[random_input(spec.dtype, spec.shape, generator) for spec in specs] for _ in range(count)]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and not f.name.startswith("."))


def _load(file: Path) -> dict[str, Array]:
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {file.stem: loaded}
        with loaded:
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except MemoryError as error:
        raise InputError(f"it is damaged or too large ({error}); split it into a folder of files") from error
    except _DAMAGE_ERRORS as error:
        raise InputError(
            "not a whole .npy or .npz file of plain numbers; write it with numpy.save"
        ) from error


def _samples_of(arrays: Mapping[str, Array], specs: Sequence[TensorSpec]) -> Iterator[list[Array]]:
    stacks = [_as_stack(_pick(arrays, spec, is_only=len(specs) == 1), spec) for spec in specs]
    if len({len(stack) for stack in stacks}) > 1:
        counts = ", ".join(
            f"{len(stack)} for {spec.name!r}" for spec, stack in zip(specs, stacks, strict=True)
        )
        raise InputError(f"every input needs the same number of samples, but there are {counts}")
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
    """The array as [samples, *input shape]. It may lack the batch axis, the samples axis, or both."""
    views = [array, array[:, None], array[None], array[None, None]] if array.ndim else [array[None]]
    return next((view for view in views if spec.fits(view.shape[1:])), None)


def _as_stack(array: Array, spec: TensorSpec) -> Array:
    stack = _stacked(array, spec)
    if stack is None:
        shape = format_shape(array.shape)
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
