"""`tap` on an application's own InferenceSession."""

import copy
import gc
import hashlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from instrument import (
    Bus,
    EndReason,
    Every,
    MinMaxRecorder,
    NonFiniteWatch,
    Runs,
    TracingObserver,
    UsageError,
)
from runtime import PlanError, tap
from runtime.engines.onnxruntime.recorder import KernelTimer
from runtime.engines.twins import MAX_WAITING_RUNS
from sinks import ArrowSink, MinMaxSink, read_events
from tests.conftest import ROOT
from tests.recorder import Recorder
from tests.runtime.engines.onnxruntime.common import (
    OPERATORS,
    TENSORS,
    Listener,
    X,
    dense,
    onnxruntime,
    opened,
    parsed,
)

CONTENT = dense().SerializeToString()
FEEDS = {"x": X}
ENDLESS = """g (float[1] x, int64 n) => (float[1] y) { y = Loop(n, "", x) <body =
    b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Identity(c) z = Neg(a) }> }"""


def plainly(session, options):
    return session.run(output_names=None, input_feed=FEEDS, run_options=options)[0]


def with_lists(session, options):
    return session.run(["y"], {"x": X.tolist()}, options)[0]


def with_ort_values(session, options):
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}
    return session.run_with_ort_values(None, feeds, options)[0].numpy().copy()


def with_iobinding(session, options):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()[0]


def asynchronously(session, options):
    answers = queue.Queue()
    session.run_async(None, FEEDS, lambda outputs, *rest: answers.put((outputs[0].copy(), rest)), 7, options)
    answer, rest = answers.get(timeout=30)
    assert rest == (7, "")
    return answer


class Gate(Listener):
    """Holds the twin up until it is opened."""

    def __init__(self):
        super().__init__(TENSORS)
        self.open, self.inputs = threading.Event(), []

    def on_tensor(self, event):
        assert self.open.wait(30)
        if event.tag == "x":
            self.inputs.append(np.array(event.data))


class Picklable(onnxruntime.InferenceSession):
    def run(self, x):
        return super().run(None, {"x": x})[0]

    def __getstate__(self):
        return {"content": self._model_bytes}

    def __setstate__(self, state):
        self.__init__(state["content"])


@pytest.mark.parametrize("own_options", [False, True])
@pytest.mark.parametrize("call", [plainly, with_lists, with_ort_values, with_iobinding, asynchronously])
def test_each_kind_of_call(call, own_options):
    session = opened(intra_op_num_threads=2)
    options = onnxruntime.RunOptions() if own_options else None
    expected, before = call(session, options), dict(vars(session))
    with tap(session) as tapped:
        assert np.array_equal(call(session, options), expected)
        timer, watcher = Listener(OPERATORS), Listener(TENSORS)
        timing, watching = tapped.attach(timer), tapped.attach(watcher)
        assert np.array_equal(call(session, options), expected)
    assert (type(session), vars(session)) == (onnxruntime.InferenceSession, before)
    assert (timing.runs, timing.reason) == (1, EndReason.CLOSED)
    is_untimed = call is asynchronously
    assert sorted(event.metadata1 for event in timer.operators) == ([] if is_untimed else [0, 1, 2])
    if call is with_iobinding:
        assert (watching.runs, tapped.skipped_runs) == (0, 1)
    else:
        assert np.allclose(watcher.tensors["y"], expected, atol=1e-5)
        assert watcher.tensors["x"].dtype == np.float32


@pytest.mark.parametrize("feeds", [{}, {"x": X[:, :5]}, {"x": X, "z": X}, {"x": "text"}, None])
def test_errors_stay_the_same(feeds):
    session = opened()
    with pytest.raises(Exception) as plain:
        session.run(None, feeds)
    with tap(session) as tapped:
        subscription = tapped.attach(Listener(OPERATORS | TENSORS))
        with pytest.raises(plain.type) as observed:
            session.run(None, feeds)
        session.run(None, FEEDS)
    assert str(observed.value) == str(plain.value)
    assert subscription.error is None and subscription.is_finished and subscription.runs


def test_terminate_stops_a_timed_run():
    session, options = opened(parsed(ENDLESS).SerializeToString()), onnxruntime.RunOptions()
    with tap(session) as tapped:
        subscription = tapped.attach(Listener(OPERATORS))
        threading.Timer(0.02, setattr, [options, "terminate", True]).start()
        with pytest.raises(Exception, match="terminate"):
            session.run(None, {"x": X[0, :1], "n": np.array(10**9)}, options)
    assert subscription.runs == 1 and options.terminate


@pytest.mark.parametrize("period", [1, 3])
def test_threads_and_sessions_share_run_options(tmp_path, monkeypatch, period):
    monkeypatch.chdir(tmp_path)
    sessions, options, bus = [opened(), opened()], onnxruntime.RunOptions(), Bus()
    taps, timer = [tap(session, bus=bus) for session in sessions], Listener(OPERATORS)
    subscription = bus.attach(timer, sample=Every(period))

    def serve(thread):
        for _ in range(30):
            sessions[thread % 2].run(None, {"x": np.ones((thread + 1, 32), np.float32)}, options)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    for tapped in taps:
        tapped.close()
    shapes = [(e.frame.model.index, e.operator.output_shapes) for e in timer.operators if e.operator.covers]
    assert all((shape[0] - 1) % 2 == model for model, (shape,) in shapes)
    assert subscription.runs == len(shapes) == 120 // period
    sessions[0].run(None, FEEDS, options)
    assert list(tmp_path.iterdir()) == []


def test_an_observer_of_beginnings_hears_afterwards():
    session, recorder = opened(), Recorder(OPERATORS)
    with tap(session) as tapped, tapped.attach(recorder):
        session.run(None, FEEDS)
    assert [call[0] for call in recorder.calls[1:-2]] == ["+", "-"] * 3


def test_a_subclass_keeps_its_own_ways():
    session, timer = opened(kind=Picklable), Listener(OPERATORS)
    with tap(session) as tapped:
        subscription = tapped.attach(timer)
        twins = pickle.loads(pickle.dumps(session)), copy.deepcopy(session), session.__class__(CONTENT)
        assert {type(twin) for twin in twins} == {Picklable}
        for other in (*twins, type(session)(CONTENT)):
            other.run(X)
        session.run(X)
    assert (subscription.runs, len(timer.operators), type(session)) == (1, 3, Picklable)


def test_new_providers_and_the_fallback():
    class Failing:
        def __getattr__(self, name):
            return getattr(real, name)

        def run(self, *arguments):
            raise onnxruntime.capi._pybind_state.EPFail("the device is lost")

    session, timer = opened(), Listener(OPERATORS)
    with tap(session) as tapped, tapped.attach(timer):
        session.set_providers(["CPUExecutionProvider"])
        expected = plainly(session, None)
        real, session._sess = session._sess, Failing()
        assert np.array_equal(plainly(session, None), expected)
    assert len(timer.operators) == 6


def test_a_session_keeps_its_own_profile(tmp_path, caplog):
    session = opened(enable_profiling=True, profile_file_prefix=str(tmp_path / "own"))
    with tap(session) as tapped, tapped.attach(timer := Listener(OPERATORS)):
        session.run(None, FEEDS)
    assert "kernel_time" in Path(session.end_profiling()).read_text()
    assert len(timer.operators) == 3 and not caplog.records


@pytest.mark.parametrize("case", ["gone", "replaced", "ort"])
def test_without_a_graph_there_are_kernels(tmp_path, case):
    path = tmp_path / ("m.ort" if case == "ort" else "m.onnx")
    opened(optimized_model_filepath=str(path), graph_optimization_level=onnxruntime.GraphOptimizationLevel(1))
    session, timer = opened(path), Listener(OPERATORS)
    with tap(session) as tapped:
        if case != "ort":
            path.unlink()
        if case == "replaced":
            path.write_bytes(dense(2).SerializeToString())
        tapped.attach(timer)
        refused = tapped.attach(Listener(TENSORS))
        session.run(None, FEEDS)
        assert tapped.describe().notes
    assert timer.operators and isinstance(refused.error, PlanError)


def test_without_the_onnx_package(tmp_path):
    (tmp_path / "m.onnx").write_bytes(CONTENT)
    script = """import sys; sys.modules["onnx"] = None
import numpy, onnxruntime, instrument, runtime
class Printer(instrument.Observer):
    def on_end(self, event): print(event.operator and event.operator.name, event.frame.model.hash)
session = onnxruntime.InferenceSession("m.onnx")
runtime.tap(session).attach(Printer())
session.run(None, {"x": numpy.ones((1, 32), "f")})"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "unmapped" in result.stdout and hashlib.sha256(CONTENT).hexdigest() in result.stdout, result.stderr
    assert "pip install onnx" in result.stderr


def test_a_fault_of_ours_costs_one_warning(monkeypatch, caplog):
    session = opened()
    with tap(session) as tapped:
        subscription = tapped.attach(Listener(OPERATORS))
        monkeypatch.setattr(KernelTimer, "stop_tape", lambda *_: 1 / 0)
        assert np.array_equal(plainly(session, None), plainly(session, None))
    assert len(caplog.records) == 1 and subscription.is_finished


def test_a_busy_twin_skips_and_counts():
    session, gate, timer, x = opened(), Gate(), Listener(OPERATORS), X.copy()
    with tap(session) as tapped:
        watching, timing = tapped.attach(gate), tapped.attach(timer)
        for value in range(MAX_WAITING_RUNS + 5):
            x[:] = value
            session.run(None, {"x": x})
        gate.open.set()
    assert (watching.runs, tapped.skipped_runs, timing.runs) == (MAX_WAITING_RUNS, 5, MAX_WAITING_RUNS + 5)
    assert [x[0, 0] for x in gate.inputs] == list(range(MAX_WAITING_RUNS))
    assert len(timer.operators) == 3 * timing.runs


def test_skipped_runs_do_not_count_towards_a_limit():
    session, gate = opened(), Gate()
    with tap(session) as tapped:
        subscription = tapped.attach(gate, until=Runs(MAX_WAITING_RUNS + 3))
        while subscription.active:
            session.run(None, FEEDS)
            if tapped.skipped_runs > 3:
                gate.open.set()
    assert (len(gate.inputs), subscription.reason) == (MAX_WAITING_RUNS + 3, EndReason.RUNS)


def test_ranges_from_live_traffic_feed_quantize(tmp_path, optap):
    (tmp_path / "m.onnx").write_bytes(CONTENT)
    np.save(tmp_path / "x.npy", X)
    session, gate = opened(tmp_path / "m.onnx"), Gate()
    tapped = tap(session)
    tapped.attach(gate)
    with MinMaxSink(tmp_path / "ranges") as sink, tapped.attach(MinMaxRecorder(sink)):
        for _ in range(10):
            session.run(None, FEEDS)
        threading.Timer(0.1, gate.open.set).start()
    assert sink.statistics().written == 10
    assert hashlib.sha256(CONTENT).hexdigest() in "".join(p.read_text() for p in tmp_path.glob("ranges?*"))
    optap("quantize", "m.onnx", "--ranges", "ranges", "--out", "q.onnx", "--force", "--inputs", "x.npy")
    assert np.allclose(plainly(opened(tmp_path / "q.onnx"), None), plainly(session, None), atol=0.5)


def test_two_taps_share_a_bus_and_the_first_nan_is_found():
    session = opened(parsed("g (float[N, 32] x) => (float[N, 32] y) { y = Log(x) }").SerializeToString())
    first, second, watch = tap(session), tap(session), NonFiniteWatch()
    staying = first.attach(Listener(OPERATORS))
    second.attach(watch)
    session.run(None, FEEDS)
    second.close()
    assert watch.finding.tensor.operator_type == "Log" and first.bus is second.bus
    session.run(None, FEEDS)
    assert staying.runs == 2
    with tap(session, bus=Bus()):
        assert first.closed
    assert type(session) is onnxruntime.InferenceSession
    with pytest.raises(UsageError, match="closed"):
        first.attach(watch)


@pytest.mark.parametrize("wrong", ["m.onnx", None, onnxruntime.InferenceSession])
def test_a_wrong_object(wrong):
    with pytest.raises(UsageError, match=r"onnxruntime\.InferenceSession"):
        tap(wrong)


def test_the_session_is_freed_at_once_but_not_under_a_kept_method():
    session = opened()
    tapped, alive = tap(session), weakref.ref(session)
    subscription = tapped.attach(Listener(OPERATORS | TENSORS))
    gc.disable()
    try:
        run = session.run
        del session
        run(None, FEEDS)
        del run
        assert alive() is None
    finally:
        gc.enable()
    assert tapped.closed and (subscription.runs, subscription.reason) == (1, EndReason.CLOSED)


def test_a_dropped_tap_goes_on_and_a_kept_method_outlasts_it():
    session, bus = opened(), Bus()
    tap(session, bus=bus)
    gc.collect()
    subscription, run = bus.attach(Listener(OPERATORS)), session.run
    run(None, FEEDS)
    tap(session).close()
    run(None, FEEDS)
    tap(session, bus=Bus()).close()
    run(None, FEEDS)
    assert subscription.runs == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_the_twin_is_behind():
    session, gate, timer = opened(), Gate(), Listener(OPERATORS)
    with tap(session) as tapped:
        tapped.attach(gate)
        tapped.attach(timer)
        session.run(None, FEEDS)
        time.sleep(0.05)
        if not (pid := os.fork()):
            try:
                gate.open, timer.operators = threading.Event(), []
                gate.open.set()
                session.run(None, FEEDS)
                tapped.close()
                os._exit((len(gate.inputs), len(timer.operators)) != (1, 3))
            finally:
                os._exit(2)
        gate.open.set()
    assert os.waitpid(pid, 0)[1] == 0 and len(gate.inputs) == 1


def test_magika_untouched(tmp_path):
    identifier, text = pytest.importorskip("magika").Magika(), b"def f(x):\n    return x + 1\n" * 20
    expected = identifier.identify_bytes(text)
    with (
        tap(identifier._onnx_session, name="magika") as tapped,
        MinMaxSink(tmp_path / "ranges") as ranges,
        ArrowSink(tmp_path / "log") as log,
    ):
        tapped.attach(TracingObserver(log))
        tapped.attach(MinMaxRecorder(ranges))
        results = [identifier.identify_bytes(text) for _ in range(3)]
    assert {(result.output.label, result.score) for result in results} == {("python", expected.score)}
    assert ranges.statistics().written == log.statistics().written == 3
    assert any("Conv" in tag for tag in read_events(tmp_path / "log")["tag"].to_pylist())
