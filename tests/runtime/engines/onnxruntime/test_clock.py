"""The clock: whose kernels it hears, what it costs the process, and what happens where it cannot hear."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

from instrument import LAUNCH_SUFFIX, EventType, Status
from runtime import Config, Session, tap
from runtime.engines.onnxruntime import clock
from runtime.engines.onnxruntime.recorder import KernelTimer
from tests.conftest import ROOT
from tests.runtime.engines.onnxruntime.common import (
    OPERATORS,
    Listener,
    X,
    dense,
    onnxruntime,
    opened,
    parsed,
)

FEEDS = {"x": X}
DENSE_TAGS = ["FusedGemm", "Add", "Relu"]
FOLDING = parsed("g (float[1] x) => (float[1] y) { c = Sin(w) y = Mul(x, c) }", w=np.ones(1, np.float32))
LOOP = parsed("""g (float[1] x, int64 n) => (float[1] y) { last = Loop(n, , x) <body =
    b (int64 i, bool c, float[1] a) => (bool d, float[1] z) { d = Or(c, c) z = Neg(a) }> y = Exp(last) }""")
InferenceSession = onnxruntime.InferenceSession


def tags(listener):
    return [event.tag for event in listener.operators]


def in_child(script, tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString())
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture
def timed():
    session, listener = opened(), Listener(OPERATORS)
    with tap(session) as tapped, tapped.attach(listener):
        yield session, listener


def test_each_thread_gets_its_own_kernels_and_shapes(timed):
    session, listener = timed
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: session.run(None, {"x": np.ones((rows, 32), "f")}), range(1, 101)))
    kernels = [event.operator for event in listener.operators if event.metadata1 == 0]
    assert sorted(kernel.output_shapes[0][0] for kernel in kernels) == list(range(1, 101))
    assert all(k.input_shapes == ((k.output_shapes[0][0], 32), (32, 16), (16,)) for k in kernels)


def test_bound_inputs_have_their_own_shapes(timed):
    session, listener = timed
    for rows in (3, 1, 3):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(X[:rows]))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
    assert [event.operator.output_shapes[0][0] for event in listener.operators[::3]] == [3, 1, 3]


def test_other_sessions_and_constant_folding_are_not_heard(timed, monkeypatch):
    session, listener = timed
    original, other, other_listener = InferenceSession.run, opened(), Listener(OPERATORS)

    def run(self, *args):
        if self is session:
            original(opened(FOLDING.SerializeToString()), None, {"x": X[0, :1]})
            other.run(None, {"x": X[:1]})
        return original(self, *args)

    monkeypatch.setattr(InferenceSession, "run", run)
    with tap(other) as tapped, tapped.attach(other_listener):
        session.run(None, FEEDS)
    for heard, rows in ((listener, 3), (other_listener, 1)):
        assert (tags(heard), heard.operators[0].operator.output_shapes) == (DENSE_TAGS, ((rows, 16),))


def test_a_session_at_the_address_of_a_dead_one_has_its_own_kernels():
    for operator in ("Neg", "Abs", "Exp") * 3:
        session = opened(
            parsed(f"g (float[3, 32] x) => (float[3, 32] y) {{ y = {operator}(x) }}").SerializeToString()
        )
        with tap(session) as tapped, tapped.attach(listener := Listener(OPERATORS)):
            session.run(None, FEEDS)
        assert tags(listener) == [operator]
        del session


def test_a_long_loop_keeps_its_time_and_the_kernels_after_it(caplog):
    session, listener = opened(LOOP.SerializeToString()), Listener(OPERATORS)
    with tap(session) as tapped, tapped.attach(listener):
        session.run(None, {"x": X[0, :1], "n": np.array(20_000)})
    loop, last = (event for event in listener.operators if event.metadata2 == 0)
    inside = [event for event in listener.operators if event.parent is loop]
    assert (loop.tag, last.tag, len(inside)) == ("Loop", "Exp", 2**14)
    assert inside[-1].start_ns < loop.start_ns + loop.duration_ns <= last.start_ns
    assert "called 40002 kernels, and only 16386 have events" in caplog.text


def test_shapes_that_depend_on_the_data_are_those_of_each_run():
    model = parsed("g (float[4] x) => (int64[1, N] y) { a = Relu(x) found = NonZero(a) y = Neg(found) }")
    session, listener, counts = opened(model.SerializeToString()), Listener(OPERATORS), (1, 3, 3, 1, 0, 4)
    with tap(session) as tapped, tapped.attach(listener):
        for count in counts:
            session.run(None, {"x": np.float32(np.arange(4) < count)})
    shapes = [event.operator.output_shapes[0] for event in listener.operators]
    assert shapes == [shape for count in counts for shape in ((4,), (1, count), (1, count))]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Reshape(x, sizes)",
        "a = ConstantOfShape(n)",
        "one = Size(n) stop = Squeeze(n) last = Add(stop, one) r = Range(one, last, one) a = Cast<to=1>(r)",
        "a, places = TopK(x, n)",
        """two = Constant<value_int=2>() c = Less(n, two) a = If(c) <
            then_branch = t () => (float[1] p) { p = ReduceSum(x) },
            else_branch = e () => (float[2] q) { q = Neg(x) }>""",
    ],
    ids=["Reshape", "ConstantOfShape", "Range", "TopK", "If"],
)
def test_sizes_that_an_input_gives_are_those_of_each_run(nodes):
    sizes = "rest = Constant<value_ints=[-1]>() sizes = Concat<axis=0>(n, rest)"
    model = parsed(f"g (float[2] x, int64[1] n) => (float[] y) {{ {sizes} {nodes} y = Exp(a) }}")
    session, listener = opened(model.SerializeToString()), Listener(OPERATORS)
    with tap(session) as tapped, tapped.attach(listener):
        answers = [session.run(None, {"x": X[0, :2], "n": np.array([n])})[0] for n in (1, 2, 2, 1, 2)]
    shapes = [event.operator.output_shapes[0] for event in listener.operators if event.tag == "Exp"]
    assert shapes == [answer.shape for answer in answers] and shapes[0] != shapes[1]


def test_a_kernel_that_throws_is_blamed_and_the_next_run_is_whole():
    model = parsed("g (float[3, 32] x, int64[1] n) => (float[N] y) { a = Neg(x) y = Reshape(a, n) }")
    session, listener = opened(model.SerializeToString()), Listener(OPERATORS | EventType.DEFAULT)
    with tap(session) as tapped, tapped.attach(listener):
        with pytest.raises(Exception, match="Reshape"):
            session.run(None, {"x": X, "n": np.array([5])})
        session.run(None, {"x": X, "n": np.array([96])})
    assert [event.status for event in listener.operators] == [0, Status.ERROR, Status.ERROR, 0, 0, 0]
    assert listener.operators[4].operator.output_shapes == ((96,),)


@pytest.mark.parametrize("method", ["start", "stop_tape"])
def test_the_call_after_an_interrupted_one_is_whole(timed, monkeypatch, method):
    session, listener = timed
    original = getattr(KernelTimer, method)

    def interrupted(*arguments):
        if method == "start":
            original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KernelTimer, method, interrupted)
        session.run(None, FEEDS)
    InferenceSession.run(session, None, FEEDS)  # it is unobserved, and finds the tape still on
    session.run(None, FEEDS)
    assert tags(listener) == DENSE_TAGS


def test_threads_and_sessions_leave_no_memory_or_descriptor(timed):
    session, listener = timed
    process = psutil.Process()

    def serve_on_new_threads(count):
        for _ in range(count):
            thread = threading.Thread(target=session.run, args=(None, FEEDS))
            thread.start()
            thread.join()
        return process.memory_info().vms, process.num_fds()

    size_bytes, descriptors = serve_on_new_threads(10)
    others = [opened() for _ in range(5)]
    for other in others:
        tap(other).attach(Listener(OPERATORS))
        other.run(None, FEEDS)
    later_bytes, later_descriptors = serve_on_new_threads(200)
    assert later_bytes - size_bytes < 300e6  # their tapes would take 670 MB of addresses
    assert later_descriptors <= descriptors and len(listener.operators) == 3 * 210


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_goes_on_timing(timed):
    session, listener = timed
    session.run(None, FEEDS)
    if not (pid := os.fork()):
        try:
            session.run(None, {"x": X[:1]})
            os._exit(listener.operators[3].operator.output_shapes != ((1, 16),))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def test_nothing_changes_until_operators_are_wanted_and_greenlets_keep_their_tapes(tmp_path):
    pytest.importorskip("gevent")
    script = """from gevent import monkey; monkey.patch_all()
import gevent, numpy, onnxruntime, instrument, runtime
from runtime.engines.onnxruntime.clock import installed_clock
from runtime.engines.onnxruntime.engine import OnnxEngine
class Printer(instrument.Observer):
    def on_end(self, event):
        if event.tag == "FusedGemm": print(event.operator.output_shapes[0][0])
def serve(rows): session.run(None, {"x": numpy.ones((rows, 32), "f")})
def is_loaded(): return bool(installed_clock.cache_info().currsize)
OnnxEngine.warm_up()
session = onnxruntime.InferenceSession("m.onnx")
tap = runtime.tap(session)
tap.attach(instrument.BufferedProfiler(mask=instrument.EventType.DEFAULT))
serve(1)
print(is_loaded())
tap.attach(Printer())
print(is_loaded())
gevent.joinall([gevent.spawn(serve, rows) for rows in (1, 2, 3)])
original = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *arguments: (gevent.sleep(0), original(*arguments))[1]
gevent.joinall([gevent.spawn(serve, rows) for rows in (4, 5)])
serve(6)"""
    # The two calls that overlap on one thread cannot be told apart, so neither gets the other's kernels.
    assert in_child(script, tmp_path) == ["False", "True", "1", "2", "3", "6"]


@pytest.mark.parametrize("cause", ["ORT_PARALLEL", "C compiler"])
def test_where_the_clock_cannot_hear(cause, monkeypatch, request, tmp_path, caplog):
    settings = {}
    if cause == "ORT_PARALLEL":
        settings = {"execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL, "inter_op_num_threads": 2}
    else:
        monkeypatch.setattr(clock, "_LIBRARY", tmp_path / "missing.so")
        for function in (clock.why_no_clock, clock.installed_clock):
            function.cache_clear()
            request.addfinalizer(function.cache_clear)
    session = opened(**settings)
    with tap(session) as tapped, Session(dense().SerializeToString(), Config(onnx_options=settings)) as own:
        for _ in range(2):
            with tapped.attach(whole := Listener(OPERATORS | EventType.DEFAULT)):
                session.run(None, FEEDS)
            with own.attach(stepped := Listener(OPERATORS)):
                own.run(X)
            assert [(event.type, event.plan) for event in whole.operators] == [(EventType.DEFAULT, "fused")]
            assert [event.plan for event in stepped.operators] == ["stepwise"] * 3
        assert cause in tapped.describe().notes[-1]
    assert [cause in record.getMessage() for record in caplog.records] == [True, True]


def test_kernels_on_an_accelerator_are_launch_times():
    session = opened()
    session._providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with tap(session) as tapped, tapped.attach(listener := Listener(OPERATORS)):
        session.run(None, FEEDS)
    assert {event.plan for event in listener.operators} == {"timed" + LAUNCH_SUFFIX}


@pytest.mark.parametrize("is_before_the_tap", [True, False])
@pytest.mark.parametrize("place", ["class", "subclass", "instance", "mock"])
def test_the_programs_own_patch_gets_its_arguments_and_is_observed_once(place, is_before_the_tap, request):
    kind = type("Own", (InferenceSession,), {})
    session, seen, listener = opened(kind=kind), [], Listener(OPERATORS)

    def patch():
        target = {"class": InferenceSession, "subclass": kind}.get(place, session)
        original = target.run

        def run(*args, **kwargs):
            seen.append((args[target is not session :], kwargs))
            return original(*args)

        patcher = mock.patch.object(target, "run", mock.Mock(side_effect=run) if place == "mock" else run)
        patcher.start()
        request.addfinalizer(patcher.stop)

    if is_before_the_tap:
        patch()
    with tap(session) as tapped, tapped.attach(listener) as subscription:
        if not is_before_the_tap:
            patch()
        session.run(None, FEEDS, tenant="eu")
        assert place != "mock" or session.run.call_count == 1
    session.run(None, FEEDS)
    assert seen == [((None, FEEDS), {"tenant": "eu"}), ((None, FEEDS), {})]
    assert (subscription.runs, tags(listener)) == (1, DENSE_TAGS)


def test_a_subclass_that_goes_another_way_is_observed_once():
    class Binding(InferenceSession):
        def run(self, names, feeds):
            binding = self.io_binding()
            binding.bind_cpu_input("x", feeds["x"])
            binding.bind_output("y")
            self.run_with_iobinding(binding)

    session = opened(kind=Binding)
    with tap(session) as tapped, tapped.attach(listener := Listener(OPERATORS)) as subscription:
        session.run(None, FEEDS)
    assert (subscription.runs, tags(listener)) == (1, DENSE_TAGS)


@pytest.mark.parametrize("timing", ["auto", "stepwise"])
def test_no_plan_takes_threads_for_each_kernel(timing):
    chain = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(20))
    model = parsed(f"g (float[3, 32] t0) => (float[3, 32] t20) {{ {chain} }}").SerializeToString()
    with Session(model, Config(threads=4, timing=timing)) as session:
        session.run(X)
        before = psutil.Process().num_threads()
        with session.attach(Listener(OPERATORS)):
            session.run(X)
            assert psutil.Process().num_threads() < before + 10
