"""Observing changes the plan and never the answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from instrument import BufferedProfiler, EventType, Every, Observer, Runs
from runtime import Config, Session, sample
from runtime.engines.litert.backend import RegionKernel
from tests import models
from tests.models import StockLiteRt, assert_identical, noise

OPERATORS = EventType.OPERATOR_INVOKE_EVENT
RUNS = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT

CASES = {
    "changing batch": (models.branching, lambda n: [noise(1 + n // 3 % 3, size, seed=n) for size in (8, 4)]),
    "float16 weights": (models.half_precision_weights, lambda n: [noise(1, 8, seed=n)]),
    "variable tensor": (models.recurrent, lambda n: [noise(1, 1, 4, seed=n)]),
    "variable tensor, changing length": (models.recurrent, lambda n: [noise(1, 1 + n // 3 % 2, 4, seed=n)]),
    "resource variable": (models.accumulator, lambda n: [noise(1, 4, seed=n)]),
    "if": (models.conditional, lambda n: [noise(1, 4, seed=n)]),
    "while": (models.loop, lambda n: [noise(1, 4, seed=n)]),
    "shape from values": (models.positives, lambda n: [np.append(noise(5, seed=n), np.float32(1))]),
    "merged kernels": (models.normalisation, lambda n: [noise(4, 96, seed=n)]),
}


@pytest.mark.parametrize("case", CASES)
def test_observed_and_unobserved_runs_give_stock_outputs(case, caplog):
    build, inputs = CASES[case]
    session, stock = Session(build()), StockLiteRt(build())
    tap = session.attach(profiler := BufferedProfiler(mask=OPERATORS), sample=Every(5, burst=2))
    for n in range(40):
        assert_identical(session.run(*inputs(n)), stock.run(*inputs(n)))
    assert (tap.error, tap.runs) == (None, 16)
    assert len({event.run for event in profiler.events}) == 16
    # Otherwise the answers above came from the fused plan, and say nothing of the stepwise one.
    assert case == "merged kernels" or "rounds differently" not in caplog.text


def test_events_of_one_run():
    session = Session(models.branching())
    session.attach(profiler := BufferedProfiler(mask=Observer.mask | RUNS))
    session.run(noise(3, 8), noise(3, 4))
    run, subgraph, *operators = profiler.events
    assert (run.tag, run.parent_id, subgraph.tag, subgraph.parent_id) == ("invoke", None, "Invoke", run.id)
    assert [(e.tag, e.metadata1, e.metadata2, e.operator.name, e.parent_id) for e in operators] == [
        ("FULLY_CONNECTED", 0, 0, "left", subgraph.id),
        ("FULLY_CONNECTED", 1, 0, "right", subgraph.id),
        ("ADD", 2, 0, "total", subgraph.id),
        ("SOFTMAX", 3, 0, "scores", subgraph.id),
    ]
    first = operators[0].operator
    assert (first.backend, first.input_shapes, first.output_shapes) == (
        "xnnpack",
        ((3, 8), (6, 8), (6,)),
        ((3, 6),),
    )
    assert 0 < sum(event.duration_ns for event in operators) <= subgraph.duration_ns <= run.duration_ns


@pytest.mark.parametrize(
    ("timing", "plans", "colds"),
    [("auto", "fftttffftt", "1000000000"), ("stepwise", "ffsssfffss", "1010010010")],
)
def test_the_audience_picks_the_plan_and_only_a_change_of_instance_makes_a_run_cold(timing, plans, colds):
    session = Session(models.lookup(), Config(timing=timing))
    session.attach(runs := BufferedProfiler(mask=RUNS))
    session.attach(BufferedProfiler(mask=OPERATORS), sample=Every(6, warmup=2, burst=3))
    for _ in range(10):
        session.run(models.ints(0))
    assert [event.plan[0] for event in runs.events] == list(plans)
    assert [event.cold for event in runs.events] == [digit == "1" for digit in colds]


def test_constant_operators_are_folded_and_indexes_kept():
    session = Session(models.half_precision_weights())
    session.attach(profiler := BufferedProfiler(mask=OPERATORS))
    session.run(noise(1, 8))
    assert [(event.tag, event.metadata1) for event in profiler.events] == [("FULLY_CONNECTED", 1)]


def test_an_empty_output():
    session = Session(models.positives())
    for _ in range(3):
        assert session.run(-np.ones(6, np.float32))[0].shape == (0, 1)
        tap = session.attach(BufferedProfiler())
    assert tap.active


@pytest.mark.parametrize("case", ["variable tensor", "resource variable"])
@pytest.mark.parametrize("observed", [False, True])
def test_reset_state(case, observed):
    build, inputs = CASES[case]
    session = Session(build())
    if observed:
        session.attach(BufferedProfiler())
    first = session.run(*inputs(0))
    assert not np.array_equal(session.run(*inputs(0))[0], first[0])
    session.reset_state()
    assert_identical(session.run(*inputs(0)), first)


@pytest.mark.parametrize("through_bus", [False, True])
def test_hidden_state_keeps_the_model_on_one_plan(through_bus):
    session = Session(models.random_generator(), Config(timing="stepwise"))
    stock, x = StockLiteRt(models.random_generator()), noise(4)
    first = session.run(x)
    tap = (session.bus if through_bus else session).attach(BufferedProfiler())
    assert_identical(first, stock.run(x))
    assert_identical(session.run(x), stock.run(x))
    assert "RANDOM_UNIFORM" in str(tap.error)
    session.reset_state()
    assert_identical(session.run(x), first)


def test_a_stepwise_plan_that_breaks_costs_the_subscription_and_not_the_request(monkeypatch):
    session, x = Session(models.lookup(), Config(timing="stepwise")), models.ints(2)
    expected = session.run(x)
    tap = session.attach(BufferedProfiler())
    session.run(x)
    monkeypatch.setattr(RegionKernel, "run", lambda self: 1 / 0)
    assert_identical(session.run(x), expected)
    assert "stepwise plan fails" in str(tap.error)


def test_threads_get_their_own_answers_and_exactly_the_runs_asked_for():
    images = sample.digits()[0][:, None]
    stock, session = StockLiteRt(sample.MODEL.read_bytes()), Session(sample.MODEL)
    tap = session.attach(profiler := BufferedProfiler(mask=OPERATORS), sample=Every(3), until=Runs(50))
    with ThreadPoolExecutor(12) as threads:
        for image, outputs in zip(images, list(threads.map(session.run, images)), strict=True):
            assert_identical(outputs, stock.run(image))
    assert (tap.runs, len(profiler.events)) == (50, 50 * 6)


def test_threads_take_turns_on_a_model_with_state():
    session, ones = Session(models.accumulator()), np.ones((1, 4), np.float32)
    session.attach(BufferedProfiler(), sample=Every(3))
    with ThreadPoolExecutor(4) as threads:
        totals = [-outputs[0][0, 0] for outputs in threads.map(session.run, [ones] * 200)]
    assert sorted(totals) == list(range(2, 202))


def test_a_hook_cannot_reenter_a_model_with_state():
    session, ones = Session(models.accumulator()), np.ones((1, 4), np.float32)

    class Reentrant(Observer):
        def on_begin(self, event):
            session.run(ones)

    tap = session.attach(Reentrant())
    assert_identical(session.run(ones), [-2 * ones])
    assert "inside its own run" in str(tap.error)
