"""`optap profile`: run a model under a tracer and say where its time goes."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Annotated, Any

import typer

import sinks
from instrument import BufferedProfiler, EventType, RunRecord, TracingObserver, UsageError
from optap.cli.models import open_session, random_inputs, refuse_shape_with_inputs, with_engine_options
from optap.cli.options import AppendOption, ModelArgument, ShapeOption, SignatureOption, with_input_options
from optap.cli.tables import print_summary, print_table, progress_bar, say_notes, terminal
from runtime import Config, Session
from runtime.inputs import InputFiles, read_samples
from sinks.files import without_keys
from sinks.yardstick import Yardstick

_MIN_ROUNDS, _MAX_ROUNDS = 10, 50
_RUNS_IN_SHORTEST_ROUND = 10
_MAX_RUNS_PER_ROUND = 100
_WARMUP_RUNS = 3
_MIN_UNOBSERVED_RUNS = 5
_YARDSTICK_READINGS = 3
_MAX_SAMPLES_KEPT = 256
_MIN_RUNS_FOR_A_DIFF = 20
_SPAN_FOR_A_DIFF_NS = 1_500_000_000  # a shorter recording may fall wholly within one disturbance


@with_engine_options
@with_input_options
def profile(
    model: ModelArgument,
    inputs: InputFiles | None = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to observe.")] = 100,
    out: Annotated[
        str | None,
        typer.Option(metavar="LOG", help="A folder or URI to keep the log in."),
    ] = None,
    append: AppendOption = False,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also time the delegate's own kernels.")] = False,
    counters: Annotated[
        bool, typer.Option("--counters", help="Also capture every counter, each 10 ms.")
    ] = False,
    signature: SignatureOption = None,
    timing: Annotated[
        str | None,
        typer.Option(help="auto uses the serving engine's own clock; stepwise runs each operator alone."),
    ] = None,
    shape: ShapeOption = None,
    *,
    config: Config,
) -> None:
    """Time each operator of a model, on your inputs or on random ones."""
    from sinks.arrow.installing import holds_a_log, install_log

    refuse_shape_with_inputs(inputs, shape)
    if append and not out:
        raise UsageError("--append needs --out, with the log to add to")
    console, notes = terminal(), []
    if timing is not None:
        config = config.updated({"timing": timing})
    with open_session(model, config) as session, tempfile.TemporaryDirectory() as scratch:
        specs = session.signature(signature).inputs
        if inputs:
            samples = list(itertools.islice(read_samples(inputs, specs, mixed=True), _MAX_SAMPLES_KEPT))
        else:
            samples, note = random_inputs(session, signature, shape or ())
            notes.append(note)
        # An old log must survive a failure. Without one, even an interrupted recording is worth keeping.
        place = out if out and not holds_a_log(out, append=append) else scratch
        with sinks.ArrowSink(place, on_full="block") as log:
            masks = [TracingObserver.mask]
            if kernels:
                masks.append(
                    masks[0] ^ EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT
                )
            session.bus.counters.select(None if counters else ())
            span_ns = _SPAN_FOR_A_DIFF_NS // len(masks) if out and runs >= _MIN_RUNS_FOR_A_DIFF else 0
            for mask in masks:
                tracer = _Tracer(log, mask=mask)
                _record(session, signature, itertools.cycle(samples), runs, tracer, span_ns)
            session.bus.counters.select(())
        if error := log.statistics().error:
            raise error
        if out and place != out and (aside := install_log(Path(scratch), out, append=append)):
            notes.append(
                f"The earlier log in {without_keys(out)} is now in its sub-folder {aside}."
                " To add to a log instead, pass --append."
            )
        shown = out if out and append else place
        summary, readings = sinks.summarize(shown), sinks.read_counters(shown)
    print_summary(summary, console)
    if kernels and not summary.kernels.num_rows:
        notes.append("--kernels found none: this model runs no delegate whose kernels can be timed.")
    if counters:
        statistics = [("value", name) for name in ("count", "min", "mean", "max")]
        totals = readings.group_by(["name", "units"], use_threads=False).aggregate(statistics).to_pylist()
        rows = [
            [name, units, *(f"{value:,.0f}" for value in rest)]
            for name, units, *rest in map(dict.values, totals)
        ]
        print_table(console, "Counters", ["name", "units", ">readings", ">min", ">mean", ">max"], rows)
    if summary.runs > runs * len(masks):
        notes.append(
            f"{without_keys(out or '')} already held a log: this summary covers its earlier runs too."
        )
    say_notes(console, notes)  # last, where long tables do not scroll them away


class _Tracer(TracingObserver):
    """Keeps the calls that only warm a plan up out of the log."""

    is_warming = False

    def functions_for(self, hook: str) -> Sequence[Callable[[Any], object]]:
        functions = super().functions_for(hook)
        return [partial(self._write, write) for write in functions] if hook == "on_record" else functions

    def _write(self, write: Callable[[RunRecord], object], record: RunRecord) -> None:
        if not (self.is_warming and record.is_request):
            write(record)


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
    samples: Iterator[Sequence[Any]],
    runs: int,
    tracer: _Tracer,
    span_ns: int = 0,
) -> None:
    """Alternate unobserved runs, the yardstick and observed runs, so that all meet the same machine.

    A quick model gets more unobserved runs, in more rounds, to fill about `span_ns`.
    """

    def serve(count: int, at_least_ns: int = 0) -> int:
        """Return how long the quickest of the runs took, in nanoseconds."""
        durations_ns: list[int] = []
        end_ns = perf_counter_ns() + at_least_ns
        while len(durations_ns) < count or perf_counter_ns() < end_ns:
            sample, start_ns = next(samples), perf_counter_ns()
            session.run(*sample, signature=signature)
            durations_ns.append(perf_counter_ns() - start_ns)
        return min(durations_ns)

    run_ns = serve(_WARMUP_RUNS)
    rounds = min(max(span_ns // run_ns // _RUNS_IN_SHORTEST_ROUND, _MIN_ROUNDS), _MAX_ROUNDS)
    switch, yardstick = _Switch(), Yardstick()
    runs_per_round = min(math.ceil(runs / rounds), _MAX_RUNS_PER_ROUND)
    with session.attach(tracer, sample=switch) as tap, progress_bar("Profiling", runs) as show:
        while tap.active and tap.runs < runs:
            count = min(runs_per_round, runs - tap.runs)
            run_ns = serve(max(count // 2, _MIN_UNOBSERVED_RUNS), span_ns * count // runs)
            for _ in range(_YARDSTICK_READINGS):
                yardstick.measure(session.bus, run_ns)
            tracer.is_warming = True
            with session.attach(BufferedProfiler(1, mask=tracer.mask)):
                serve(_WARMUP_RUNS)
            tracer.is_warming, switch.is_on = False, True
            serve(count)
            switch.is_on = False
            show(advance=count)
        session.bus.counters.capture()
    if tap.error:
        raise tap.error
