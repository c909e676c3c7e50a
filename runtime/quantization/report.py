"""How a quantized model compares with its float original."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class OperatorNoise:
    subgraph: int
    index: int
    """In the float model: what `keep_float` takes."""
    type: str
    name: str
    sqnr_db: float
    """Signal over quantization noise at its output, which includes the noise that it was handed."""


@dataclass(frozen=True)
class OutputNoise:
    name: str
    sqnr_db: float | None
    """Over the samples on which both models gave it the same shape; None if there were none."""
    reshaped_samples: int
    """On how many they did not, as when a detector finds another number of objects."""


@dataclass(frozen=True)
class Report:
    samples: int
    skipped_samples: int
    """Left out, since they or the float model's outputs hold NaN or infinity."""
    same_answers: float | None
    """The share of equal top-1 answers; None unless the model has one output of [batch, classes]."""
    sqnr_db: float
    """Of the noisiest output. One that changed shape counts as -200, so that it passes no threshold."""
    float_size_bytes: int
    quantized_size_bytes: int
    float_latency_ns: float
    quantized_latency_ns: float
    operators: tuple[OperatorNoise, ...]
    """The worst first."""
    outputs: tuple[OutputNoise, ...] = ()
    """In the model's order."""
