"""`optap profile`: run a model under a tracer and say where its time goes."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import sinks
from instrument import BufferedProfiler, EventType, TracingObserver
from instrument.events import Shape
from runtime.cli.opening import open_session
from runtime.cli.options import (
    InputsOption,
    ModelArgument,
    SignatureOption,
    ThreadsOption,
    config_for,
    progress_bar,
)
from runtime.cli.tables import print_summary, print_table, say, terminal
from runtime.errors import InferenceError, InputError
from runtime.graph.model import Array
from runtime.samples import random_samples, read_samples
from runtime.session import Session, served_model
from runtime.signature import TensorSpec, format_shape

_ROUNDS = 10
_MAX_RUNS_PER_ROUND = 100
_WARMUP_RUNS = 3
_MIN_UNOBSERVED_RUNS = 5
_MAX_SAMPLES_KEPT = 256
_RANDOM_SAMPLES = 8


def profile(
    model: ModelArgument,
    inputs: InputsOption = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to observe.")] = 100,
    out: Annotated[
        Path | None, typer.Option(help="A folder to keep the log in; an old log is added to.")
    ] = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also time the delegate's own kernels.")] = False,
    counters: Annotated[
        bool, typer.Option("--counters", help="Also capture every counter, each 10 ms.")
    ] = False,
    signature: SignatureOption = None,
    threads: ThreadsOption = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,128",
            help="The shape of a random input; repeat it for several. A lone input needs no NAME=.",
        ),
    ] = None,
) -> None:
    """Time each operator of a model, on your inputs or on random ones."""
    if inputs and shape:
        raise InputError("--shape is for random inputs, and --inputs have their own shapes; give only one")
    console, notes = terminal(), []
    with open_session(model, config_for(threads)) as session, tempfile.TemporaryDirectory() as scratch:
        specs = session.signature(signature).inputs
        if inputs:
            samples = list(itertools.islice(read_samples(inputs, specs), _MAX_SAMPLES_KEPT))
        else:
            shapes = dict(_parse_shape(text, specs) for text in shape or ())
            samples = _made_up_samples(session, signature, shapes)
            notes.append(f"Inputs were random: {_describe(specs, shapes)}. {_advice(specs)}.")
        if kernels and (reason := _why_no_kernels(session)):
            kernels = False
            notes.append(f"--kernels was skipped: {reason}.")
        with sinks.ArrowSink(out or scratch, on_full="block") as log:
            masks = [TracingObserver.mask]
            if kernels:
                masks.append(
                    masks[0] ^ EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT
                )
            session.bus.counters.select(None if counters else ())
            for mask in masks:
                _record(session, signature, itertools.cycle(samples), runs, TracingObserver(log, mask=mask))
            session.bus.counters.select(())
        if error := log.statistics().error:
            raise error
        summary, readings = sinks.summarize(out or scratch), sinks.read_counters(out or scratch)
    print_summary(summary, console)
    if counters:
        statistics = [("value", name) for name in ("count", "min", "mean", "max")]
        totals = readings.group_by(["name", "units"], use_threads=False).aggregate(statistics).to_pylist()
        rows = [
            [name, units, *(f"{value:,.0f}" for value in rest)]
            for name, units, *rest in map(dict.values, totals)
        ]
        print_table(console, "Counters", ["name", "units", ">readings", ">min", ">mean", ">max"], rows)
    if summary.runs > runs * len(masks):
        notes.append(f"{out} already held a log: this summary covers its earlier runs too.")
    if notes:  # last, where long tables do not scroll them away
        console.print()
    for note in notes:
        say(console, note)


def _parse_shape(text: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, Shape]:
    name, equals, sizes = text.rpartition("=")
    listing = ", ".join(f"{spec.name!r} ({spec})" for spec in specs) or "no inputs"
    if not equals and len(specs) != 1:
        raise InputError(f"--shape {text} needs an input's name, as NAME={text}; the model takes {listing}")
    named = [s for s in specs if s.name == name] or [s for s in specs if s.tensor_name == name]
    if equals and not named:
        raise InputError(f"--shape {text}: there is no input {name!r}; the model takes {listing}")
    spec = named[0] if equals else specs[0]
    words = sizes.strip("[]() ").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 19 for word in words):
        raise InputError(f"--shape {text}: give whole numbers with commas between them, as in 1,128")
    shape = tuple(map(int, words))
    if not spec.fits(shape):
        raise InputError(f"--shape {text} does not fit input {spec.name!r}, which is {spec}")
    return spec, shape


def _made_up_samples(
    session: Session, signature: str | None, shapes: Mapping[TensorSpec, Shape]
) -> list[list[Array]]:
    """Random samples, of which the first has been seen to run."""
    specs = session.signature(signature).inputs
    try:
        samples = random_samples([replace(s, shape=shapes.get(s, s.shape)) for s in specs], _RANDOM_SAMPLES)
    except (MemoryError, ValueError) as error:  # numpy's two ways to refuse a size
        raise InputError(f"random inputs are too large to make: {_describe(specs, shapes)}") from error
    try:
        session.run(*samples[0], signature=signature)
    except InferenceError as error:
        raise InputError(
            f"the model refuses random inputs: {_describe(specs, shapes)}. {_advice(specs)} ({error})"
        ) from error
    return samples


def _describe(specs: Sequence[TensorSpec], shapes: Mapping[TensorSpec, Shape]) -> str:
    def one(spec: TensorSpec) -> str:
        guess = f" (a guess for {spec})" if _is_dynamic(spec) and spec not in shapes else ""
        return f"{spec.name!r} {format_shape(shapes.get(spec, spec.shape))}{guess}"

    return ", ".join(map(one, specs)) or "none"


def _advice(specs: Sequence[TensorSpec]) -> str:
    return "Give real ones with --inputs" + ", or sizes with --shape" * any(map(_is_dynamic, specs))


def _is_dynamic(spec: TensorSpec) -> bool:
    return not spec.has_rank or -1 in spec.shape_signature


def _why_no_kernels(session: Session) -> str | None:
    """None if any of the session's models may have kernel events."""
    planners = served_model(session).current().planners
    if not all(planner.model.onnx or planner.is_stateful for planner in planners):
        return None
    if planners[0].model.onnx:
        return "an ONNX model's operators, above, are already onnxruntime's kernels"
    return "a model with state has no kernel events"


class _Switch:
    """A sampler that takes every run while it is on."""

    is_on = False

    def decide(self) -> float:
        return float(self.is_on)

    def record(self, observed: bool, duration_ns: int) -> None:
        """The cost does not matter here."""


def _record(
    session: Session,
    signature: str | None,
    samples: Iterator[Sequence[Array]],
    runs: int,
    tracer: TracingObserver,
) -> None:
    """Alternate unobserved and observed runs, so that a change in the machine's speed touches both alike."""

    def serve(count: int) -> None:
        for sample in itertools.islice(samples, count):
            session.run(*sample, signature=signature)

    serve(_WARMUP_RUNS)
    switch = _Switch()
    runs_per_round = min(math.ceil(runs / _ROUNDS), _MAX_RUNS_PER_ROUND)
    with session.attach(tracer, sample=switch) as tap, progress_bar("Profiling", runs) as advance:
        while tap.active and tap.runs < runs:
            count = min(runs_per_round, runs - tap.runs)
            serve(max(count // 2, _MIN_UNOBSERVED_RUNS))
            with session.attach(BufferedProfiler(1, mask=tracer.mask)):  # warms the plan up, off the record
                serve(_WARMUP_RUNS)
            switch.is_on = True
            serve(count)
            switch.is_on = False
            advance(count)
        session.bus.counters.capture()
    if tap.error:
        raise tap.error
