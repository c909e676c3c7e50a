"""The stepwise and tapped plans: when they run, when they may answer, and how long they are kept."""

import gc
import time
import weakref

import psutil
import pytest

from instrument import BufferedProfiler, EventType, UsageError
from runtime import BackendRegistry, Config, Session
from runtime.engines import twins as twins_module
from runtime.engines.litert.engine import LiteRtEngine
from runtime.engines.litert.interpreter import LiteRtModel
from tests import models
from tests.models import StockLiteRt, assert_identical, noise
from tests.runtime.engines.litert import observing
from tests.runtime.engines.litert.observing import OPERATOR, Listener, places, recorded

STEPWISE = Config(timing="stepwise")
TWINS = pytest.mark.parametrize("mask", [OPERATOR, EventType.TENSOR_EVENT], ids=["stepwise", "tapped"])


@pytest.fixture
def served(monkeypatch):
    """Gains an entry whenever a serving instance runs."""
    calls, build = [], LiteRtEngine.build

    def counting(engine, name):
        plan = build(engine, name)
        if name == "fused":
            run = plan.run
            plan.run = lambda request, probe: calls.append(request) or run(request, probe)
        return plan

    monkeypatch.setattr(LiteRtEngine, "build", counting)
    return calls


@pytest.fixture
def twins(monkeypatch):
    """Weak references to the twins that get built, which are freed soon after their last use."""
    built, build = [], LiteRtEngine.build

    def noting(engine, name):
        plan = build(engine, name)
        built.extend([weakref.ref(plan)] * (name != "fused"))
        return plan

    monkeypatch.setattr(LiteRtEngine, "build", noting)
    monkeypatch.setattr(twins_module, "SESSION_SWEEP_S", 0.02)
    return built


def observe(session, mask, *requests):
    with session.attach(recorder := Listener(mask)):
        for request in requests:
            session.run(request)
    assert len({event.run for event in recorder.events}) == len(requests)


def is_freed(reference, meanwhile):
    deadline = time.monotonic() + 3
    while reference() and time.monotonic() < deadline:
        meanwhile()
        time.sleep(0.02)
        gc.collect()
    return reference() is None


def test_stepwise_timing_gives_merged_operators_times_of_their_own():
    (events,) = recorded(Session(observing.padded_convolution(), STEPWISE), noise(1, 8, 8, 3))
    assert places(events) == [(0, 0, "PAD"), (0, 1, "CONV_2D"), (0, 2, "RELU"), (0, 3, "TANH")]
    assert {(e.plan, e.operator.covers, e.duration_ns > 0) for e in events} == {("stepwise", (), True)}


@pytest.mark.parametrize(
    "settings",
    [
        {"executor": "dataflow"},
        {"executor": "parallel"},
        {"disable_compile": True},
        {"use_scheduler": True, "timing": "stepwise"},
    ],
    ids=str,
)
def test_settings_that_ask_for_optaps_executors_get_them(settings, tmp_path):
    session = Session(models.two_branches(), Config(workspace=tmp_path, **settings))
    (events,) = recorded(session, noise(1, 8))
    assert sorted((e.metadata1, e.plan) for e in events) == [(index, "stepwise") for index in range(6)]


def test_an_unknown_timing_is_refused():
    with pytest.raises(UsageError, match="stepwise"):
        Config(timing="fast")


def test_an_observer_that_is_called_before_each_operator_is_stepped():
    session = Session(models.chain("NEG", "ABS"))
    with session.attach(recorder := Listener(OPERATOR)):
        session.run(noise(1, 4))
    assert recorder.calls[1:5] == ["+NEG", "-NEG", "+ABS", "-ABS"]
    assert {e.plan for e in recorder.events} == {"stepwise-live"}


@TWINS
@pytest.mark.parametrize("seed", range(3))
def test_a_twin_that_mostly_agrees_never_answers(mask, seed, served):
    content = observing.normalised_score(seed)
    session, stock = Session(content, STEPWISE), StockLiteRt(content)
    with session.attach(Listener(mask)) as subscription:
        for x in noise(100, 1, 96, seed=seed):
            assert_identical(session.run(x), stock.run(x))
    assert subscription.runs == len(served) == 100


@TWINS
def test_running_twice_is_reported_once(with_clock, mask, caplog):
    observe(Session(observing.normalised_score(0), STEPWISE), mask, *noise(4, 1, 96))
    assert caplog.text.count("will run twice") == 1


@TWINS
def test_a_twin_with_the_same_kernels_is_proved_once_for_each_shape(with_clock, mask, served, caplog):
    session, stock = Session(observing.two_partitions(), STEPWISE), StockLiteRt(observing.two_partitions())
    with session.attach(Listener(mask)):
        for seed, rows in enumerate((1, 1, 5, 1, 5, 7)):
            assert_identical(session.run(x := noise(rows, 4, seed=seed)), stock.run(x))
    assert [len(inputs[0]) for _, inputs in served] == [1, 5, 7]
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (models.conditional, STEPWISE),
        (models.accumulator, STEPWISE),
        (observing.two_partitions, Config(timing="stepwise", threads=2)),
    ],
    ids=["control flow", "state", "threads"],
)
def test_where_nothing_can_be_proved_the_serving_instance_answers(model, config, served):
    session, stock = Session(model(), config), StockLiteRt(model())
    with session.attach(BufferedProfiler(1)) as subscription:
        for x in noise(5, 1, 4):
            assert_identical(session.run(x), stock.run(x))
    assert subscription.runs == len(served) == 5


@TWINS
def test_without_the_clock_nothing_is_proved(without_clock, mask, served):
    observe(Session(observing.two_partitions()), mask, *noise(3, 1, 4))
    assert len(served) == 3


def test_a_kernel_of_the_users_is_called_once_though_two_plans_run(served):
    registry, calls = BackendRegistry(), []
    registry.register_kernel("Triple", lambda inputs, options: calls.append(1) or inputs[0] * 3)
    session = Session(models.custom(), registry=registry)
    session.run(x := noise(1, 4))
    with session.attach(BufferedProfiler()):
        calls.clear()
        assert_identical(session.run(x), [abs(x * 3)])
    assert (len(calls), len(served)) == (1, 2)


def test_stepping_takes_no_thread_pool_for_each_operator():
    session = Session(models.two_branches(depth=10), Config(timing="stepwise", threads=4))
    session.run(x := noise(1, 8))
    before = psutil.Process().num_threads()
    recorded(session, x, x)
    assert psutil.Process().num_threads() <= before + 1  # the timer that frees unused twins


@TWINS
def test_a_twin_is_kept_for_its_observer_and_freed_after_it(mask, twins):
    session = Session(observing.two_partitions(), STEPWISE)
    answer = session.run(x := noise(1, 4))
    with session.attach(Listener(mask)):
        time.sleep(5 * twins_module.SESSION_SWEEP_S)
        assert_identical(session.run(x), answer)
        assert len(twins) == 1
    assert is_freed(twins[0], lambda: session.run(x))
    observe(session, mask, x)
    assert len(twins) == 2
    assert is_freed(twins[1], lambda: session.run(x))


def test_a_twin_is_freed_though_no_request_follows(twins):
    observe(session := Session(observing.two_partitions()), OPERATOR, noise(1, 4))
    assert is_freed(twins[0], session.prepare)


def test_a_freed_twin_takes_its_interpreter_with_it(twins, monkeypatch):
    session, loaded, load = Session(observing.two_partitions()), [], LiteRtModel.__init__
    session.prepare()

    def noting(whole, *arguments, **options):
        load(whole, *arguments, **options)
        loaded.append(weakref.ref(whole.interpreter))

    monkeypatch.setattr(LiteRtModel, "__init__", noting)
    observe(session, EventType.TENSOR_EVENT, x := noise(1, 4))
    assert is_freed(*loaded, lambda: session.run(x))
