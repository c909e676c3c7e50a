"""The samples that a result is tuned and judged on. They lie in a file, so memory does not grow with them."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime.comparing.side import Sample
from runtime.errors import InputError

FEWEST_TO_HOLD_OUT = 20
_MOST_SAMPLES = 2000
_MOST_BYTES = 512 << 20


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


def _spread(samples: Sequence[Sample], most: int) -> list[int]:
    """Choose positions at random, since files are often sorted, and keep them in order."""
    size_bytes = sum(np.asarray(array).nbytes for array in samples[0])
    count = min(most, _MOST_SAMPLES, 1 + _MOST_BYTES // max(1, size_bytes))
    return sorted(random.Random(0).sample(range(len(samples)), count))
