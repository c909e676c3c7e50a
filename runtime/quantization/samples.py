"""The inputs on which a quantized file is tried, tuned and judged: the user's, or else drawn ones.

The user's lie in a file, so that memory does not grow with them.
"""

from __future__ import annotations

import math
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from instrument import OptapError, TensorInfo, TensorKey
from runtime.comparing.side import Sample
from runtime.errors import InputError
from runtime.inputs.samples import random_input
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.graph import Array, Shape
from runtime.quantization.recipe import Range, is_usable
from runtime.session import Session

FEWEST_TO_HOLD_OUT = 20
_MOST_SAMPLES = 2000
_MOST_BYTES = 512 << 20

_FEWEST_PROBES, _MOST_PROBES = 3, 16
_VALUES_IN_ALL = 200_000
_LARGEST_SAMPLE_VALUES = 1 << 24
_FREE_SIZES = (8, 1, 32, 64, 224, 256, 512, 16000)
"""What to try for an axis that may vary, since a file does not say which sizes it can run."""


@dataclass(frozen=True)
class _Stored(Sequence[Sample]):
    path: Path
    offsets: Sequence[int]

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return _Stored(self.path, self.offsets[at])
        with self.path.open("rb") as file:
            file.seek(self.offsets[at])
            return pickle.load(file)


def picked(samples: Sequence[Sample], positions: Iterable[int]) -> Sequence[Sample]:
    """Return the samples at these positions. Those that lie in a file stay there."""
    if isinstance(samples, _Stored):
        return _Stored(samples.path, [samples.offsets[at] for at in positions])
    return [samples[at] for at in positions]


def held(samples: Iterable[Sample], path: Path) -> Sequence[Sample]:
    """Keep as many samples as are of use in the file `path`: from all over a sequence, or else the first.

    There may be no end to an iterator, and it may reuse its arrays.
    """
    if isinstance(samples, Sequence) and samples:
        sequence = samples
        samples = (sequence[at] for at in _spread(sequence, len(sequence)))
    offsets: list[int] = []
    with path.open("wb") as file:
        for sample in samples:
            offsets.append(file.tell())
            pickle.dump([np.asarray(x) if isinstance(x, np.ndarray) else x for x in sample], file)
            if len(offsets) == _MOST_SAMPLES or file.tell() > _MOST_BYTES:
                break
    if not offsets:
        raise InputError("there are no samples to quantize with; an iterator gives its samples only once")
    return _Stored(path, offsets)


def divided(samples: Sequence[Sample], path: Path) -> tuple[Iterator[Sample], int, Sequence[Sample]]:
    """Return the samples to calibrate on, their number, and those to judge on, which `path` holds.

    The two share no sample, unless there are fewer than FEWEST_TO_HOLD_OUT.
    """
    if len(samples) < FEWEST_TO_HOLD_OUT:
        return iter(samples), len(samples), held(samples, path)
    positions = _spread(samples, len(samples) // 2)
    judged = held((samples[at] for at in positions), path)
    rest = sorted(set(range(len(samples))) - set(positions[: len(judged)]))
    return (samples[at] for at in rest), len(rest), judged


def split(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Return a half to tune on and a half to judge on. They are shuffled, as files are often sorted."""
    shuffled = random.Random(0).sample(range(len(samples)), len(samples))
    return picked(samples, shuffled[0::2]), picked(samples, shuffled[1::2])


def _spread(samples: Sequence[Sample], most: int) -> list[int]:
    """Choose positions at random, since files are often sorted, and keep them in order."""
    size_bytes = sum(np.asarray(array).nbytes for array in samples[0])
    count = min(most, _MOST_SAMPLES, 1 + _MOST_BYTES // max(1, size_bytes))
    return sorted(random.Random(0).sample(range(len(samples)), count))


def enough(samples: Iterable[Sample]) -> list[Sample]:
    """Return as many of the first samples as it takes to measure noise: a few large ones, or more small."""
    first = list(islice(samples, _MOST_PROBES))
    values = sum(np.size(array) for sample in first[:1] for array in sample)
    return first[: max(_FEWEST_PROBES, _VALUES_IN_ALL // max(1, values))]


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
        count = _MOST_PROBES if values < _VALUES_IN_ALL else _FEWEST_PROBES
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
