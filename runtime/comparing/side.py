"""One of two compared models, and the samples that suit both. A side takes and gives real numbers."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from instrument import Event, EventType, Observer
from runtime.comparing.answers import Noise
from runtime.comparing.steps import Step, Trace, level_db, steps_of_graph
from runtime.engines.base import GraphEngine
from runtime.engines.onnxruntime.plans import float_tensors
from runtime.engines.torch.calls import as_array
from runtime.errors import InferenceError, InputError, ModelError, PlanError
from runtime.inputs.labels import folder_labels, read_targets
from runtime.inputs.samples import read_samples
from runtime.inputs.signature import TensorSpec, format_specs
from runtime.model.graph import Array, OnnxModel
from runtime.session import Session, served_model

Sample = Sequence[Array]
Inputs = str | os.PathLike[str] | Iterable[Sequence[Any] | Mapping[str, Any]]
Labels = str | os.PathLike[str] | ArrayLike

_RELATED_DB = 10
_QUANTIZES = re.compile("Quantize|^QLinear|Integer$|NBits$")


class Side:
    is_module = is_training = is_quantized = False
    _input_axes: Mapping[int, tuple[int, ...]] = {}
    """How to transpose the inputs that the leading side takes in another layout."""

    def __init__(self, session: Session, signature: str | None) -> None:
        self._session, self._signature = session, signature
        self.notes: list[str] = []
        entry = session.signature(signature)
        self.inputs, self.outputs, self._subgraph = entry.inputs, entry.outputs, entry.subgraph
        self._input_order, self._output_order = (list(range(len(s))) for s in (self.inputs, self.outputs))
        engines = served_model(session).current().package.engines
        self.name = "+".join(description.name for description in session.describe())
        self.models = [engine.model for engine in engines if isinstance(engine, GraphEngine)]
        tensors = [tensor for model in self.models for graph in model.subgraphs for tensor in graph.tensors]
        uses = Counter(tensor.name for tensor in tensors)
        self.has_halves = any(tensor.element_type in ("float16", "bfloat16") for tensor in tensors)
        self.is_quantized = any(tensor.is_quantized for tensor in tensors) or any(
            _QUANTIZES.search(operator.type) for model in self.models for _, operator in model.operators()
        )
        self._specs = {t.name: TensorSpec.of(t, t.name) for t in tensors if uses[t.name] == 1}

    def names(self) -> tuple[list[str], list[str]]:
        """Return those of the outputs and those of the inputs, as Closeness takes them."""
        return [spec.name for spec in self.outputs], [spec.name for spec in self.inputs]

    def order_inputs_like(self, other: Side) -> None:
        """Take the other's order of inputs, if the two have the same names."""
        names, by_name = other.names()[1], {spec.name: spec for spec in self.inputs}
        if sorted(names) == sorted(by_name) and len(by_name) == len(self.inputs):
            self._input_order = [names.index(spec.name) for spec in self.inputs]
            self.inputs = tuple(by_name[name] for name in names)

    def follow_inputs(self, other: Side) -> None:
        """Take the other's samples: with their channels at the other end, and with inputs that this lacks."""
        specs, self._input_axes = list(self.inputs), {}
        if other.is_module and len(specs) < len(other.inputs):
            names = other.names()[1]
            if {spec.name for spec in specs} <= set(names):
                self._input_order = [names.index(spec.name) for spec in specs]
            own = dict(zip(self._input_order, specs, strict=True))
            specs = [own.get(at, spec) for at, spec in enumerate(other.inputs)]
        for at, (mine, theirs) in enumerate(zip(specs, other.inputs, strict=False)):
            for axes in () if _agree(mine, theirs) else _channel_moves(len(mine.shape)):
                if _agree(moved := moved_channels(mine, axes), theirs):
                    specs[at], self._input_axes[at] = moved, tuple(np.argsort(axes))
        self.inputs = tuple(specs)

    def keep_outputs(self, positions: Sequence[int]) -> None:
        self.outputs = tuple(self.outputs[at] for at in positions)
        self._output_order = [self._output_order[at] for at in positions]

    def shapes(self) -> list[list[object]]:
        return [[spec.shape for spec in specs] for specs in (self.inputs, self.outputs)]

    def stored(self, sample: Sample) -> list[Array]:
        """Return a sample of real numbers as the model takes it."""
        if len(sample) != len(self.inputs):
            return list(sample)  # the session says what is wrong
        sample = list(sample)
        for at, axes in self._input_axes.items():
            sample[at] = np.ascontiguousarray(sample[at].transpose(axes))
        return [_as_stored(sample[i], self.inputs[i]) for i in self._input_order]

    def clips(self, sample: Sample) -> bool:
        """Return whether a quantized input is too narrow for some value, by more than a step."""
        return any(
            (np.abs(spec.as_real(spec.quantized(array)) - array) > spec.scale).any()
            for array, spec in zip(sample, self.inputs, strict=True)
            if spec.scale and spec.is_quantized
        )

    def answer(self, sample: Sample) -> list[Array]:
        outputs = self._run(self.stored(sample))
        return [spec.as_real(outputs[i]) for i, spec in zip(self._output_order, self.outputs, strict=True)]

    def _run(self, stored: Sample) -> list[Array]:
        return self._session.run(*stored, signature=self._signature)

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
            name: self._specs[name].as_real(a) for name, a in copier.arrays.items() if name in self._specs
        }

    def trace(self, sample: Sample, *, is_fused: bool = False) -> Trace:
        """Return a run's steps, with every tensor if that can be had, or with those that survive fusion."""
        model, arrays = self.models[0] if len(self.models) == 1 else None, {}
        # To show every tensor of a quantized file would change its arithmetic.
        if isinstance(model, OnnxModel) and not self.is_quantized:
            with suppress(PlanError, ModelError):
                arrays = float_tensors(self._session.config, model, self.stored(sample), is_fused=is_fused)
        arrays = arrays or self.tensors(sample)
        steps = steps_of_graph(model, model.subgraphs[self._subgraph], arrays) if model else {}
        for spec, answer in zip(self.outputs, self.answer(sample), strict=True):
            step = steps.setdefault(spec.tensor_name, Step(spec.name, "", "output"))
            step.values = answer if step.values is None else step.values
        return Trace(list(steps.values()), [steps[spec.tensor_name] for spec in self.outputs])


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
    """Make B take its inputs in A's order, or refuse models that share no input."""
    b.order_inputs_like(a)
    follower, leader = (a, b) if b.is_module and len(b.inputs) > len(a.inputs) else (b, a)
    follower.follow_inputs(leader)
    if len(a.inputs) != len(b.inputs) or not all(map(_agree, a.inputs, b.inputs)):
        raise InputError(
            f"the models need the same inputs, but {a.name} takes {format_specs(a.inputs)} "
            f"and {b.name} takes {format_specs(b.inputs)}"
        )


def pair_outputs(a: Side, b: Side, sample: Sample) -> None:
    """Pair outputs by name, others by their values on one sample, and the rest by position.

    An export may leave out some outputs of its module, or add others.
    """
    for side in (a, b):
        if side.is_module:
            side.answer(sample)  # which tells it its outputs
    ours, theirs = a.names()[0], b.names()[0]
    if ours == theirs or (len(ours) != len(theirs) and not (a.is_module or b.is_module)):
        return
    pairs = {ours.index(name): theirs.index(name) for name in ours if name in theirs}
    count = min(len(ours), len(theirs))
    if len(pairs) < count and max(len(ours), len(theirs)) > 1:
        levels = {}
        with suppress(InputError, InferenceError):  # the comparison itself will meet that
            for (i, x), (j, y) in itertools.product(enumerate(a.answer(sample)), enumerate(b.answer(sample))):
                if x.dtype.kind in "biuf" and y.dtype.kind in "biuf" and x.shape == aligned(x, y).shape:
                    levels[i, j] = level_db(x, aligned(x, y))
        least_db = _RELATED_DB if len(ours) == len(theirs) else -math.inf  # below which the position decides
        for i, j in sorted(levels, key=lambda pair: (-max(levels[pair], least_db), pair[0] != pair[1])):
            if i not in pairs and j not in pairs.values():
                pairs[i] = j
    left = (
        [i for i in range(len(ours)) if i not in pairs],
        [j for j in range(len(theirs)) if j not in pairs.values()],
    )
    pairs = dict(sorted([*pairs.items(), *zip(*left, strict=False)]))
    if len(ours) != len(theirs) or any(i != j and ours[i] != theirs[j] for i, j in pairs.items()):
        listed = ", ".join(f"{ours[i]!r} with {theirs[j]!r}" for i, j in pairs.items())
        b.notes.append(f"The outputs differ in order or number. These are compared: {listed}.")
    a.keep_outputs(list(pairs))
    b.keep_outputs(list(pairs.values()))


def aligned(expected: Array, actual: Array) -> Array:
    """Return an output in the other's shape, if they differ only in axes of 1 or in the channels' place."""
    if actual.shape == expected.shape or actual.squeeze().shape == expected.squeeze().shape:
        return actual.reshape(expected.shape)
    moved = map(actual.transpose, _channel_moves(actual.ndim))
    return next((view for view in moved if view.shape == expected.shape), actual)


def moved_channels(spec: TensorSpec, axes: Sequence[int]) -> TensorSpec:
    shape, sizes = (tuple(own[axis] for axis in axes) for own in (spec.shape, spec.shape_signature))
    return replace(spec, shape=shape, shape_signature=sizes)


def _channel_moves(rank: int) -> list[tuple[int, ...]]:
    """Return the transpositions from NCHW to NHWC and back, and their like in other ranks."""
    return [(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))] if rank > 2 else []


def real_samples(inputs: Inputs, a: Side, b: Side) -> Iterator[list[Array]]:
    """Yield each sample as real numbers. Integers of a quantized input's own type are taken as stored."""
    specs = [_shared(mine, theirs) for mine, theirs in zip(a.inputs, b.inputs, strict=True)]
    if isinstance(inputs, str | os.PathLike):
        inputs = read_samples(inputs, specs, keeps_real_numbers=True)
    for sample in inputs:
        if isinstance(sample, Mapping):
            names = [
                own.name if own.name in sample else other.name
                for own, other in zip(a.inputs, b.inputs, strict=True)
            ]
            sample = [sample[name] for name in names if name in sample]
        elif hasattr(sample, "shape"):
            sample = [sample] if specs and specs[0].has_rank and specs[0].fits(tuple(sample.shape)) else []
        if len(sample) != len(specs):
            raise InputError(
                f"each sample must be a list or dict with an array for each of {format_specs(specs)}"
            )
        arrays = [as_array(x) if hasattr(x, "requires_grad") else np.asarray(x) for x in sample]
        yield [_real(x, mine, spec) for x, mine, spec in zip(arrays, a.inputs, specs, strict=True)]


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


def _as_stored(array: Array, spec: TensorSpec) -> Array:
    if spec.is_quantized:
        return spec.quantized(array)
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
    storing = next((spec for spec in specs if spec.is_quantized and spec.dtype == array.dtype), None)
    return storing.as_real(array) if storing else array


def _agree(a: TensorSpec, b: TensorSpec) -> bool:
    sizes = zip(a.shape_signature, b.shape_signature, strict=False)
    fits = len(a.shape) == len(b.shape) and all(-1 in pair or pair[0] == pair[1] for pair in sizes)
    kinds = {"f" if spec.is_quantized else spec.dtype.kind for spec in (a, b)}
    return len(kinds) == 1 and (fits or not (a.has_rank and b.has_rank))


def _shared(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """Describe what both inputs take: floats if either does, in the sizes that either has fixed."""
    spec = replace(b if a.is_quantized and not b.is_quantized else a, name=a.name, tensor_name=b.name)
    if a.has_rank and b.has_rank:
        return replace(spec, shape_signature=tuple(map(max, a.shape_signature, b.shape_signature)))
    return spec
