"""How a quantized model compares with its float original."""

from __future__ import annotations

from dataclasses import dataclass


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
    """What `same_answers` counts: "class", "pixel", "mask" or "embedding"."""
    damage: tuple[OperatorDamage, ...] = ()
    """The operators by the damage that each does alone, worst first, if tuning measured it."""
