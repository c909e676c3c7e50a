"""Samples of a model's inputs: read from arrays, photos and sounds, or made at random."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.inputs.files import PHOTOS, SOUNDS, InputFiles, naming
from runtime.inputs.media import (
    ASK_FOR_PIXELS,
    Picture,
    count_windows,
    laid_out,
    read_photo,
    read_sound,
    scaled,
)
from runtime.inputs.signature import TensorSpec, format_shape, format_specs
from runtime.model.graph import Array, Model, Shape, Subgraph
from sinks.files import StrPath

_SAMPLES_PER_REPORT = 32


def read_samples(
    path: StrPath, specs: Sequence[TensorSpec], *, keeps_real_numbers: bool = False, mixed: bool = False
) -> Sequence[list[Array]]:
    """Return the samples in a file or a folder, each a list with an array for each of a model's inputs.

    `path` may be an `InputFiles`. A sample is read only when it is asked for, so memory stays flat. Files
    come in the order of their numbers; with `mixed`, sub-folders take turns, so that the first samples have
    every class. With `keeps_real_numbers`, values for a quantized input that are not of its type are given
    as float32.
    """
    return StoredSamples(path, specs, keeps_real_numbers, mixed)


class StoredSamples(Sequence[list[Array]]):
    """The samples in some files. Only the file that was last read is held."""

    def __init__(
        self,
        path: StrPath,
        specs: Sequence[TensorSpec],
        keeps_real_numbers: bool = False,
        mixed: bool = False,
    ) -> None:
        self.source = InputFiles.of(path)
        self.files = self.source.files(mixed=mixed)
        if not self.files:
            raise InputError(f"{path} holds no samples; give photos, WAV or FLAC files, a .npy or an .npz")
        self._specs, self._keeps_real_numbers = specs, keeps_real_numbers
        self._held: dict[Path, list[Array]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}

    @cached_property
    def counts(self) -> list[int]:
        """How many samples each file gives."""
        return list(map(self._count, self.files))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        at = bisect.bisect_right(self._starts, position) - 1
        with naming(self.files[at]):
            return self._sample(self.files[at], position - self._starts[at])

    def __iter__(self) -> Iterator[list[Array]]:
        is_empty = True
        for file in self.files:
            with naming(file):
                for position in range(self._length(file)):
                    is_empty = False
                    yield self._sample(file, position)
        if is_empty:
            raise InputError(
                f"{self.source} holds no samples: the first axis, along which they lie, has length 0"
            )

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.counts)]

    @cached_property
    def _first_sound(self) -> Path:
        return next(file for file in self.files if file.suffix.lower() in SOUNDS)

    def _only_spec(self) -> TensorSpec:
        if len(self._specs) != 1:
            raise InputError(
                "a photo or a sound fills one input, but the model takes"
                f" {format_specs(self._specs) or 'none'}; give an .npz with an array for each"
            )
        return self._specs[0]

    def _count(self, file: Path) -> int:
        with naming(file):
            if file.suffix.lower() in SOUNDS:
                return count_windows(file, self._only_spec(), self.source, self._first_sound)
            return 1 if file.suffix.lower() in PHOTOS else self._length(file)

    def _length(self, file: Path) -> int:
        return min(map(len, self._stacks(file)), default=0)

    def _stacks(self, file: Path) -> list[Array]:
        """Return an array for each input, with the file's samples along the first axis."""
        if file not in self._held:
            self._held.clear()
            if file.suffix.lower() in PHOTOS:
                self._held[file] = [read_photo(file, self._only_spec())[None]]
            elif file.suffix.lower() in SOUNDS:
                self._held[file] = [read_sound(file, self._only_spec(), self.source, self._first_sound)]
            else:
                self._held[file] = _stacks_of(read_arrays(file), self._specs, bool(self.source.pixels))
        return self._held[file]

    def _sample(self, file: Path, position: int) -> list[Array]:
        pairs = zip(self._stacks(file), self._specs, strict=True)
        return [self._input(np.asarray(stack[position]), spec, file.suffix.lower()) for stack, spec in pairs]

    def _input(self, array: Array, spec: TensorSpec, suffix: str) -> Array:
        """Scale what has a scale, and convert the values to the input's type."""
        given, is_main = array, len(self._specs) == 1 or Picture.of(spec) is not None
        if array.dtype == np.uint8 and is_main and spec.dtype.kind in "fiu":
            given = array if spec.fits(array.shape) else laid_out(array, spec)
            array = scaled(given, spec, self.source, is_photo=suffix in PHOTOS)
        elif is_main and self.source.pixels not in (None, "0..255"):
            self.source.warn(
                f"--pixels scales only photos and uint8 arrays; {array.dtype} values go in as they are"
            )
        if array is given and array.dtype in (np.uint8, np.int16) and spec.dtype.kind == "f":
            self._doubt_raw_values(array, spec, takes_pixels=is_main)
        if spec.scale and array.dtype != spec.dtype:
            if self._keeps_real_numbers:
                spec = replace(spec, dtype=np.dtype(np.float32))
            elif spec.is_quantized and (array is not given or suffix in SOUNDS):
                array = spec.quantized(array)
        return _convert(array, spec)

    def _doubt_raw_values(self, array: Array, spec: TensorSpec, *, takes_pixels: bool) -> None:
        """Refuse bytes or PCM for a float input, or only warn where the model has been looked into."""
        if array.max(initial=0) <= 1:  # a mask has no scale
            return
        fix = f"save them as {spec.dtype} in the model's scale"
        if takes_pixels:
            fix = f"{ASK_FOR_PIXELS if array.dtype == np.uint8 else 'give WAV files'}, or {fix}"
        doubt = f"the samples are {array.dtype} and input {spec.name!r} is {spec.dtype}"
        if spec.metadata.hides_scale:
            raise InputError(f"{doubt}, and the model does not state whether it takes them unscaled; {fix}")
        self.source.warn(f"{doubt}, so they go in unscaled; if the model takes another scale, {fix}")


def read_batch(
    path: StrPath, specs: Sequence[TensorSpec], progress: Callable[[int, int, str], None]
) -> list[Array]:
    """Return one array for each input, with all its samples joined along the batch axis."""
    samples = read_samples(path, specs)
    held: list[list[Array]] = []
    for sample in samples:
        if len(held) % _SAMPLES_PER_REPORT == 0:
            progress(len(held), len(samples), "Reading the samples")
        held.append(sample)
    return joined(held, path)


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


def joined(parts: Iterable[Sequence[Array]], path: StrPath) -> list[Array]:
    columns = list(zip(*parts, strict=True))
    try:
        return [np.concatenate(arrays) for arrays in columns]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: its samples differ in shape or type; a batch needs them alike") from error


def _stacks_of(arrays: Mapping[str, Array], specs: Sequence[TensorSpec], has_pixels: bool) -> list[Array]:
    """With `has_pixels`, bytes of [photos, height, width, channels] need not have the input's shape."""
    is_only = len(specs) == 1
    if has_pixels and is_only and all(_stacked(array, specs[0]) is None for array in arrays.values()):
        photos = [
            a for a in arrays.values() if a.dtype == np.uint8 and a.shape[3:] in ((1,), (3,)) and a.size
        ]
        if len(photos) == 1:
            return photos
    stacks = [_as_stack(pick(arrays, spec, is_only=is_only), spec) for spec in specs]
    if len({len(stack) for stack in stacks}) > 1:
        counts = ", ".join(
            f"{len(stack)} for {spec.name!r}" for spec, stack in zip(specs, stacks, strict=True)
        )
        raise InputError(f"every input needs the same number of samples, but there are {counts}")
    return stacks


def pick(arrays: Mapping[str, Array], spec: TensorSpec, *, is_only: bool) -> Array:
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
