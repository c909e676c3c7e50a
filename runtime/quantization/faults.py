"""Tells a broken operator from the noise that quantization always brings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from instrument import Extremes
from runtime.comparing.noise import Noise
from runtime.model.graph import Array, Model, Operator, Subgraph
from runtime.quantization.ranges import Range
from runtime.quantization.recipe import OperatorId

Tensors = Mapping[str, Sequence[Array | None]]
"""Each tensor's value in each run, by its name."""

SOUND_DB = 25.0
"""Above this, a tensor is plainly not broken."""

_FAULTY_DB, _GARBAGE_DB = 15.0, 6.0
_FAULTY_STEPS = 3.0
"""Ten times the error of rounding."""
_OWN_LOSS_DB = 6.0
_STEPS = 255
_WIDTH_OF_ZEROS = 0.1
_SWAMPED_SHARE = 0.1


class Error(NamedTuple):
    """How far a tensor is from the float model's."""

    sqnr_db: float
    steps: float
    """The root mean square of the error, in 255ths of the tensor's range."""

    @property
    def is_faulty(self) -> bool:
        """Whether it both drowns the signal and is far more than the range explains."""
        return self.sqnr_db < _FAULTY_DB and self.steps > _FAULTY_STEPS

    @property
    def is_garbage(self) -> bool:
        return self.is_faulty and self.sqnr_db < _GARBAGE_DB


class Suspect(NamedTuple):
    """A place where a large error appears that did not come with the inputs."""

    tensor: str
    operators: list[OperatorId]
    """Those that may have caused it, the nearest first."""
    is_garbage: bool
    """Whether sound inputs gave a result with hardly any signal."""


def is_ordinary(array: Array) -> Array:
    """Return where the values are neither NaN, infinite nor an attention mask's."""
    ordinary: Array = np.isfinite(array) & (array > np.float64(Extremes.MASK_BELOW))
    return ordinary


def span(runs: Sequence[Array | None], recorded: Range = (0.0, 0.0)) -> Range:
    """Return the range that holds zero, the recorded range and the ordinary values of these runs."""
    values = [array[is_ordinary(array)] for array in runs if array is not None]
    low = min(0.0, recorded[0], *(float(array.min(initial=0)) for array in values))
    return low, max(0.0, recorded[1], *(float(array.max(initial=0)) for array in values))


def error_of(
    expected: Sequence[Array | None], actual: Sequence[Array | None], within: Range, *, clips: bool = False
) -> Error:
    """Compare one tensor over the runs. With `clips`, what lies beyond the range is no error."""
    noise, squares, count = Noise(), 0.0, 0
    for wanted, got in zip(expected, actual, strict=True):
        if wanted is None or got is None or wanted.shape != got.shape:
            continue
        ordinary = is_ordinary(wanted)
        wanted, got = wanted[ordinary].astype(np.float64), got[ordinary].astype(np.float64)
        if not np.isfinite(got).all():
            return Error(-math.inf, math.inf)
        if clips:
            wanted, got = wanted.clip(*within), got.clip(*within)
        noise.add(wanted, got)
        squares, count = squares + float(np.square(wanted - got).sum()), count + wanted.size
    step = (within[1] - within[0] or _WIDTH_OF_ZEROS) / _STEPS
    return Error(noise.sqnr_db(), math.sqrt(squares / max(1, count)) / step)


class Comparison:
    """The tensors of a float model, whose names are unique, beside those of its quantized form."""

    def __init__(self, model: Model, expected: Tensors, actual: Tensors, ranges: Mapping[str, Range]) -> None:
        self._model, self._expected, self._actual, self._ranges = model, expected, actual, ranges
        self._errors = {
            name: error_of(expected[name], actual[name], self._range(name))
            for name in expected.keys() & actual.keys()
        }

    def suspects(self) -> Iterator[Suspect]:
        """Yield them in the order of the operators."""
        for graph, operator in self._model.operators():
            for name in (graph.tensors[i].name for i in operator.outputs):
                if name not in self._errors or not self._errors[name].is_faulty:
                    continue
                error = error_of(self._expected[name], self._actual[name], self._range(name), clips=True)
                causes, inherited_db = self._causes(graph, operator)
                if error.is_faulty and error.sqnr_db < inherited_db - _OWN_LOSS_DB:
                    yield Suspect(name, causes, inherited_db > SOUND_DB and error.is_garbage)

    def _range(self, name: str) -> Range:
        return span((), self._ranges[name]) if name in self._ranges else span(self._expected[name])

    def _causes(self, graph: Subgraph, last: Operator) -> tuple[list[OperatorId], float]:
        """Walk back to tensors that can be judged. Return the operators on the way, and the lowest SQNR."""
        found, inherited_db = [last], math.inf
        for operator in found:
            for index in (i for i in operator.inputs if i >= 0):
                name, producer = graph.tensors[index].name, graph.producers.get(index)
                if name in self._errors:
                    inherited_db = min(inherited_db, self._errors[name].sqnr_db)
                if (
                    producer
                    and producer not in found
                    and (name not in self._errors or self._is_swamped(name))
                ):
                    found.append(producer)
        causes = [(graph.index, operator.index) for operator in found]
        called = list(dict.fromkeys(index for operator in found for index in operator.called_subgraphs))
        for index in called:
            for operator in self._model.subgraphs[index].operators:
                causes.append((index, operator.index))
                called += [i for i in operator.called_subgraphs if i not in called]
        return causes, inherited_db

    def _is_swamped(self, name: str) -> bool:
        """Whether huge values leave many others within a step of zero, which its SQNR does not show."""
        low, high = self._range(name)
        values = np.concatenate([array.ravel() for array in self._expected[name] if array is not None])
        is_lost = (values != 0) & (np.abs(values) < 2 * (high - low) / _STEPS)
        return not is_ordinary(values).all() or bool(is_lost.mean() > _SWAMPED_SHARE)
