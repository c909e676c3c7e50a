"""The timed plan: the serving interpreter, with its clock on."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import psutil
import pytest

from instrument import BufferedProfiler, EventType, Every, OperatorInfo, Status
from runtime import Config, InferenceError, Session, sample
from runtime.engines.litert import clock, interpreter, kernel_matching
from runtime.engines.litert.clock import DELEGATE_CODE, Node, Record
from runtime.engines.litert.layout import PARTITION_TAG, Mapper
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import ABSENT, Model, Quantization, Tensor
from tests import models
from tests.models import StockLiteRt, assert_identical, ints, noise
from tests.runtime.engines.litert import observing
from tests.runtime.engines.litert.observing import KERNEL, OPERATOR, by_run, places, recorded

pytestmark = pytest.mark.usefixtures("with_clock")

IMAGE = sample.digits()[0][:1]
NESTED = OPERATOR | EventType.DEFAULT


def end_ns(event):
    return event.start_ns + event.duration_ns


def operators(events):
    return [event for event in events if event.type == OPERATOR]


def assert_nested(events):
    for event in events:
        if event.parent:
            assert event.parent.start_ns <= event.start_ns <= end_ns(event) <= end_ns(event.parent)


def test_each_operator_has_one_event_with_its_index_in_the_file(caplog):
    for events in recorded(Session(observing.two_partitions()), *[noise(1, 4)] * 3, mask=NESTED):
        invoke, *inside = events
        assert places(inside) == [(0, 0, "FULLY_CONNECTED"), (0, 1, "SIGN"), (0, 2, "FULLY_CONNECTED")]
        assert [e.backend for e in inside] == ["xnnpack", "litert", "xnnpack"]
        assert {(e.plan, e.cold, e.parent) for e in inside} == {("timed", False, invoke)}
        assert all(end_ns(a) <= b.start_ns for a, b in pairwise(inside))
        assert_nested(events)
    assert not caplog.records


def test_tracing_makes_no_interpreter_and_calls_the_engine_once(monkeypatch):
    session, reference = Session(models.accumulator()), StockLiteRt(models.accumulator())
    session.prepare()
    monkeypatch.setattr(
        interpreter.Interpreter, "__init__", lambda *_, **__: pytest.fail("a second interpreter")
    )
    with session.attach(profiler := BufferedProfiler(mask=OPERATOR)):
        for seed in range(3):  # a second call would add the input twice
            assert_identical(session.run(x := noise(1, 4, seed=seed)), reference.run(x))
    assert len(by_run(profiler.events)) == 3


def test_a_merged_operator_has_no_duration_and_the_other_covers_it():
    (events,) = recorded(Session(observing.padded_convolution()), noise(1, 8, 8, 3))
    assert places(events) == [(0, 0, "PAD"), (0, 1, "CONV_2D"), (0, 2, "RELU"), (0, 3, "TANH")]
    assert [e.operator.covers for e in events] == [(), ("padded", "features", "active"), (), ()]
    assert (events[0].duration_ns, events[2].duration_ns) == (0, 0)


def test_an_operator_lasts_as_long_as_its_kernels():
    """With 8-bit weights and float inputs, XNNPACK first converts the inputs, in a kernel of its own."""
    graph = SubgraphBuilder()
    scale = Quantization(np.full(64, 0.01, np.float32), np.zeros(64, np.int64), 0)
    weights = graph.add(replace(Tensor.constant("weights", np.ones((64, 512), np.int8)), quantization=scale))
    y = graph.apply(
        "FULLY_CONNECTED", [graph.input((256, 512)), weights, ABSENT], (256, 64), "FullyConnectedOptions"
    )
    content = models.tflite(graph.build(graph.apply("TANH", [y], (256, 64))))
    (events,) = recorded(Session(content), noise(256, 512), mask=OPERATOR | KERNEL)
    kernels = {operator: [e for e in events if e.parent is operator] for operator in operators(events)}
    assert [(operator.tag, len(own) > 1) for operator, own in kernels.items()] == [
        ("FULLY_CONNECTED", True),
        ("TANH", False),
    ]
    assert all(operator.duration_ns == sum(e.duration_ns for e in own) for operator, own in kernels.items())


def test_what_cannot_be_mapped_stays_a_kernel(monkeypatch):
    for unknown in ("TANH", "ABS"):  # as if XNNPACK had renamed their kernels
        monkeypatch.delitem(kernel_matching.KERNELS_OF, unknown)
    (events,) = recorded(Session(models.chain("NEG", "TANH", "ABS", "LOGISTIC")), noise(1, 4))
    assert places(e for e in events if e.metadata1 >= 0) == [
        (0, index, type) for index, type in enumerate(("NEG", "TANH", "ABS", "LOGISTIC"))
    ]
    unmapped = [e for e in events if e.metadata1 < 0]
    assert [e.tag.split()[0] for e in unmapped] == ["TanH", "Abs"]
    assert len({e.metadata1 for e in unmapped}) == 2
    assert {e.operator.name for e in unmapped} == {"unmapped, among operators 1-2"}
    assert [e.duration_ns for e in events if e.metadata1 in (1, 2)] == [0, 0]


def test_the_branch_that_is_taken_nests_in_its_if():
    x = np.ones((1, 4), np.float32)
    runs = recorded(Session(models.conditional()), x, -x, x, mask=NESTED)
    for events, branch in zip(runs, [(1, 0, "MUL"), (2, 0, "NEG"), (1, 0, "MUL")], strict=True):
        assert places(operators(events)) == [(0, 0, "SUM"), (0, 1, "GREATER"), (0, 2, "IF"), branch]
        inside = events[-1]
        assert places([inside.parent, inside.parent.parent]) == [(branch[0], 0, "Invoke"), (0, 2, "IF")]
        assert_nested(events)


def test_each_turn_nests_in_its_while():
    for events in recorded(Session(models.loop(3)), noise(1, 4), noise(1, 4), mask=NESTED):
        (loop,) = [e for e in events if e.tag == "WHILE"]
        assert [e.metadata2 for e in events if e.parent is loop] == [1, 2, 1, 2, 1, 2, 1]
        counts = Counter(e.tag for e in operators(events))
        assert counts == {"WHILE": 1, "LESS": 4, "ADD": 3, "TANH": 3, "CONCATENATION": 3, "NEG": 1}
        assert all(e.parent.parent is loop for e in operators(events) if e.metadata2)
        assert_nested(events)


def long_loop(turns):
    main, cond, body = (SubgraphBuilder(index) for index in range(3))
    x, count, y = main.input((1, 4)), main.tensor((), "int32"), main.tensor((1, 4))
    calls = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    main.operator("WHILE", [np.zeros((), np.int32), x], [count, y], options_type="WhileOptions", calls=calls)
    turn, _ = cond.input((), "int32"), cond.input((1, 4))
    goes_on = cond.apply("LESS", [turn, np.array(turns, np.int32)], (), element_type="bool")
    turn, row = body.input((), "int32"), body.input((1, 4))
    next_turn = body.apply("ADD", [turn, np.ones((), np.int32)], (), "AddOptions", element_type="int32")
    row = body.apply("LOGISTIC", [body.apply("TANH", [row], (1, 4))], (1, 4))
    y = main.apply("LOGISTIC", [main.apply("TANH", [y], (1, 4))], (1, 4))
    return models.tflite(main.build(y), cond.build(goes_on), body.build(next_turn, row))


@pytest.mark.parametrize("room", range(0, 10, 2))
def test_a_loop_that_outruns_the_tape_loses_only_its_later_turns(monkeypatch, room):
    monkeypatch.setattr(clock, "_LOOP_RECORDS", room)
    (events,) = recorded(Session(long_loop(100)), noise(1, 4))
    assert places(e for e in events if not e.metadata2) == [
        (0, 0, "WHILE"),
        (0, 1, "TANH"),
        (0, 2, "LOGISTIC"),
    ]
    assert 0 < sum(e.tag == "LESS" for e in events) < 100
    assert all(e.metadata1 >= 0 and not e.operator.covers for e in events)


def test_a_partition_that_reports_no_kernel_is_counted_once():
    graph = SubgraphBuilder()
    y = graph.apply("ABS", [graph.apply("NEG", [graph.input((4,))], (4,))], (4,))
    model, node = Model((graph.build(y),)), Node(0, 0, DELEGATE_CODE, (0, 1), 0)
    records = [Record(node, 0, 12, has_failed=True)]
    steps, positions, failed = Mapper(model).lay_out(records, int(OPERATOR), False, lambda *_: OperatorInfo())
    assert [step.tag for step in steps] == ["NEG", "ABS", PARTITION_TAG]
    assert (positions, failed) == ([12, 12, 12, 12, 12, 13], [2])


def test_the_body_of_a_composite_nests_in_it():
    (events,) = recorded(Session(observing.composite()), noise(1, 4))
    assert places(events) == [(0, 0, "NEG"), (0, 1, "STABLEHLO_COMPOSITE"), (1, 0, "TANH"), (1, 1, "SIGN")]
    assert [e.parent for e in events[2:]] == [events[1]] * 2
    assert_nested(events)


def test_each_signature_has_its_own_operators():
    session = Session(models.two_signatures())
    for _ in range(2):
        assert places(*recorded(session, noise(2), signature="square")) == [(1, 0, "SQUARE")]
        assert places(*recorded(session, noise(1, 3), signature="negate")) == [(0, 0, "NEG")]


def test_events_have_the_shapes_of_their_own_run():
    graph = SubgraphBuilder()
    hidden = graph.apply("TANH", [models.dense(graph, graph.input((-1, 4)), 4, 8)], (-1, 8))
    content, sizes = models.tflite(graph.build(models.dense(graph, hidden, 8, 2))), (1, 300, 2, 300, 1)
    for rows, events in zip(sizes, recorded(Session(content), *(noise(n, 4) for n in sizes)), strict=True):
        assert [e.operator.output_shapes for e in events] == [((rows, 8),), ((rows, 8),), ((rows, 2),)]


def test_sizes_may_depend_on_data():
    counts = 4, 0, 6, 4
    runs = recorded(Session(models.positives()), *(np.float32(np.arange(6) < count) for count in counts))
    assert [events[-1].operator.output_shapes for events in runs] == [((count, 1),) for count in counts]


def test_tracing_adds_no_threads():
    session, process = Session(sample.MODEL, Config(threads=4)), psutil.Process()
    answer = session.run(IMAGE)
    before = {thread.id for thread in process.threads()}
    with session.attach(profiler := BufferedProfiler()):
        assert_identical(session.run(IMAGE), answer)
        assert {thread.id for thread in process.threads()} <= before
    assert {e.plan for e in operators(profiler.events)} == {"timed"}


@pytest.mark.parametrize("threads", [1, 4])
def test_callers_on_several_threads_get_their_own_events(threads):
    content = observing.two_partitions()
    session, start = Session(content, Config(threads=threads)), threading.Barrier(4)
    requests = {rows: noise(rows, 4) for rows in (100, 200, 300, 400)}
    answers = {rows: session.run(x) for rows, x in requests.items()}

    def call(rows):
        start.wait()
        for _ in range(25):
            assert_identical(session.run(requests[rows]), answers[rows])
        return threading.get_native_id(), rows

    with session.attach(profiler := BufferedProfiler(1000, mask=OPERATOR)), ThreadPoolExecutor(4) as pool:
        rows_of = dict(pool.map(call, requests))
    runs = by_run(profiler.events)
    assert len(runs) == 100
    for events in runs:
        rows = rows_of[events[0].thread]
        assert [e.operator.output_shapes for e in events] == [((rows, 8),), ((rows, 8),), ((rows, 2),)]


@pytest.mark.parametrize(
    ("model", "requests"),
    [
        (models.accumulator, [noise(1, 4, seed=seed) for seed in range(6)]),
        (models.recurrent, [noise(1, steps, 4) for steps in (2, 2, 2, 3, 3, 3)]),
        (models.random_generator, [noise(4)] * 6),
        (observing.hash_table, [np.int64([key, 2, 9]) for key in range(6)]),
    ],
)
def test_models_with_state_give_the_unobserved_answers(model, requests, caplog):
    session, stock = Session(model()), StockLiteRt(model())
    with session.attach(profiler := BufferedProfiler(mask=OPERATOR), sample=Every(2)) as subscription:
        for request in requests:
            assert_identical(session.run(request), stock.run(request))
    assert (subscription.error, caplog.records) == (None, [])
    assert [events[0].plan for events in by_run(profiler.events)] == ["timed"] * 3


def test_variables_that_xnnpack_takes_are_mapped():
    session = Session(models.accumulator())
    with session.attach(profiler := BufferedProfiler(mask=OPERATOR | KERNEL)):
        session.run(noise(1, 4))
    (events,) = by_run(profiler.events)
    types = "VAR_HANDLE", "READ_VARIABLE", "ADD", "ASSIGN_VARIABLE", "NEG"
    assert places(operators(events)) == [(0, index, type) for index, type in enumerate(types, 1)]
    served = {e.tag.split()[0]: e.parent.tag for e in events if e.type == KERNEL}
    assert served == {"Add": "ADD", "Copy": "ASSIGN_VARIABLE", "Negate": "NEG"}


def test_a_failing_run_names_its_operator_and_the_next_is_whole():
    session = Session(models.lookup())
    with session.attach(profiler := BufferedProfiler(mask=NESTED)):
        for _ in range(2):
            with pytest.raises(InferenceError, match="out of bounds"):
                session.run(ints(9))
            assert_identical(session.run(ints(1)), StockLiteRt(models.lookup()).run(ints(1)))
    failed = [("Invoke", Status.ERROR), ("GATHER", Status.ERROR)]
    whole = [("Invoke", Status.OK), ("GATHER", Status.OK), ("TANH", Status.OK)]
    assert [[(e.tag, e.status) for e in run] for run in by_run(profiler.events)] == [failed, whole] * 2


def test_shapes_that_cannot_be_allocated_cost_only_that_run():
    session, good = Session(models.branching()), (noise(2, 8), noise(2, 4))
    answer = session.run(*good)
    with session.attach(profiler := BufferedProfiler(mask=OPERATOR)) as subscription:
        with pytest.raises(InferenceError):
            session.run(noise(2, 8), noise(3, 4))
        assert_identical(session.run(*good), answer)
    assert subscription.error is None
    assert [e.metadata1 for e in by_run(profiler.events)[-1]] == [0, 1, 2, 3]


def test_kernels_come_with_their_operators_in_every_run():
    for events in recorded(Session(observing.two_partitions()), *[noise(1, 4)] * 2, mask=OPERATOR | KERNEL):
        kernels = [e for e in events if e.type == KERNEL]
        assert {e.plan for e in events} == {"timed-kernels"}
        assert list(dict.fromkeys(e.parent for e in kernels)) == operators(events)
