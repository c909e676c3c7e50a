"""Every observer, on every executor, backend and kind of model."""

import json

import numpy as np
import pytest

from instrument import (
    BufferedProfiler,
    Bus,
    Every,
    MinMaxRecorder,
    NonFiniteWatch,
    ProfileObserver,
    TracingObserver,
)
from runtime import Config, Session
from runtime.training import Trainer
from sinks import ArrowSink, ChromeTraceSink, ExecTimeSink, MinMaxSink, read_ranges, summarize
from tests import models
from tests.recorder import OPERATOR

RUNS = 8

# For each: how to make it, and the operator types that a run with a positive input holds.
MODELS = {
    "branches": (lambda folder: models.two_branches(4), {"FULLY_CONNECTED", "ADD"}),
    "if": (lambda folder: models.conditional(), {"SUM", "GREATER", "IF", "MUL"}),
    "while": (lambda folder: models.loop(), {"WHILE", "LESS", "ADD", "TANH", "CONCATENATION", "NEG"}),
    "state": (
        lambda folder: models.accumulator(),
        {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ADD", "ASSIGN_VARIABLE", "NEG"},
    ),
    "package": (
        lambda folder: models.package(folder, models.chain("NEG"), models.chain("ABS")),
        {"NEG", "ABS"},
    ),
}
FLOAT_TENSORS = {"branches": 7, "if": 5, "while": 7, "state": 4, "package": 4}


def buffered(folder):
    profiler = BufferedProfiler(mask=OPERATOR)
    yield profiler
    yield {event.tag for event in profiler.events}


def log(folder):
    with ArrowSink(folder / "log") as sink:
        yield TracingObserver(sink)
    yield set(summarize(folder / "log").operators["type"].to_pylist())


def trace(folder):
    with ChromeTraceSink(folder / "trace.json") as sink:
        yield TracingObserver(sink)
    yield {e["name"] for e in json.loads(sink.path.read_text()) if e.get("cat") == "operator_invoke"}


def profile(folder):
    yield ProfileObserver(ExecTimeSink(folder / "times.json"))
    yield {name for types in json.loads((folder / "times.json").read_text()).values() for name in types}


def ranges(folder):
    with MinMaxSink(folder / "minmax.bin") as sink:
        yield MinMaxRecorder(sink)
    recording = read_ranges(sink.path)
    assert recording.runs == RUNS // 2
    yield len(recording.extremes)


def non_finite(folder):
    watch = NonFiniteWatch()
    yield watch
    yield watch.finding


@pytest.mark.parametrize("observe", [buffered, log, trace, profile, ranges, non_finite])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("backend", ["xnnpack", "litert", "numpy"])
@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_it_sees_every_operator_and_changes_no_answer(executor, backend, kind, observe, tmp_path):
    make, types = MODELS[kind]
    model, steps = make(tmp_path / "package"), observe(tmp_path)
    config = Config(executor=executor, backends=[backend])
    with (
        Session(model, config, bus=Bus(strict=True)) as session,
        Session(model, Config(backends=[backend])) as plain,
    ):
        tap = session.attach(next(steps), sample=Every(4, burst=2))
        for seed in range(RUNS):
            x = np.abs(models.noise(1, 4, seed=seed))
            models.assert_identical(session.run(x), plain.run(x))
    assert (tap.runs, tap.error) == (RUNS // 2, None)
    if executor == "linear" and backend != "numpy" and observe is not profile:
        types = types - {"CALL_ONCE"}  # the serving interpreter ran it when it was built
    assert next(steps) == {ranges: FLOAT_TENSORS[kind], non_finite: None}.get(observe, types)


@pytest.mark.parametrize("observe", [buffered, log, trace, profile, ranges, non_finite])
@pytest.mark.parametrize("backend", ["xnnpack", "litert", "numpy"])
@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_it_sees_training_and_changes_no_loss(executor, backend, observe, tmp_path):
    config, steps = Config(executor=executor, backends=[backend]), observe(tmp_path)
    with Session(models.two_branches(4), config, bus=Bus(strict=True)) as session:
        watched, plain = (Trainer(s, last=3) for s in (session, Session(models.two_branches(4), config)))
        tap = session.attach(next(steps), sample=Every(4, burst=2))
        for seed in range(RUNS):
            x = models.noise(3, 4, seed=seed)
            assert watched.step(x, x) == plain.step(x, x)
    types = {"FULLY_CONNECTED", "ADD", "MSE_LOSS"}
    by_phase = types | {"ADD_BACKWARD", "FULLY_CONNECTED_BACKWARD", "FULLY_CONNECTED_UPDATE"}
    assert (tap.runs, next(steps)) == (
        RUNS // 2,
        {ranges: 7, non_finite: None, profile: by_phase}.get(observe, types),
    )
