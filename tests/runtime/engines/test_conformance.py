"""What holds for every engine, the toy one included, in a Session and under a tap."""

import gc
import itertools
import logging
import os
import pkgutil
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pytest

import optap
from tests import models, toy
from tests.conftest import ROOT

OPERATORS = optap.EventType.OPERATOR_INVOKE_EVENT
ENGINES = optap.EngineRegistry(toy.ToyEngine)
BUS_CODE = f"{ROOT / 'instrument'}{os.sep}", f"{ROOT / 'sinks'}{os.sep}"
OWN_CODE = *BUS_CODE, f"{ROOT / 'runtime'}{os.sep}"
FITS, FAILS = models.ints(1), models.ints(9)


class Served(NamedTuple):
    """A model behind one of the two ways in."""

    way: Any
    """The Session or the Tap."""
    run: Callable
    """It takes one array, and returns a list of arrays."""
    good: np.ndarray = FITS
    bad: np.ndarray = FAILS
    """An input that fits the model, and that its engine fails on."""
    error: Any = optap.InferenceError


@cache
def onnx_lookup():
    onnx = pytest.importorskip("onnx")
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        lookup (int32[1] i) => (float[1] y) <float[3] table = {1, 2, 3}> {
            found = Gather(table, i)
            y = Tanh(found)
        }""").SerializeToString()


litert_lookup = cache(models.lookup)
TOY_INPUTS = models.noise(1, 4), np.full((1, 4), np.nan, np.float32)


def in_session(content, *inputs):
    session = optap.Session(content, optap.Config(threads=1), engines=ENGINES)
    session.prepare()
    return Served(session, session.run, *inputs)


def tapped_litert():
    from ai_edge_litert.interpreter import Interpreter

    interpreter, turn = Interpreter(model_content=litert_lookup()), threading.RLock()
    tap = optap.tap(interpreter)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def run(x):
        with turn:  # an Interpreter serves one thread at a time
            interpreter.set_tensor(source, x)
            interpreter.invoke()
            return [interpreter.get_tensor(result)]

    return Served(tap, run, error=RuntimeError)


def tapped_onnxruntime():
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(onnx_lookup(), options, ["CPUExecutionProvider"])
    error = ort.capi.onnxruntime_pybind11_state.InvalidArgument
    return Served(optap.tap(session), lambda x: session.run(None, {"i": x}), error=error)


def tapped_torch():
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding.from_pretrained(torch.arange(6.0).reshape(3, 2))
    module = torch.nn.Sequential(table, torch.nn.Tanh())
    return Served(optap.tap(module), lambda x: [module(torch.from_numpy(x)).numpy()], error=IndexError)


def tapped_toy():
    model = toy.Model(toy.MODEL)
    return Served(optap.tap(model, engines=ENGINES), lambda x: [model.predict(x)], *TOY_INPUTS, ValueError)


WAYS = {
    "litert session": lambda: in_session(litert_lookup()),
    "onnxruntime session": lambda: in_session(onnx_lookup()),
    "toy session": lambda: in_session(toy.MODEL, *TOY_INPUTS),
    "litert tap": tapped_litert,
    "onnxruntime tap": tapped_onnxruntime,
    "torch tap": tapped_torch,
    "toy tap": tapped_toy,
}


@pytest.fixture(params=WAYS)
def load(request):
    return WAYS[request.param]


@pytest.fixture
def served(load):
    served = load()
    with served.way:
        yield served


class Live(optap.Observer):
    def on_begin(self, event):
        pass


class Keeper(optap.Observer):
    def __init__(self):
        self.arrays = []

    def on_tensor(self, event):
        self.arrays.append(event.data)


class Records(optap.Observer):
    mask = OPERATORS | optap.EventType.DEFAULT

    def __init__(self):
        self.records = []

    def on_record(self, record):
        self.records.append(record)

    @property
    def calls(self):
        return [record for record in self.records if record.is_request]


def operators_of(record):
    return [event.tag for event in record.events if event.type == OPERATORS]


@pytest.mark.parametrize("observers", [[optap.BufferedProfiler], [Live], [Keeper], [Keeper, Live]])
def test_the_answer_is_the_same_whoever_listens(served, observers):
    expected = served.run(served.good)
    subscriptions = [served.way.attach(observer(), sample=optap.Every(2)) for observer in observers]
    for _ in range(4):
        models.assert_identical(served.run(served.good), expected)
    served.way.close()  # it waits for a tap's twin
    assert {(each.error, each.runs) for each in subscriptions} == {(None, 2)}


def test_every_call_has_one_record_whether_it_is_sampled_or_fails(served):
    served.way.attach(heard := Records(), sample=optap.Every(2))
    for _ in range(2):
        served.run(served.good)
    for _ in range(2):
        with pytest.raises(served.error):
            served.run(served.bad)
    calls = heard.calls
    assert [(bool(call.weight), bool(call.status)) for call in calls] == [(1, 0), (0, 0), (1, 1), (0, 1)]
    assert {call.input_shapes for call in calls} == {(served.good.shape,)}
    assert operators_of(calls[0]) and not operators_of(calls[1])


@pytest.mark.parametrize("first_call", ["sampled", "skipped", "idle"])
def test_only_a_models_first_call_is_cold(served, first_call):
    if first_call == "idle":
        served.run(served.good)
    served.way.attach(heard := Records(), sample=optap.Every(1, warmup=int(first_call == "skipped")))
    for _ in range(3):
        served.run(served.good)
    assert [call.cold for call in heard.calls] == [first_call != "idle", False, False]


def test_two_observers_get_the_same_operators_and_times(served):
    first, second = (served.way.attach(Records()).observer for _ in range(2))
    for _ in range(3):
        served.run(served.good)
    one, other = (
        [[(event.tag, event.start_ns, event.duration_ns) for event in call.events] for call in heard.calls]
        for heard in (first, second)
    )
    assert one == other and len(one) == 3 and all(map(operators_of, first.calls))


def test_threads_get_whole_runs_and_exactly_as_many_as_asked(served):
    expected, profiler = served.run(served.good), optap.BufferedProfiler(mask=OPERATORS)
    subscription = served.way.attach(profiler, sample=optap.Every(3), until=optap.Runs(20))
    served.way.attach(heard := Records(), sample=optap.Every(7))
    with ThreadPoolExecutor(6) as threads:
        for outputs in threads.map(served.run, [served.good] * 200):
            models.assert_identical(outputs, expected)
    sizes = Counter(event.run for event in profiler.events)
    assert (subscription.runs, len(sizes), len(set(sizes.values())), len(heard.calls)) == (20, 20, 1, 200)


def test_failures_reach_the_caller_unchanged_and_are_counted_whether_observed_or_not(served, tmp_path):
    with pytest.raises(served.error) as plain:
        served.run(served.bad)
    with optap.ArrowSink(tmp_path) as log:
        subscription = served.way.attach(optap.TracingObserver(log), sample=optap.Every(3))
        for _ in range(3):
            with pytest.raises(served.error) as observed:
                served.run(served.bad)
            # LiteRT's message begins with those of the interpreter's earlier failures.
            assert observed.type is plain.type and str(observed.value).endswith(str(plain.value))
        served.run(served.good)
        assert subscription.active
    (section,) = optap.summarize(tmp_path).sections.to_pylist()
    assert (section["failed_runs"], section["unobserved_failed_runs"], section["count"]) == (1, 2, 1)


def test_only_the_first_call_is_cold_and_unsampled_calls_carry_what_sampled_ones_do(load, tmp_path):
    served, warm = load(), load()
    warm.run(warm.good)
    with optap.ArrowSink(tmp_path) as log, served.way, warm.way:
        for each in served, warm:
            each.way.attach(optap.TracingObserver(log), sample=optap.Every(2, warmup=1))
        with optap.request("job", tenant="eu"):
            for each in served, served, served, warm:
                each.run(each.good)
    calls = optap.read_calls(tmp_path).sort_by("start_ns").to_pylist()
    assert [call["cold"] for call in calls] == [True, False, False, False]
    assert [call["observed"] for call in calls] == [False, True, False, False]
    for name in "model", "request", "thread", "input_shapes", "attributes":
        assert calls[0][name] == calls[1][name] == calls[2][name] not in (None, []), name


def profiled(request, hook):
    """Return what the request returns or raises, with `hook` as the profile function."""
    gc.disable()  # Python ignores an exception in a finalizer, which other tests' garbage may have
    sys.setprofile(hook)
    try:
        return request()
    except BaseException as error:
        return error
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.fixture
def inspections(audience, monkeypatch):
    """The clock says when a call is inspected. Here every call is, or none."""
    monkeypatch.setattr("instrument.core.publisher.FIRST_GAP_NS", 0)
    monkeypatch.setattr("instrument.core.publisher.LONGEST_GAP_NS", 0)
    if audience != "inspected":
        monkeypatch.setattr(optap.Publisher, "_inspect", lambda *_: None)


class Deadline(Exception):
    """What a service's SIGALRM handler raises."""


@pytest.mark.parametrize(
    ("audience", "interruption"),
    [
        ("records", KeyboardInterrupt),
        ("records", Deadline),
        ("skipped", Deadline),
        ("live", Deadline),
        ("inspected", Deadline),
    ],
)
@pytest.mark.usefixtures("inspections")
def test_a_signals_exception_at_any_moment_reaches_the_caller(served, audience, interruption, caplog):
    request = partial(served.run, served.good)
    served.way.attach(Records(), sample=optap.Every(10**6 if audience == "skipped" else 1))
    if audience == "live":
        served.way.attach(Live())
    expected, _ = request(), request()
    for moment in itertools.count():
        steps, fired = itertools.count(), []

        def handler(frame, what, _, moment=moment, steps=steps, fired=fired):
            # These are the points at which Python runs a signal's handler.
            is_moment = what in ("call", "c_return") and frame.f_code.co_filename.startswith(OWN_CODE)
            if is_moment and next(steps) == moment:
                fired.append(f"{what} in {frame.f_code.co_qualname}, line {frame.f_lineno}")
                raise interruption

        outcome = profiled(request, handler)
        if not fired:
            break
        assert type(outcome) is interruption, fired
        with served.way.attach(heard := Records()):
            models.assert_identical(request(), expected)
        assert [bool(operators_of(call)) for call in heard.calls] == [True], fired
        request()  # it finds the routing anew, which the next round would otherwise do
    assert moment > 5 and not caplog.records


# A guard cannot catch a fault that comes before its own first line.
GUARDS = {
    "Publisher.begin",
    "Publisher.end",
    "Probe.record",
    "Dispatcher._run_beside",
    "Dispatcher._note_serving_run",
    "TimedRecording.enter",
    "TimedRecording.leave",
    "LiveRecording.enter",
    "LiveRecording.leave",
}
# What these raise is taken for a fault in the inputs, which the engine itself reports.
READERS_OF_INPUTS = (
    "_interpreter_shapes",
    "_input_tensors",
    "TapRecorder._copy_inputs",
    "SessionRecorder._copy_inputs",
    "SessionRecorder._copied",
    "fed_array",
)
NATIVE_RUNS = {
    "litert": "ai_edge_litert._pywrap_litert_interpreter_wrapper.InterpreterWrapper.Invoke",
    "onnxruntime": "onnxruntime.capi.onnxruntime_pybind11_state.InferenceSession.run",
    "torch": "torch.nn.Embedding.forward",
    "toy": "tests.toy.Model.predict",
}


@pytest.fixture
def native_runs(request, load, monkeypatch):
    """Gets an entry each time that the engine runs a model on the test's thread."""
    load().way.close()  # it skips the test if the engine is missing
    target, runs = NATIVE_RUNS[request.node.callspec.params["load"].split()[0]], []
    original = pkgutil.resolve_name(target)

    def counted(*arguments):
        runs.extend([target] * (threading.current_thread() is threading.main_thread()))
        return original(*arguments)

    monkeypatch.setattr(target, counted)
    return runs


def steps_of(request, is_deep=True):
    """List optap's functions that it calls. Unless `is_deep`, leave out those that only the bus calls."""
    calls = []
    profiled(
        request, lambda frame, what, _: what == "call" and calls.append((frame.f_code, frame.f_back.f_code))
    )
    return [
        code
        for code, caller in calls
        if code.co_filename.startswith(OWN_CODE)
        and (is_deep or not all(each.co_filename.startswith(BUS_CODE) for each in (code, caller)))
    ]


def run_with_fault_in(code, request, met):
    def hook(frame, what, argument):
        if what == "call" and frame.f_code is code:
            del frame  # an exception from a function that has the running frame counts as a signal's
            met.append(code)
            raise ZeroDivisionError("planted")

    return profiled(request, hook)


@pytest.mark.parametrize("audience", ["records", "skipped", "live", "tensors"])
@pytest.mark.usefixtures("inspections")
def test_a_fault_in_any_step_of_ours_costs_one_warning_and_no_request(load, audience, native_runs, caplog):
    def observed():
        """Its first run is over, and the next is the first that the observer hears."""
        served = load()
        served.run(served.good)
        observer = {"live": Live, "tensors": Keeper}.get(audience, Records)()
        served.way.attach(observer, sample=optap.Every(1, warmup=9 * (audience == "skipped")))
        return served, partial(served.run, served.good)

    plain, is_usual = load(), audience in ("records", "skipped")
    expected = plain.run(plain.good)
    serving = steps_of(partial(plain.run, plain.good))  # these are the request itself
    runs_twins = isinstance(plain.way, optap.Session) and not is_usual
    served, request = observed()
    with served.way:
        steps = dict.fromkeys(steps_of(request, is_usual) + steps_of(request, is_usual))
    met, harmful = [], {}
    for code in (code for code in steps if code not in serving and code.co_qualname not in GUARDS):
        served, request = observed()
        caplog.clear()
        native_runs.clear()
        with served.way:
            outcomes = [run_with_fault_in(code, request, met) for _ in range(3)]
        failures = sum(isinstance(outcome, BaseException) for outcome in outcomes)
        warnings = sum(record.levelno >= logging.WARNING for record in caplog.records)
        due = int(code in met and not code.co_qualname.startswith(READERS_OF_INPUTS))
        if failures or warnings != due or (len(native_runs) != 3 and not runs_twins):
            harmful[code.co_qualname] = f"{failures} failures, {warnings} warnings, {len(native_runs)} runs"
        for outcome in () if failures else outcomes:
            models.assert_identical(outcome, expected)
    assert met and not harmful


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_inside_a_run_logs_its_own_runs(served, tmp_path):
    with optap.ArrowSink(tmp_path) as log:
        served.way.attach(optap.TracingObserver(log))
        expected = served.run(served.good)
        with served.way.bus.run():
            if not (child := os.fork()):
                try:
                    for _ in range(5):
                        models.assert_identical(served.run(served.good), expected)
                    log.close()
                finally:
                    os._exit(0)
        os.waitpid(child, 0)
    assert optap.summarize(tmp_path).runs == 1 + 1 + 5


@pytest.mark.parametrize("load", [way for way in WAYS if way.endswith("session")], indirect=True)
def test_logs_ranges_telemetry_and_counters_work_in_a_session(served, tmp_path):
    log, ranges = optap.ArrowSink(tmp_path / "log"), optap.MinMaxSink(tmp_path / "minmax.bin")
    with log, ranges, served.way as session:
        session.bus.counters.select(period_us=10**9)
        for observer in (optap.MinMaxRecorder(ranges), optap.TracingObserver(log)):
            with session.attach(observer):
                (output,) = session.run(served.good)
                session.bus.counters.capture()
        (model,) = session.describe()
    found = optap.read_ranges(ranges.path).ranges("absolute").values()
    assert (output.min(), output.max()) in found
    assert optap.summarize(log.path).operators["type"].to_pylist() == [op.type for op in model.operators]
    assert "Prepare" in optap.read_events(log.path)["tag"].to_pylist()
    assert f"{model.backends[0].name} calls" in optap.read_counters(log.path)["name"].to_pylist()


@pytest.fixture
def with_toy_installed(tmp_path):
    """Gives a function that runs the command where an entry point names the toy, and returns its output."""
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    entry = "[optap.engines]\ntests.toy.Model = tests.toy:ToyEngine\n"
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text(entry)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    return lambda *arguments: subprocess.check_output(
        [sys.executable, "-m", "optap", *arguments], cwd=tmp_path, env=environment, text=True
    )


def test_a_command_opens_the_file_of_an_engine_from_an_entry_point(with_toy_installed, tmp_path):
    (tmp_path / "model.toy").write_bytes(toy.MODEL)
    assert "reciprocal" in with_toy_installed("profile", "model.toy", "--runs", "5")


def test_optap_run_sees_the_class_that_an_entry_point_names(with_toy_installed, tmp_path):
    program = """import numpy
from tests import toy
model = toy.Model(toy.MODEL)
for _ in range(5):
    model.predict(numpy.ones(4))"""
    with_toy_installed("run", "--out", "log", "--", sys.executable, "-c", program)
    assert "reciprocal" in optap.read_events(tmp_path / "log")["tag"].to_pylist()
