"""Runs a float model and its quantized form on the same inputs, and compares them."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from time import perf_counter_ns

import numpy as np

from instrument import Event, EventType, Observer
from runtime.errors import InputError
from runtime.formats.loading import ModelSource, load_model
from runtime.graph.model import Array, Model, Tensor
from runtime.quantization.errors import QuantizationError
from runtime.quantization.float_graph import uniquely_named
from runtime.quantization.formats import format_of
from runtime.quantization.report import OperatorNoise, OutputNoise, Report
from runtime.session import Session

_SQNR_LIMIT_DB = 200.0
_TAPPED_SAMPLES = 32
_TIMED_ROUNDS = 21


def verify(
    float_model: ModelSource,
    quantized_model: ModelSource,
    samples: Iterable[Sequence[Array]],
    *,
    signature: str | None = None,
) -> Report:
    """Run both models on `samples`, each a list of the float model's inputs, and report how they differ.

    Outputs are compared on every sample, and operators on the first 32. SQNR is limited to ±200 dB.
    """
    original, quantized = load_model(float_model), load_model(quantized_model)
    float_source = format_of(uniquely_named(original)).loadable(float_model)
    quantized_source = format_of(quantized).loadable(quantized_model)
    with (
        _Side(original, float_source, signature) as reference,
        _Side(quantized, quantized_source, signature) as candidate,
    ):
        if reference.shapes() != candidate.shapes():
            raise QuantizationError(
                f"{quantized.name} does not have the inputs and outputs of {original.name}"
            )
        noises = [_Noise() for _ in reference.results]
        first: list[Sequence[Array]] = []
        same: list[float] = []
        compared = skipped = 0
        for sample in samples:
            expected = reference.answer(sample)
            if not all_finite([*sample, *expected]):
                skipped += 1
                continue
            actual = candidate.answer(sample)
            compared += 1
            for noise, wanted, got in zip(noises, expected, actual, strict=True):
                noise.add(wanted, got)
            if _is_classification(sample, expected) and not noises[0].reshaped:
                same.append(float(np.mean(expected[0].argmax(-1) == actual[0].argmax(-1))))
            if len(first) < _TAPPED_SAMPLES:
                first.append(sample)
        if not compared and not skipped:
            raise InputError("there are no samples to verify with; an iterator gives its samples only once")
        if not compared:
            raise InputError("there is no sample free of NaN and infinity to verify with; give other inputs")
        rounds = [(reference.time_ns(first[0]), candidate.time_ns(first[0])) for _ in range(_TIMED_ROUNDS)]
        reshaped = any(noise.reshaped for noise in noises)
        return Report(
            samples=compared,
            skipped_samples=skipped,
            same_answers=statistics.fmean(same) if same and not reshaped else None,
            sqnr_db=-_SQNR_LIMIT_DB if reshaped else min(noise.sqnr_db() for noise in noises),
            float_size_bytes=format_of(original).size_bytes(),
            quantized_size_bytes=format_of(quantized).size_bytes(),
            float_latency_ns=statistics.median(pair[0] for pair in rounds),
            quantized_latency_ns=statistics.median(pair[1] for pair in rounds),
            operators=_operator_noise(reference, candidate, first),
            outputs=tuple(
                OutputNoise(name, noise.sqnr_db() if noise.compared else None, noise.reshaped)
                for name, noise in zip(reference.output_names, noises, strict=True)
            ),
        )


def all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in map(np.asarray, arrays) if array.dtype.kind == "f")


def model_size_bytes(model: ModelSource) -> int:
    """Return a model's size as a Report gives it: as a .tflite file, or as ONNX with its external weights."""
    return format_of(load_model(model)).size_bytes()


def _is_classification(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """An output in the shape of an input is a reconstruction, not a score for each class."""
    shape = outputs[0].shape
    is_table = len(shape) == 2 and shape[0] > 0 and shape[1] > 1
    return len(outputs) == 1 and is_table and shape not in map(np.shape, inputs)


def _operator_noise(
    reference: _Side, candidate: _Side, samples: Sequence[Sequence[Array]]
) -> tuple[OperatorNoise, ...]:
    noises: dict[str, _Noise] = defaultdict(_Noise)
    for sample in samples:
        expected, actual = reference.tensors(sample), candidate.tensors(sample)
        for name in expected.keys() & actual.keys():
            if expected[name].dtype.kind == "f" and expected[name].shape == actual[name].shape:
                noises[name].add(expected[name], actual[name])
    rows, quantizable = [], {op.index for op in format_of(reference.model).quantizable_operators()}
    for subgraph, operator in reference.model.operators():
        names = [subgraph.tensors[i].name for i in operator.outputs]
        if levels_db := [noises[name].sqnr_db() for name in names if name in noises]:
            place = subgraph.index, operator.index, operator.type, names[0]
            rows.append(OperatorNoise(*place, min(levels_db), operator.index in quantizable))
    return tuple(sorted(rows, key=lambda row: row.sqnr_db))


class _Noise:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0
        self.compared = self.reshaped = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.reshaped += 1
            return
        self.compared += 1
        if expected.dtype.kind not in "biuf":
            self._noise += 0 if np.array_equal(expected, actual) else math.inf
            return
        signal = expected.astype(np.float64)
        self._signal += float(np.square(signal).sum())
        self._noise += float(np.square(signal - actual).sum())

    def sqnr_db(self) -> float:
        if self._noise == 0:
            return _SQNR_LIMIT_DB
        ratio = self._signal / self._noise
        level_db = 10 * math.log10(ratio) if ratio > 0 else -math.inf
        return max(-_SQNR_LIMIT_DB, min(_SQNR_LIMIT_DB, level_db))


class _TensorCopier(Observer):
    mask = EventType.TENSOR_EVENT

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def on_tensor(self, event: Event) -> None:
        self.arrays[event.tag] = np.array(event.data)


class _Side:
    """One of the two models, taking and giving real numbers however it stores them."""

    def __init__(self, model: Model, source: ModelSource, signature: str | None) -> None:
        self.model = uniquely_named(model)
        self._session, self._signature = Session(source), signature
        self._entry = self._session.signature(signature)
        self._by_name = {tensor.name: tensor for graph in self.model.subgraphs for tensor in graph.tensors}
        self.results = [self._by_name.get(spec.tensor_name) for spec in self._entry.outputs]
        self.output_names = [spec.name for spec in self._entry.outputs]

    def __enter__(self) -> _Side:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._session.close()

    def shapes(self) -> list[list[object]]:
        return [[spec.shape for spec in side] for side in (self._entry.inputs, self._entry.outputs)]

    def answer(self, sample: Sequence[Array]) -> list[Array]:
        outputs = self._session.run(*self._stored(sample), signature=self._signature)
        return list(map(_real, outputs, self.results))

    def time_ns(self, sample: Sequence[Array]) -> int:
        inputs = self._stored(sample)
        start_ns = perf_counter_ns()
        self._session.run(*inputs, signature=self._signature)
        return perf_counter_ns() - start_ns

    def tensors(self, sample: Sequence[Array]) -> dict[str, Array]:
        """Return a run's tensors by name. There are none if the model cannot be tapped."""
        copier = _TensorCopier()
        with self._session.attach(copier):
            self.answer(sample)
        return {name: _real(array, self._by_name.get(name)) for name, array in copier.arrays.items()}

    def _stored(self, sample: Sequence[Array]) -> list[Array]:
        stored = list(sample)
        for position, (spec, array) in enumerate(zip(self._entry.inputs, sample, strict=False)):
            if spec.scale and spec.dtype.kind in "iu":
                limits = np.iinfo(spec.dtype)
                steps = np.round(array / spec.scale) + (spec.zero_point or 0)
                stored[position] = np.clip(steps, limits.min, limits.max).astype(spec.dtype)
        return stored


def _real(array: Array, tensor: Tensor | None) -> Array:
    quantization = tensor.quantization if tensor else None
    if quantization is None or quantization.scale.size != 1 or array.dtype.kind not in "iu":
        return array
    real: Array = (array.astype(np.float32) - quantization.zero_point.sum()) * quantization.scale.item()
    return real
