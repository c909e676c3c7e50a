"""Runs a float model and its quantized form on the same inputs, and reports how they differ."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from runtime.comparing.answers import Closeness
from runtime.comparing.side import Side, tensor_noises
from runtime.engines.answers import are_finite
from runtime.errors import InputError
from runtime.model.graph import Array, Model
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import QuantizationError, uniquely_named
from runtime.session import Session

_TIMED_ROUNDS = 21
_SLOWER = 1.25


@dataclass(frozen=True)
class OperatorNoise:
    subgraph: int
    index: int
    """Its index in the float model, which is what `keep_float` takes."""
    type: str
    name: str
    sqnr_db: float
    """Signal over quantization noise at its output, which includes the noise that it was handed."""
    is_quantizable: bool = True
    """False if the quantizer leaves it in float anyway, so that `keep_float` would change nothing."""


@dataclass(frozen=True)
class OperatorDamage:
    subgraph: int
    index: int
    """Its index in the float model, which is what `keep_float` takes."""
    type: str
    name: str
    sqnr_db: float
    """The SQNR of the model's noisiest output when this operator alone is quantized."""


@dataclass(frozen=True)
class OutputNoise:
    name: str
    sqnr_db: float | None
    """The SQNR over the samples on which both models gave it the same shape, or None if there were none."""
    reshaped_samples: int
    """On how many samples the shapes differed, as when a detector finds another number of objects."""


@dataclass(frozen=True)
class Report:
    samples: int
    skipped_samples: int
    """How many samples were left out because they, or the float model's outputs, hold NaN or infinity."""
    same_answers: float | None
    """The share of equal answers, in the output that agrees least; None if no output holds answers."""
    sqnr_db: float
    """The noisiest output's SQNR. An output that changed shape counts as -200, which passes no threshold."""
    float_size_bytes: int
    quantized_size_bytes: int
    float_latency_ns: float
    quantized_latency_ns: float
    operators: tuple[OperatorNoise, ...]
    """The operators, noisiest first."""
    outputs: tuple[OutputNoise, ...] = ()
    """The outputs, in the model's order."""
    answer_kind: str | None = None
    """What `same_answers` counts: "class", "detection", "pixel", "mask" or "embedding"."""
    damage: tuple[OperatorDamage, ...] = ()
    """The operators by the damage that each does alone, worst first, if tuning measured it."""

    @property
    def slowdown(self) -> float:
        """How many times as long as the float model the quantized one takes."""
        return self.quantized_latency_ns / max(1, self.float_latency_ns)

    @property
    def is_slower(self) -> bool:
        """Whether the quantized model is slower by more than a short trial can be wrong."""
        return self.slowdown > _SLOWER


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
    report, _ = measured(load_model(float_model), load_model(quantized_model), samples, signature)
    return replace(report, damage=tuple(damage))


def measured(
    original: Model, quantized: Model, samples: Iterable[Sequence[Array]], signature: str | None
) -> tuple[Report, Closeness]:
    """Return `verify`'s report, and what it was made from."""
    named = uniquely_named(original)
    with (
        Session(format_of(named).source()) as float_session,
        Session(format_of(quantized).source()) as quantized_session,
    ):
        reference, candidate = Side(float_session, signature), Side(quantized_session, signature)
        if reference.shapes() != candidate.shapes():
            raise QuantizationError(
                f"{quantized.name} does not have the inputs and outputs of {original.name}"
            )
        closeness, skipped = Closeness(*reference.names()), 0
        for sample in samples:
            expected = reference.answer(sample)
            if are_finite([*sample, *expected]):
                closeness.add(sample, expected, candidate.answer(sample))
            else:
                skipped += 1
        if not closeness.samples and not skipped:
            raise InputError("there are no samples to verify with; an iterator gives its samples only once")
        if not closeness.samples:
            raise InputError("there is no sample free of NaN and infinity to verify with; give other inputs")
        timed = [(side, side.stored(closeness.first_samples[0])) for side in (reference, candidate)]
        rounds = [[side.time_ns(inputs) for side, inputs in timed] for _ in range(_TIMED_ROUNDS)]
        same_answers, answer_kind = closeness.same_answers()
        report = Report(
            samples=closeness.samples,
            skipped_samples=skipped,
            same_answers=same_answers,
            answer_kind=answer_kind,
            sqnr_db=closeness.sqnr_db(),
            float_size_bytes=format_of(original).size_bytes(),
            quantized_size_bytes=format_of(quantized).size_bytes(),
            float_latency_ns=statistics.median(pair[0] for pair in rounds),
            quantized_latency_ns=statistics.median(pair[1] for pair in rounds),
            operators=_operator_noise(named, reference, candidate, closeness.first_samples),
            outputs=tuple(
                OutputNoise(spec.name, noise.sqnr_db() if noise.compared else None, noise.reshaped)
                for spec, noise in zip(reference.outputs, closeness.noises, strict=True)
            ),
        )
        return report, closeness


def _operator_noise(
    model: Model, reference: Side, candidate: Side, samples: Sequence[Sequence[Array]]
) -> tuple[OperatorNoise, ...]:
    quantizable = format_of(model).quantizable_indexes()
    noises = tensor_noises(reference, candidate, samples)
    rows = []
    for subgraph, operator in model.operators():
        names = [subgraph.tensors[i].name for i in operator.outputs]
        if levels_db := [noises[name].sqnr_db() for name in names if name in noises]:
            place = subgraph.index, operator.index, operator.type, names[0]
            rows.append(OperatorNoise(*place, min(levels_db), operator.index in quantizable))
    return tuple(sorted(rows, key=lambda row: row.sqnr_db))
