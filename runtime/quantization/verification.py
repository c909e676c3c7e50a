"""Runs a float model and its quantized form on the same inputs, and compares them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from runtime.comparing.agreement import Agreement
from runtime.comparing.noise import SQNR_LIMIT_DB, Noise, all_finite
from runtime.comparing.side import TAPPED_SAMPLES, Side, tensor_noises
from runtime.errors import InputError
from runtime.model.graph import Array, Model
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.errors import QuantizationError
from runtime.quantization.float_graph import uniquely_named
from runtime.quantization.formats import format_of
from runtime.quantization.report import OperatorDamage, OperatorNoise, OutputNoise, Report
from runtime.session import Session

_TIMED_ROUNDS = 21


def verify(
    float_model: ModelSource,
    quantized_model: ModelSource,
    samples: Iterable[Sequence[Array]],
    *,
    signature: str | None = None,
    damage: Sequence[OperatorDamage] = (),
) -> Report:
    """Run both models on `samples`, each a list of the float model's inputs, and report how they differ.

    Outputs are compared on every sample, and operators on the first 32. SQNR is limited to ±200 dB.
    Two files do not tell what each operator does alone, so `damage` takes that from a Tuning.
    """
    original, quantized = load_model(float_model), load_model(quantized_model)
    float_source = format_of(uniquely_named(original)).loadable(float_model)
    quantized_source = format_of(quantized).loadable(quantized_model)
    with Session(float_source) as float_session, Session(quantized_source) as quantized_session:
        reference, candidate = Side(float_session, signature), Side(quantized_session, signature)
        if reference.shapes() != candidate.shapes():
            raise QuantizationError(
                f"{quantized.name} does not have the inputs and outputs of {original.name}"
            )
        noises = [Noise() for _ in reference.outputs]
        first: list[Sequence[Array]] = []
        agreement = Agreement([spec.name for spec in reference.outputs])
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
            agreement.add(sample, expected, actual)
            if len(first) < TAPPED_SAMPLES:
                first.append(sample)
        if not compared and not skipped:
            raise InputError("there are no samples to verify with; an iterator gives its samples only once")
        if not compared:
            raise InputError("there is no sample free of NaN and infinity to verify with; give other inputs")
        timed = [(side, side.stored(first[0])) for side in (reference, candidate)]
        rounds = [[side.time_ns(inputs) for side, inputs in timed] for _ in range(_TIMED_ROUNDS)]
        reshaped = any(noise.reshaped for noise in noises)
        return Report(
            samples=compared,
            skipped_samples=skipped,
            same_answers=None if reshaped else agreement.share(),
            answer_kind=None if reshaped else agreement.kind(),
            damage=tuple(damage),
            sqnr_db=-SQNR_LIMIT_DB if reshaped else min(noise.sqnr_db() for noise in noises),
            float_size_bytes=format_of(original).size_bytes(),
            quantized_size_bytes=format_of(quantized).size_bytes(),
            float_latency_ns=statistics.median(pair[0] for pair in rounds),
            quantized_latency_ns=statistics.median(pair[1] for pair in rounds),
            operators=_operator_noise(uniquely_named(original), reference, candidate, first),
            outputs=tuple(
                OutputNoise(spec.name, noise.sqnr_db() if noise.compared else None, noise.reshaped)
                for spec, noise in zip(reference.outputs, noises, strict=True)
            ),
        )


def model_size_bytes(model: ModelSource) -> int:
    """Return a model's size as a Report gives it: as a .tflite file, or as ONNX with its external weights."""
    return format_of(load_model(model)).size_bytes()


def _operator_noise(
    model: Model, reference: Side, candidate: Side, samples: Sequence[Sequence[Array]]
) -> tuple[OperatorNoise, ...]:
    quantizable = {op.index for op in format_of(model).quantizable_operators()}
    noises = tensor_noises(reference, candidate, samples)
    rows = []
    for subgraph, operator in model.operators():
        names = [subgraph.tensors[i].name for i in operator.outputs]
        if levels_db := [noises[name].sqnr_db() for name in names if name in noises]:
            place = subgraph.index, operator.index, operator.type, names[0]
            rows.append(OperatorNoise(*place, min(levels_db), operator.index in quantizable))
    return tuple(sorted(rows, key=lambda row: row.sqnr_db))
