"""One of two compared models, and the samples that suit both. A side takes and gives real numbers."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter_ns

import numpy as np
from numpy.typing import ArrayLike

from instrument import Event, EventType, Observer
from runtime.comparing.answers import Noise
from runtime.engines.base import GraphEngine
from runtime.errors import InputError
from runtime.inputs.labels import folder_labels, read_targets
from runtime.inputs.samples import read_samples
from runtime.inputs.signature import TensorSpec, format_specs
from runtime.model.graph import Array
from runtime.session import Session, served_model

Sample = Sequence[Array]


Inputs = str | os.PathLike[str] | Iterable[Sample]
Labels = str | os.PathLike[str] | ArrayLike


class Side:
    def __init__(self, session: Session, signature: str | None) -> None:
        self._session, self._signature = session, signature
        entry = session.signature(signature)
        self.inputs, self.outputs = entry.inputs, entry.outputs
        self._input_order, self._output_order = (list(range(len(s))) for s in (self.inputs, self.outputs))
        engines = served_model(session).current().package.engines
        self.name = "+".join(description.name for description in session.describe())
        self.models = [engine.model for engine in engines if isinstance(engine, GraphEngine)]
        tensors = [tensor for model in self.models for graph in model.subgraphs for tensor in graph.tensors]
        uses = Counter(tensor.name for tensor in tensors)
        self._specs = {t.name: TensorSpec.of(t, t.name) for t in tensors if uses[t.name] == 1}

    def follow(self, other: Side) -> None:
        """Take the other's order of inputs, and of outputs, wherever the two have the same names."""
        self.inputs, self._input_order = _in_order_of(other.inputs, self.inputs)
        self.outputs, order = _in_order_of(other.outputs, self.outputs)
        self._output_order = np.argsort(order).tolist()

    def names(self) -> tuple[list[str], list[str]]:
        """Return those of the outputs and those of the inputs, as Closeness takes them."""
        return [spec.name for spec in self.outputs], [spec.name for spec in self.inputs]

    def shapes(self) -> list[list[object]]:
        return [[spec.shape for spec in specs] for specs in (self.inputs, self.outputs)]

    def stored(self, sample: Sample) -> list[Array]:
        """Return a sample of real numbers as the model takes it."""
        if len(sample) != len(self.inputs):
            return list(sample)  # the session says what is wrong
        return [_as_stored(sample[i], self.inputs[i]) for i in self._input_order]

    def clips(self, sample: Sample) -> bool:
        """Return whether a quantized input is too narrow for some value, by more than a step."""
        return any(
            (np.abs(_as_real(_as_stored(array, spec), spec) - array) > spec.scale).any()
            for array, spec in zip(sample, self.inputs, strict=True)
            if spec.scale and _is_quantized(spec)
        )

    def answer(self, sample: Sample) -> list[Array]:
        outputs = self._session.run(*self.stored(sample), signature=self._signature)
        return [_as_real(outputs[i], spec) for i, spec in zip(self._output_order, self.outputs, strict=True)]

    def time_ns(self, stored: Sample) -> int:
        start_ns = perf_counter_ns()
        self._session.run(*stored, signature=self._signature)
        return perf_counter_ns() - start_ns

    def tensors(self, sample: Sample) -> dict[str, Array]:
        """Return a run's tensors that have a name of their own, or none if the model cannot be tapped."""
        copier = _TensorCopier()
        with self._session.attach(copier):
            self.answer(sample)
        found = {name: a for name, a in copier.converted.items() if name in self._specs}
        return found | {
            name: _as_real(a, self._specs[name]) for name, a in copier.arrays.items() if name in self._specs
        }


def tensor_noises(reference: Side, candidate: Side, samples: Sequence[Sample]) -> dict[str, Noise]:
    """Return the error of each tensor of real numbers that has the same name and shape in both models."""
    noises: dict[str, Noise] = defaultdict(Noise)
    for sample in samples:
        expected, actual = reference.tensors(sample), candidate.tensors(sample)
        for name in expected.keys() & actual.keys():
            if expected[name].dtype.kind == "f" and expected[name].shape == actual[name].shape:
                noises[name].add(expected[name], actual[name])
    return dict(noises)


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


def class_numbers(labels: Labels | None, inputs: Inputs, side: Side) -> Array | None:
    """Return one class number for each row of scores. Labels may also be rows of scores, or one-hot.

    Without labels, the inputs' sub-folders are the classes, if they can be.
    """
    files = inputs if isinstance(inputs, str | os.PathLike) else None
    if labels is None:
        return None if files is None else folder_labels(files, side.outputs, side.inputs)
    if isinstance(labels, str | os.PathLike):
        labels = read_targets(labels, side.outputs[:1], files, side.inputs)[0]
    array = np.asarray(labels)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the labels are {array.dtype.name}; give class numbers, counted from 0")
    numbers: Array = array.argmax(-1) if array.ndim > 1 and array.shape[-1] > 1 else array
    return numbers.ravel()


def _is_quantized(spec: TensorSpec) -> bool:
    return bool(spec.scale) and spec.dtype.kind in "iu"


def _as_real(array: Array, spec: TensorSpec) -> Array:
    if not spec.scale or array.dtype.kind not in "iu":
        return array
    return ((array.astype(np.float64) - (spec.zero_point or 0)) * spec.scale).astype(np.float32)


def _in_order_of(
    leading: Sequence[TensorSpec], specs: Sequence[TensorSpec]
) -> tuple[tuple[TensorSpec, ...], list[int]]:
    """Return `specs` in the order of `leading`, and the new position of each."""
    names, by_name = [spec.name for spec in leading], {spec.name: spec for spec in specs}
    if sorted(names) != sorted(by_name) or len(by_name) != len(specs):
        return tuple(specs), list(range(len(specs)))
    return tuple(by_name[name] for name in names), [names.index(spec.name) for spec in specs]


def _as_stored(array: Array, spec: TensorSpec) -> Array:
    if spec.scale and _is_quantized(spec):
        limits = np.iinfo(spec.dtype)
        steps = np.round(np.asarray(array) / spec.scale) + (spec.zero_point or 0)
        stored: Array = np.clip(steps, limits.min, limits.max).astype(spec.dtype)
        return stored
    if isinstance(array, np.ndarray) and array.dtype.kind == spec.dtype.kind and spec.dtype.kind in "fi":
        return array.astype(spec.dtype, copy=False)  # one export takes int64 ids and the other int32
    return array


class _TensorCopier(Observer):
    mask = EventType.TENSOR_EVENT

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.converted: dict[str, Array] = {}
        """The real values of quantized tensors, by the names of the float tensors that they stand for."""

    def on_tensor(self, event: Event) -> None:
        self.arrays[event.tag] = values = np.array(event.data)
        if (info := event.tensor) and info.scale is not None and info.stands_for:
            real = (values.astype(np.float32) - info.zero_point) * np.float32(info.scale)
            self.converted.update(dict.fromkeys(info.stands_for, real))


def _real(array: Array, *specs: TensorSpec) -> Array:
    """Return an input as real numbers, by the first of `specs` that stores it."""
    storing = next((spec for spec in specs if _is_quantized(spec) and spec.dtype == array.dtype), None)
    return _as_real(array, storing) if storing else array


def _agree(a: TensorSpec, b: TensorSpec) -> bool:
    sizes = zip(a.shape_signature, b.shape_signature, strict=False)
    fits = len(a.shape) == len(b.shape) and all(-1 in pair or pair[0] == pair[1] for pair in sizes)
    kinds = {"f" if _is_quantized(spec) else spec.dtype.kind for spec in (a, b)}
    return len(kinds) == 1 and (fits or not (a.has_rank and b.has_rank))


def _shared(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """Describe what both inputs take: floats if either does, in the sizes that either has fixed."""
    spec = replace(b if _is_quantized(a) and not _is_quantized(b) else a, name=a.name, tensor_name=b.name)
    if a.has_rank and b.has_rank:
        return replace(spec, shape_signature=tuple(map(max, a.shape_signature, b.shape_signature)))
    return spec
