"""The inputs on which a quantized file is tried before it is written."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from instrument import OptapError, TensorInfo, TensorKey
from runtime.comparing.side import Sample
from runtime.inputs.samples import random_input
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.graph import Array, Shape
from runtime.quantization.recipe import Range, is_usable
from runtime.session import Session

Probes = dict[str | None, Sequence[Sample]]
"""Samples for each signature."""

_FEWEST, _MOST = 3, 16
_VALUES_IN_ALL = 200_000
_LARGEST_SAMPLE_VALUES = 1 << 24
_FREE_SIZES = (8, 1, 32, 64, 224, 256, 512, 16000)
"""What to try for an axis that may vary, since a file does not say which sizes it can run."""


def entry_points(session: Session) -> list[str | None]:
    """Return one signature for each subgraph that a caller can run."""
    named = {entry.subgraph: key for key, entry in session.signatures.items()}
    return list({**named, session.signature().subgraph: None}.values())


def enough(samples: Iterable[Sample]) -> list[Sample]:
    """Return as many of the first samples as it takes to measure noise: a few large ones, or more small."""
    first = list(islice(samples, _MOST))
    values = sum(np.size(array) for sample in first[:1] for array in sample)
    return first[: max(_FEWEST, _VALUES_IN_ALL // max(1, values))]


def drawn(session: Session, signature: str | None, ranges: Mapping[TensorKey, Range]) -> list[Sample]:
    """Return seeded samples within the recorded ranges that the float model can run, or else none."""
    for candidates in _attempts(session.signature(signature), ranges):
        samples = [sample for sample in enough(candidates) if _runs(session, signature, sample)]
        if samples:
            return samples
    return []


def _attempts(entry: Signature, ranges: Mapping[TensorKey, Range]) -> Iterator[list[Sample]]:
    generator = np.random.default_rng(0)
    keys = [TensorKey(0, entry.subgraph, position, TensorInfo.INPUT) for position in range(len(entry.inputs))]
    shapes = (
        tuple(_shape(spec, size, batch) for spec in entry.inputs)
        for size in _FREE_SIZES
        for batch in (1, size)
    )
    for sizes in dict.fromkeys(shapes):
        values = sum(map(math.prod, sizes))
        if values > _LARGEST_SAMPLE_VALUES and sizes != entry.input_shapes:
            continue
        inputs = list(zip(entry.inputs, sizes, map(ranges.get, keys), strict=True))
        count = _MOST if values < _VALUES_IN_ALL else _FEWEST
        yield [[_draw(*each, generator) for each in inputs] for _ in range(count)]


def _shape(spec: TensorSpec, size: int, batch: int) -> Shape:
    """A varying axis keeps a size that the file declares, unless that is the placeholder 1."""
    return tuple(
        declared if wanted >= 0 or declared > 1 else size if axis else batch
        for axis, (declared, wanted) in enumerate(zip(spec.shape, spec.shape_signature, strict=True))
    )


def _draw(spec: TensorSpec, shape: Shape, bounds: Range | None, generator: np.random.Generator) -> Array:
    bounds = bounds if bounds and is_usable(*bounds) else None
    if spec.dtype.kind == "f":
        low, high = bounds or (-1.0, 1.0)
        # Real values seldom lie at the ends of their range, and sums of such values would clip further in.
        values = generator.normal((low + high) / 2, (high - low) / 6, shape)
        return np.asarray(np.clip(values, low, high), spec.dtype)
    if spec.dtype.kind in "iu" and bounds:
        return np.asarray(
            generator.integers(int(bounds[0]), int(bounds[1]), shape, endpoint=True), spec.dtype
        )
    return random_input(spec.dtype, shape, generator)


def _runs(session: Session, signature: str | None, sample: Sample) -> bool:
    try:
        session.run(*sample, signature=signature)
    except OptapError:
        return False
    return True
