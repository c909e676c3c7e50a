"""Kernel events: from the serving instance or, without the clock, from a twin."""

from itertools import pairwise

import ai_edge_litert
import numpy as np
import pytest

from instrument import EventType, Every, TracingObserver
from runtime import Config, Session, sample
from runtime.errors import InferenceError
from runtime.inputs.samples import random_samples
from sinks import ArrowSink, summarize
from tests import models
from tests.models import assert_identical, ints, noise
from tests.recorder import OPERATOR, Recorder
from tests.runtime.engines.litert.observing import KERNEL, Listener, two_partitions

IMAGE = sample.digits()[0][:1]


def observed(session, mask, *requests, **options):
    """The events of these requests, whose answers must be the unobserved ones."""
    expected = [session.run(request) for request in requests]
    recorder = Listener(mask)
    with session.attach(recorder, **options) as subscription:
        for request, answer in zip(requests, expected, strict=True):
            assert_identical(session.run(request), answer)
    assert subscription.error is None
    return recorder.events


@pytest.fixture(params=["with_clock", "without_clock"])
def either_way(request):
    request.getfixturevalue(request.param)
    return request.param


def test_kernels_lie_end_to_end_in_their_partitions(either_way, caplog):
    events = observed(Session(two_partitions()), KERNEL | EventType.DEFAULT, noise(1, 4))
    invoke, kernels = events[-1], [e for e in events if e.type == KERNEL]
    assert invoke.tag == "Invoke"
    assert {e.plan for e in events} == {"kernels"}
    partitions = [e for e in events if e.operator and e.operator.covers]
    assert [e.operator.covers for e in partitions] == [("0 FULLY_CONNECTED",), ("2 FULLY_CONNECTED",)]
    (builtin,) = [e for e in kernels if e.backend == "litert"]
    assert (builtin.tag, builtin.metadata1, builtin.parent) == ("SIGN", 1, invoke)
    assert {e.parent for e in kernels if e.backend == "xnnpack"} == set(partitions)
    assert all(a.start_ns + a.duration_ns <= b.start_ns for a, b in pairwise(kernels))
    for partition in partitions:
        inside = [e for e in kernels if e.parent is partition]
        assert inside[0].start_ns == partition.start_ns
        assert sum(e.duration_ns for e in inside) <= partition.duration_ns
    assert not caplog.records


def test_input_shapes_may_change(either_way, caplog):
    requests = [noise(rows, 4) for rows in (1, 300, 2, 5000, 1)]
    events = observed(Session(two_partitions()), KERNEL, *requests)
    assert len({e.run for e in events}) == len(requests)
    assert not caplog.records


def test_each_signature_has_its_kernels(either_way):
    session, recorder = Session(models.two_signatures()), Recorder(KERNEL)
    with session.attach(recorder):
        assert_identical(session.run(np.float32([2, 3]), signature="square"), [np.float32([4, 9])])
    assert {e.metadata2 for e in recorder.events} == {1}


def test_the_twins_of_operators_and_of_kernels_take_turns(without_clock):
    events = observed(Session(sample.MODEL), KERNEL | OPERATOR, *[IMAGE] * 40, sample=Every(10, burst=4))
    plans = list({e.run: e.plan for e in events}.values())
    assert set(plans) == {"kernels-live", "stepwise-live"}
    assert all(a != b for a, b in pairwise(plans))


@pytest.mark.parametrize("mask", [KERNEL, KERNEL | OPERATOR])
def test_tensors_come_in_every_run(either_way, mask, caplog):
    session = Session(sample.MODEL)
    alone = observed(session, EventType.TENSOR_EVENT, *[IMAGE] * 4)
    events = observed(session, mask | EventType.TENSOR_EVENT, *[IMAGE] * 4)
    assert sum(e.type == EventType.TENSOR_EVENT for e in events) == len(alone) > 0
    has_clock = either_way == "with_clock"
    assert any(e.type == KERNEL for e in events) == has_clock
    assert caplog.text.count("no delegate kernel events") == (0 if has_clock else 1)


def test_a_log_holds_each_kernel_once(either_way, tmp_path):
    session = Session(sample.MODEL)
    kernels = observed(session, KERNEL, IMAGE)
    with ArrowSink(tmp_path) as log, session.attach(TracingObserver(log, mask=KERNEL | EventType.DEFAULT)):
        for _ in range(5):
            session.run(IMAGE)
    assert summarize(tmp_path).kernels.num_rows == len(kernels)


def test_an_unknown_version_warns_once_and_operators_still_come(without_clock, monkeypatch, caplog):
    monkeypatch.setattr(ai_edge_litert, "__version__", "9.0.0")
    events = observed(Session(sample.MODEL), KERNEL | OPERATOR, *[IMAGE] * 4)
    assert {e.type for e in events} == {OPERATOR}
    assert len({e.run for e in events}) == 4
    assert caplog.text.count("LiteRT 9.0.0") == 1


def test_sizes_may_depend_on_data(either_way, caplog):
    events = observed(Session(models.positives()), KERNEL, *(noise(6, seed=seed) for seed in range(6)))
    assert len({e.run for e in events}) == 6
    assert not caplog.records


def test_kernels_inside_control_flow_name_their_subgraph(either_way, caplog):
    session = Session(models.loop())
    session.attach(recorder := Recorder(KERNEL))
    (inputs,) = random_samples(session.inputs, 1)
    assert_identical(session.run(*inputs), Session(models.loop()).run(*inputs))
    assert {e.metadata2 for e in recorder.events} == {0, 1, 2}
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "config", "reason"),
    [
        (models.accumulator, Config(), "state"),
        (two_partitions, Config(backends=("litert",)), "xnnpack"),
    ],
)
def test_models_that_have_no_twin_warn_once(without_clock, model, config, reason, caplog):
    session = Session(model(), config)
    session.prepare()
    for _ in range(2):
        with session.attach(Recorder(KERNEL)) as subscription:
            assert subscription.error is None
    (record,) = caplog.records
    assert reason in record.getMessage()


@pytest.mark.parametrize(
    ("model", "config", "backend"),
    [(models.accumulator, Config(), "xnnpack"), (two_partitions, Config(backends=("litert",)), "litert")],
)
def test_the_clock_gives_the_kernels_of_those_models(with_clock, model, config, backend, caplog):
    session = Session(model(), config)
    with session.attach(recorder := Recorder(KERNEL)):
        session.run(noise(1, 4))
    assert [e.backend for e in recorder.events] == [backend] * 3
    assert not caplog.records


def test_with_the_clock_stepped_operators_and_kernels_come_in_every_run(with_clock):
    events = observed(Session(sample.MODEL), KERNEL | OPERATOR, *[IMAGE] * 4)
    assert len({(e.run, e.type) for e in events}) == 4 * 2


def test_a_bad_request_does_not_end_kernel_events(either_way):
    session, recorder = Session(models.lookup()), Recorder(KERNEL)
    with session.attach(recorder):
        with pytest.raises(InferenceError):
            session.run(ints(9))
        session.run(ints(1))
    assert recorder.events
