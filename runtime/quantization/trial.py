"""Makes quantized files, runs them, and tells a broken operator from the noise that quantizing always brings.

Any of this may crash, so it is done in a Sandbox.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from instrument import Extremes, OptapError, TensorKey
from runtime.comparing.answers import Noise
from runtime.comparing.side import Sample, Side
from runtime.comparing.timing import OnProgress
from runtime.errors import InputError
from runtime.model.graph import Array, Model, Operator, Subgraph
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.accuracy import Target, Tuning, tuned
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import (
    SCHEMES_WITH_RANGES,
    OperatorId,
    QuantizationError,
    Quantized,
    Range,
    Recipe,
    keyed_tensors,
    uniquely_named,
)
from runtime.quantization.samples import drawn, enough
from runtime.quantization.sandbox import time_limit
from runtime.quantization.verification import Report, measured
from runtime.session import Session

Probes = dict[str | None, Sequence[Sample]]
"""Samples for each signature."""
Tensors = Mapping[str, Sequence[Array | None]]
"""Each tensor's value in each run, by its name."""

_SOUND_DB = 25.0
"""Above this, a tensor is plainly not broken."""

_FAULTY_DB, _GARBAGE_DB = 15.0, 6.0
_FAULTY_STEPS = 3.0
"""Ten times the error of rounding."""
_OWN_LOSS_DB = 6.0
_STEPS = 255
_WIDTH_OF_ZEROS = 0.1
_SWAMPED_SHARE = 0.1

_LEAST_CPU_S = 10.0
_CPU_S_PER_MEGABYTE = 2.0
_SLOWDOWN = 1000
"""A reference kernel may take a few hundred times as long as the float one, and still be sound."""
_OTHER_RUNS = 100
"""A report also times both models, and compares the tensors inside."""
_RANDOM_OPERATORS = ("RANDOM", "MULTINOMIAL", "BERNOULLI")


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


class BrokenFileError(QuantizationError):
    """The quantizer failed, or its file does not run as asked. Another recipe may do better."""


class Trial:
    """A float model, with the user's samples for one signature and drawn ones for the others."""

    def __init__(
        self,
        source: ModelSource,
        name: str,
        ranges: Mapping[TensorKey, Range],
        samples: Sequence[Sample],
        signature: str | None,
        may_draw: bool,
    ) -> None:
        self.samples, self.signature = samples, signature
        self.model = replace(load_model(source), name=name)
        self.format = format_of(self.model)
        self._named = uniquely_named(self.model)
        self._keys = {tensor.name: key for key, tensor in keyed_tensors(self._named)}
        self._ranges = {name: ranges[key] for name, key in self._keys.items() if key in ranges}
        self._session = Session(format_of(self._named).source())
        self._session.prepare()
        self._base_cpu_s = _LEAST_CPU_S + _CPU_S_PER_MEGABYTE * self.format.size_bytes() / 1e6
        self._probes: Probes = {}
        given = self._session.signature(signature).subgraph if samples else None
        entry_points: dict[int, str | None] = {e.subgraph: key for key, e in self._session.signatures.items()}
        for subgraph, key in (entry_points | {self._session.signature().subgraph: None}).items():
            if subgraph == given:
                self._probes[signature] = samples
            else:
                with time_limit(10 * self._base_cpu_s):
                    self._probes[key] = drawn(self._session, key, ranges) if may_draw else []
        self._few: Probes = {key: _without_nans(probes) for key, probes in self._probes.items()}
        self._run_cpu_s, start_s = 100 * self._base_cpu_s, time.process_time()
        self._run_all(self._session)  # a sample that the float model refuses is no fault of quantizing
        self._answers = self._outputs(self._session)
        runs = max(1, sum(map(len, [*self._probes.values(), *self._few.values()])))
        self._run_cpu_s = self._base_cpu_s + _SLOWDOWN * (time.process_time() - start_s) / runs

    def untried_signatures(self) -> list[str | None]:
        return [key for key, probes in self._probes.items() if not probes]

    def quantizable_ids(self, scheme: str) -> list[OperatorId]:
        return self.format.quantizable_ids(scheme)

    def verdict(self, recipe: Recipe) -> tuple[Quantized, list[Suspect]]:
        """Return the file, and the places that may be broken. Raise BrokenFileError if a probe fails."""
        with self._opened(recipe) as (quantized, session):
            answers = self._outputs(session)
            is_sound = all(
                _error_of(expected, answers[name], _span(expected)).sqnr_db > _SOUND_DB
                for name, expected in self._answers.items()
            )
            is_random = any(op.type.upper().startswith(_RANDOM_OPERATORS) for _, op in self.model.operators())
            self._run_all(session)
            if is_sound or is_random:
                return quantized, []
            errors = _TensorErrors(self._named, self._expected, self._tensors(session), self._ranges)
            return quantized, list(errors.suspects())

    def running_file(self, recipe: Recipe) -> Quantized:
        with self._opened(recipe) as (quantized, session):
            self._run_all(session)
            return quantized

    def error_without_clipping(self, recipe: Recipe, tensor: str) -> Error | None:
        """Return a tensor's error if all ranges held the probes' values; None if the file lacks it."""
        ranges = dict(recipe.ranges)
        for name, runs in self._expected.items():
            if (key := self._keys.get(name)) and key in ranges:
                ranges[key] = _span(runs, ranges[key])
        with self._opened(replace(recipe, ranges=ranges)) as (_, session):
            actual = self._tensors(session).get(tensor)
        expected = self._expected[tensor]
        return (
            _error_of(expected, actual, _span(expected, self._ranges.get(tensor, (0, 0)))) if actual else None
        )

    def tuning(self, recipe: Recipe, target: Target, progress: OnProgress) -> Tuning:
        with ExitStack() as limit:

            def step(done: int, total: int, what: str) -> None:
                limit.close()
                limit.enter_context(time_limit(10 * self._base_cpu_s + len(self.samples) * self._run_cpu_s))
                progress(done, total, what)

            step(0, 1, "Tuning")
            return tuned(self.model, recipe, self.samples, target, signature=self.signature, progress=step)

    def judgement(self, content: bytes, target: Target) -> tuple[Report, str, list[str]]:
        """Return the report on all the samples, what is missed of the target, and what they cannot show."""
        with time_limit(10 * self._base_cpu_s + (len(self.samples) + _OTHER_RUNS) * self._run_cpu_s):
            report, closeness = measured(self.model, load_model(content), self.samples, self.signature)
        return report, target.shortfall(closeness), list(closeness.notes())

    @cached_property
    def _expected(self) -> Tensors:
        return self._tensors(self._session)

    @contextmanager
    def _opened(self, recipe: Recipe) -> Iterator[tuple[Quantized, Session]]:
        try:
            with time_limit(10 * self._base_cpu_s):
                quantized = self.format.quantize(recipe)
        except Exception as error:
            if isinstance(error, OptapError) and error.__cause__ is None:
                raise  # a refusal of the model or its ranges, not a failure of the library that quantizes
            raise BrokenFileError(_one_line(error)) from error
        try:
            with Session(quantized.content) as session:
                with time_limit(self._base_cpu_s):
                    session.prepare()
                self._check_interface(session, recipe)
                yield quantized, session
        except OptapError as error:
            raise BrokenFileError(_one_line(error)) from error

    def _check_interface(self, session: Session, recipe: Recipe) -> None:
        is_integer = not recipe.float_io and recipe.scheme in SCHEMES_WITH_RANGES
        for key in (None, *self._session.signatures):
            old, new = self._session.signature(key), session.signature(key)
            if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
                raise BrokenFileError("the number of inputs or outputs changed")
            for wanted, got in zip(old.inputs + old.outputs, new.inputs + new.outputs, strict=True):
                dtype = np.dtype(recipe.scheme) if is_integer and wanted.dtype == np.float32 else wanted.dtype
                if got.dtype != dtype:
                    raise BrokenFileError(f"{wanted.name!r} came out as {got.dtype.name}, not {dtype.name}")

    def _runs(self, session: Session, probes: Probes) -> Iterator[tuple[Side, Sample]]:
        """Yield each probe with what runs it. Every pass starts from the model's first state."""
        session.reset_state()
        for key, samples in probes.items():
            side = Side(session, key)
            for sample in samples:
                with time_limit(self._run_cpu_s):
                    yield side, sample

    def _run_all(self, session: Session) -> None:
        for side, sample in self._runs(session, self._probes):
            side.answer(sample)

    def _outputs(self, session: Session) -> Tensors:
        return _by_name([_answer(side, sample) for side, sample in self._runs(session, self._few)])

    def _tensors(self, session: Session) -> Tensors:
        """The outputs are those of the untapped file, which may run on other kernels than the tapped one."""
        tapped = [side.tensors(sample) for side, sample in self._runs(session, self._few)]
        names = [
            [spec.tensor_name for spec in self._session.signature(key).outputs]
            for key, samples in self._few.items()
            for _ in samples
        ]
        for run, outputs, (side, sample) in zip(tapped, names, self._runs(session, self._few), strict=True):
            run.update(zip(outputs, side.answer(sample), strict=True))
        return _by_name([{name: a for name, a in run.items() if a.dtype.kind == "f"} for run in tapped])


def _answer(side: Side, sample: Sample) -> dict[str, Array]:
    outputs = enumerate(side.answer(sample))
    return {str(position): array for position, array in outputs if array.dtype.kind in "biuf"}


def _by_name(runs: Sequence[Mapping[str, Array]]) -> Tensors:
    return {name: [run.get(name) for run in runs] for name in {name for run in runs for name in run}}


def _without_nans(samples: Sequence[Sample]) -> list[Sample]:
    found = (
        s for s in samples if not any(a.dtype.kind == "f" and np.isnan(a).any() for a in map(np.asarray, s))
    )
    sound = enough(found)
    if samples and not sound:
        raise InputError("there is no sample free of NaN to check the result with; give other inputs")
    return sound


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class _TensorErrors:
    """The tensors of a float model, whose names are unique, beside those of its quantized form."""

    def __init__(self, model: Model, expected: Tensors, actual: Tensors, ranges: Mapping[str, Range]) -> None:
        self._model, self._expected, self._actual, self._ranges = model, expected, actual, ranges
        self._errors = {
            name: _error_of(expected[name], actual[name], self._range(name))
            for name in expected.keys() & actual.keys()
        }

    def suspects(self) -> Iterator[Suspect]:
        """Yield them in the order of the operators."""
        for graph, operator in self._model.operators():
            for name in (graph.tensors[i].name for i in operator.outputs):
                if name not in self._errors or not self._errors[name].is_faulty:
                    continue
                error = _error_of(self._expected[name], self._actual[name], self._range(name), clips=True)
                causes, inherited_db = self._causes(graph, operator)
                if error.is_faulty and error.sqnr_db < inherited_db - _OWN_LOSS_DB:
                    yield Suspect(name, causes, inherited_db > _SOUND_DB and error.is_garbage)

    def _range(self, name: str) -> Range:
        return _span((), self._ranges[name]) if name in self._ranges else _span(self._expected[name])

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
        for index in self._model.subgraphs_under(found):
            causes += [(index, operator.index) for operator in self._model.subgraphs[index].operators]
        return causes, inherited_db

    def _is_swamped(self, name: str) -> bool:
        """Whether huge values leave many others within a step of zero, which its SQNR does not show."""
        low, high = self._range(name)
        values = np.concatenate([array.ravel() for array in self._expected[name] if array is not None])
        is_lost = (values != 0) & (np.abs(values) < 2 * (high - low) / _STEPS)
        return not _is_ordinary(values).all() or bool(is_lost.mean() > _SWAMPED_SHARE)


def _error_of(
    expected: Sequence[Array | None], actual: Sequence[Array | None], within: Range, *, clips: bool = False
) -> Error:
    """Compare one tensor over the runs. With `clips`, what lies beyond the range is no error."""
    noise, count = Noise(), 0
    for wanted, got in zip(expected, actual, strict=True):
        if wanted is None or got is None or wanted.shape != got.shape:
            continue
        ordinary = _is_ordinary(wanted)
        wanted, got = wanted[ordinary].astype(np.float64), got[ordinary].astype(np.float64)
        if not np.isfinite(got).all():
            return Error(-math.inf, math.inf)
        if clips:
            wanted, got = wanted.clip(*within), got.clip(*within)
        noise.add(wanted, got)
        count += wanted.size
    step = (within[1] - within[0] or _WIDTH_OF_ZEROS) / _STEPS
    return Error(noise.sqnr_db(), math.sqrt(noise.squared_error / max(1, count)) / step)


def _span(runs: Sequence[Array | None], recorded: Range = (0.0, 0.0)) -> Range:
    """Return the range that holds zero, the recorded range and the ordinary values of these runs."""
    values = [array[_is_ordinary(array)] for array in runs if array is not None]
    low = min(0.0, recorded[0], *(float(array.min(initial=0)) for array in values))
    return low, max(0.0, recorded[1], *(float(array.max(initial=0)) for array in values))


def _is_ordinary(array: Array) -> Array:
    """Return where the values are neither NaN, infinite nor an attention mask's."""
    ordinary: Array = np.isfinite(array) & (array > np.float64(Extremes.MASK_BELOW))
    return ordinary
