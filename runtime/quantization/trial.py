"""Makes quantized files and runs them. Any of this may crash, so it is done in a Sandbox."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from instrument import OptapError, TensorKey
from runtime.comparing.side import Side
from runtime.errors import InputError
from runtime.model.graph import Array
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.errors import QuantizationError
from runtime.quantization.faults import SOUND_DB, Comparison, Error, Suspect, Tensors, error_of, span
from runtime.quantization.float_graph import uniquely_named
from runtime.quantization.formats import format_of
from runtime.quantization.probes import Probes, Sample, drawn, enough, entry_points
from runtime.quantization.ranges import Range, keyed_tensors
from runtime.quantization.recipe import SCHEMES_WITH_RANGES, IntegerShare, OperatorId, Quantized, Recipe
from runtime.quantization.sandbox import OnProgress
from runtime.quantization.sandboxed import time_limit
from runtime.quantization.tuning import Tuning, tuned
from runtime.session import Session

_LEAST_CPU_S = 10.0
_CPU_S_PER_MEGABYTE = 2.0
_SLOWDOWN = 1000
"""A reference kernel may take a few hundred times as long as the float one, and still be sound."""
_RANDOM_OPERATORS = ("RANDOM", "MULTINOMIAL", "BERNOULLI")


class BrokenFileError(QuantizationError):
    """The quantizer failed, or its file does not run as asked. Another recipe may do better."""


class Verdict(NamedTuple):
    """A file that runs, and the places in it that may be broken."""

    quantized: Quantized
    suspects: list[Suspect]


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
        self.source, self.samples, self.signature = source, samples, signature
        self.model = replace(load_model(source), name=name)
        self.format = format_of(self.model)
        self._named = uniquely_named(self.model)
        self._keys = {tensor.name: key for key, tensor in keyed_tensors(self._named)}
        self._ranges = {name: ranges[key] for name, key in self._keys.items() if key in ranges}
        self._session = Session(format_of(self._named).loadable(source))
        self._session.prepare()
        self._base_cpu_s = _LEAST_CPU_S + _CPU_S_PER_MEGABYTE * self.format.size_bytes() / 1e6
        self._probes: Probes = {}
        given = self._session.signature(signature).subgraph if samples else None
        for key in entry_points(self._session):
            if self._session.signature(key).subgraph == given:
                self._probes[signature] = list(samples)
            else:
                with time_limit(10 * self._base_cpu_s):
                    self._probes[key] = drawn(self._session, key, ranges) if may_draw else []
        self._few = {key: enough(_without_nans(probes)) for key, probes in self._probes.items()}
        self._run_cpu_s, start_s = 100 * self._base_cpu_s, time.process_time()
        self._run_all(self._session)  # a sample that the float model refuses is no fault of quantizing
        self._answers = self._outputs(self._session)
        runs = max(1, sum(map(len, [*self._probes.values(), *self._few.values()])))
        self._run_cpu_s = self._base_cpu_s + _SLOWDOWN * (time.process_time() - start_s) / runs

    def untried_signatures(self) -> list[str | None]:
        return [key for key, probes in self._probes.items() if not probes]

    def quantizable_ids(self, scheme: str) -> list[OperatorId]:
        return list(self.format.quantizable_ids(scheme))

    def integer_share(self, content: bytes) -> IntegerShare:
        return self.format.integer_share(content)

    def verdict(self, recipe: Recipe) -> Verdict:
        """Make the file and run it on every probe. Raise BrokenFileError if that fails."""
        with self._opened(recipe) as (quantized, session):
            answers = self._outputs(session)
            is_sound = all(
                error_of(expected, answers[name], span(expected)).sqnr_db > SOUND_DB
                for name, expected in self._answers.items()
            )
            is_random = any(op.type.upper().startswith(_RANDOM_OPERATORS) for _, op in self.model.operators())
            self._run_all(session)
            if is_sound or is_random:
                return Verdict(quantized, [])
            comparison = Comparison(self._named, self._expected, self._tensors(session), self._ranges)
            return Verdict(quantized, list(comparison.suspects()))

    def running_file(self, recipe: Recipe) -> Quantized:
        with self._opened(recipe) as (quantized, session):
            self._run_all(session)
            return quantized

    def error_without_clipping(self, recipe: Recipe, tensor: str) -> Error | None:
        """Return a tensor's error if all ranges held the probes' values; None if the file lacks it."""
        ranges = dict(recipe.ranges)
        for name, runs in self._expected.items():
            if (key := self._keys.get(name)) and key in ranges:
                ranges[key] = span(runs, ranges[key])
        with self._opened(replace(recipe, ranges=ranges)) as (_, session):
            actual = self._tensors(session).get(tensor)
        expected = self._expected[tensor]
        return (
            error_of(expected, actual, span(expected, self._ranges.get(tensor, (0, 0)))) if actual else None
        )

    def tuning(
        self, recipe: Recipe, min_same_answers: float | None, min_sqnr_db: float | None, progress: OnProgress
    ) -> Tuning:
        with ExitStack() as limit:

            def step(done: int, total: int, what: str) -> None:
                limit.close()
                limit.enter_context(time_limit(10 * self._base_cpu_s + len(self.samples) * self._run_cpu_s))
                progress(done, total, what)

            step(0, 1, "Tuning")
            return tuned(
                self.model,
                self.source,
                recipe,
                self.samples,
                min_same_answers=min_same_answers,
                min_sqnr_db=min_sqnr_db,
                signature=self.signature,
                progress=step,
            )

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
    sound = [
        s for s in samples if not any(a.dtype.kind == "f" and np.isnan(a).any() for a in map(np.asarray, s))
    ]
    if samples and not sound:
        raise InputError("there is no sample free of NaN to check the result with; give other inputs")
    return sound


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
