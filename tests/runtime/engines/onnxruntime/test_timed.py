"""The events of the timed plan, and the nodes of the file that they carry."""

import threading

import numpy as np
import pytest

from instrument import EventType, TracingObserver
from runtime import Config, InferenceError, Session
from runtime.engines.onnxruntime.steps import TapeReader
from sinks import ArrowSink, summarize
from tests.runtime.engines.onnxruntime.common import (
    OPERATORS,
    TENSORS,
    Listener,
    X,
    dense,
    onnxruntime,
    parsed,
)

CPU = "CPUExecutionProvider"
BOTH_TIMINGS = pytest.mark.parametrize("timing", ["auto", "stepwise"])


def heard(model, *requests, mask=OPERATORS, **settings):
    """Return the events of each request in the order that they began."""
    runs = []
    with Session(model.SerializeToString(), Config(**settings)) as session:
        tap = session.attach(listener := Listener(mask))
        for inputs in requests:
            session.run(*inputs)
            runs.append(sorted(listener.operators, key=lambda event: event.id))
            listener.operators.clear()
        assert tap.error is None
    return runs


def places(events):
    return [(event.metadata2, event.metadata1, event.tag) for event in events]


def encloses(outer, inner):
    return outer.start_ns <= inner.start_ns <= outer.start_ns + outer.duration_ns - inner.duration_ns


@BOTH_TIMINGS
def test_merged_nodes_have_events_of_no_duration(timing):
    (events,) = heard(dense(), [X], timing=timing)
    assert places(events) == [(0, 0, "FusedGemm"), (0, 1, "Add"), (0, 2, "Relu")]
    assert [event.operator.covers for event in events] == [("m", "a", "y"), (), ()]
    assert [event.duration_ns for event in events[1:]] == [0, 0]
    assert {(event.plan, event.backend) for event in events} == {(timing.replace("auto", "timed"), CPU)}


@BOTH_TIMINGS
def test_convolutions_carry_their_nodes_in_any_layout(timing):
    model = parsed(
        """g (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) {
            c0 = Conv(x, w) r0 = Relu(c0) c1 = Conv(r0, w) r1 = Relu(c1) c2 = Conv(r1, w) y = Relu(c2) }""",
        w=np.ones((32, 32, 1, 1), np.float32),
    )
    (events,) = heard(model, [np.ones((1, 32, 8, 8), np.float32)], timing=timing)
    mapped = [(event.metadata1, event.operator.covers) for event in events if event.metadata1 >= 0]
    assert mapped == [(0, ("c0", "r0")), (1, ()), (2, ("c1", "r1")), (3, ()), (4, ("c2", "y")), (5, ())]
    assert all(e.operator.name.startswith("layout change Reorder") for e in events if e.metadata1 < 0)


def test_unnamed_kernels_in_parallel_branches_are_told_apart_by_their_outputs():
    model = parsed(
        """g (float[3, 32] x) => (float[3, 32] y) {
            p = MatMul(x, v) q = Add(p, b) r = MatMul(x, w) s = Add(r, b) y = Div(q, s) }""",
        v=np.eye(32, dtype=np.float32),
        w=np.ones((32, 32), np.float32),
        b=np.ones(32, np.float32),
    )
    (events,) = heard(model, [X])
    assert sorted((e.metadata1, e.operator.covers) for e in events if e.tag == "Gemm") == [
        (0, ("p", "q")),
        (2, ("r", "s")),
    ]


def test_branches_and_loops_nest_inside_the_invoke_event():
    model = parsed("""g (float[3, 32] x, bool c, int64 n) => (float[3, 32] z) {
        k = Constant<value = float[1] {2}>()
        e = Mul(x, k)
        y = If(c) <then_branch = t () => (float[3, 32] a) { a = Neg(e) },
                   else_branch = f () => (float[3, 32] b) { b = Abs(e) }>
        z = Loop(n, , y) <body = l (int64 i, bool go, float[3, 32] s) => (bool on, float[3, 32] u) {
            on = Or(go, go) u = Add(s, x) }> }""")
    for branch in model.graph.node[2].attribute:
        branch.g.node[0].name = 'the "same" \\ name'
    requests = [X, np.array(True), np.array(2)], [X, np.array(False), np.array(2)]
    runs = heard(model, *requests, mask=OPERATORS | EventType.DEFAULT)
    for (invoke, *events), inner in zip(runs, [(1, 0, "Neg"), (2, 0, "Abs")], strict=True):
        assert places(events[:4]) == [(0, 1, "Mul"), (0, 2, "If"), inner, (0, 3, "Loop")]
        assert sorted(places(events[4:])) == [(3, 0, "Or")] * 2 + [(3, 1, "Add")] * 2
        assert [event.parent.tag for event in events] == [invoke.tag] * 2 + ["If", invoke.tag] + ["Loop"] * 4
        assert all(encloses(event.parent, event) for event in events)


def test_branches_that_look_alike_are_told_apart_by_their_tensors():
    model = parsed("""g (float[3, 32] x, float[3, 32] z, bool c) => (float[3, 32] y) {
        y = If(c) <then_branch = t () => (float[3, 32] a) { a = Neg(x) },
                   else_branch = f () => (float[3, 32] b) { b = Neg(z) }> }""")
    runs = heard(model, [X, X, np.array(True)], [X, X, np.array(False)])
    assert [places(events) for events in runs] == [[(0, 0, "If"), (graph, 0, "Neg")] for graph in (1, 2)]
    assert [events[1].operator.output_shapes for events in runs] == [((3, 32),)] * 2


def test_steps_are_reused_while_the_shapes_stay():
    first, other, again = (run[0].operator for run in heard(dense(), [X], [X[:1]], [X]))
    assert first is again
    assert (first.output_shapes, other.output_shapes) == (((3, 16),), ((1, 16),))


def test_a_failing_run_blames_its_operator():
    model = parsed("g (float[N] x, int64[1] i) => (float[1] y) { n = Neg(x) y = Gather(n, i) }")
    with Session(model.SerializeToString()) as session:
        session.attach(listener := Listener(OPERATORS))
        with pytest.raises(InferenceError):
            session.run(X[0], [99])
    assert [(event.tag, event.status) for event in listener.operators] == [("Neg", 0), ("Gather", 1)]


def test_a_sink_reads_the_tape_on_its_own_thread(tmp_path, monkeypatch):
    readers, read = set(), TapeReader._read

    def spy(*arguments):
        readers.add(threading.get_ident())
        return read(*arguments)

    monkeypatch.setattr(TapeReader, "_read", spy)
    with Session(dense().SerializeToString()) as session, ArrowSink(tmp_path / "log") as log:
        session.attach(TracingObserver(log))
        for _ in range(5):
            session.run(X)
    assert readers and threading.get_ident() not in readers
    assert sorted(summarize(tmp_path / "log").operators["index"].to_pylist()) == [0, 1, 2]


@pytest.mark.parametrize("providers", [(CPU,), tuple(onnxruntime.get_available_providers())])
def test_inspect_names_the_providers_that_events_do(providers):
    (events,) = heard(dense(), [X], providers=providers)
    with Session(dense().SerializeToString(), Config(providers=providers)) as session:
        session.prepare()
        assert [op.backend for op in session.describe()[0].operators] == [event.backend for event in events]


def test_an_observer_of_beginnings_gets_the_stepwise_plan():
    class Live(Listener):
        def on_begin(self, event):
            pass

    with Session(dense().SerializeToString()) as session, session.attach(live := Live(OPERATORS)):
        session.run(X)
    assert [(e.metadata1, e.plan) for e in live.operators] == [(i, "stepwise-live") for i in range(3)]


@pytest.mark.parametrize("mask", [OPERATORS, TENSORS, OPERATORS | TENSORS])
@BOTH_TIMINGS
def test_observing_does_not_change_the_random_draws(mask, timing):
    model = parsed("g (float[3, 32] x) => (float[3, 32] y) { y = RandomNormalLike<seed = 1.0>(x) }")
    content = model.SerializeToString()
    with Session(content) as plain, Session(content, Config(timing=timing)) as session:
        for is_observed in (False, True, False):
            tap = session.attach(Listener(mask if is_observed else EventType.DEFAULT))
            np.testing.assert_array_equal(session.run(X)[0], plain.run(X)[0])
            tap.detach()


def test_operators_and_tensors_come_from_a_twin_and_the_serving_instance():
    (events,) = heard(dense(), [X], mask=OPERATORS | TENSORS)
    assert [(event.metadata1, event.plan) for event in events] == [(i, "tapped-timed") for i in range(3)]


def bert(layers):
    """An encoder in the form that onnxruntime fuses into Attention and EmbedLayerNormalization."""
    generator = np.random.default_rng(0)
    weights = {"one": np.float32(1), "low": np.float32(-10000), "root": np.float32(2)}
    weights |= {"split": np.array([0, 0, 2, 4]), "join": np.array([0, 0, 8])}
    weights |= {"positions": np.array([[0, 1, 2]])}

    def weight(*shape):
        weights[name := f"w{len(weights)}"] = generator.normal(size=shape).astype(np.float32)
        return name

    text = f"""
        words = Gather({weight(9, 8)}, ids) kinds = Gather({weight(2, 8)}, types)
        places = Gather({weight(3, 8)}, positions)
        placed = Add(words, places) summed = Add(placed, kinds)
        x0 = LayerNormalization(summed, {weight(8)}, {weight(8)})
        m1 = Unsqueeze<axes = [1]>(mask) m2 = Unsqueeze<axes = [2]>(m1) m3 = Cast<to = 1>(m2)
        m4 = Sub(one, m3) bias = Mul(m4, low)"""
    for i in range(layers):
        for part, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
            text += f"""
                {part}m{i} = MatMul(x{i}, {weight(8, 8)}) {part}a{i} = Add({part}m{i}, {weight(8)})
                {part}r{i} = Reshape({part}a{i}, split) {part}{i} = Transpose<perm = [{order}]>({part}r{i})"""
        text += f"""
            s{i} = MatMul(q{i}, k{i}) d{i} = Div(s{i}, root) b{i} = Add(d{i}, bias)
            p{i} = Softmax<axis = 3>(b{i}) c{i} = MatMul(p{i}, v{i})
            t{i} = Transpose<perm = [0, 2, 1, 3]>(c{i}) j{i} = Reshape(t{i}, join)
            o{i} = MatMul(j{i}, {weight(8, 8)}) ob{i} = Add(o{i}, {weight(8)}) r{i} = Add(ob{i}, x{i})
            x{i + 1} = LayerNormalization(r{i}, {weight(8)}, {weight(8)})"""
    inputs = "int64[1, 3] ids, int64[1, 3] types, int64[1, 3] mask"
    model = parsed(f"g ({inputs}) => (float[1, 3, 8] x{layers}) {{ {text} }}", **weights)
    model.opset_import[0].version = 11  # with a later one, onnxruntime does not recognise the mask
    return model


@BOTH_TIMINGS
def test_attention_and_embedding_fusions_carry_their_nodes(timing):
    (events,) = heard(bert(layers=2), [np.ones((1, 3), np.int64)] * 3, timing=timing)
    attentions = [event.operator for event in events if event.tag == "Attention"]
    assert [operator.name for operator in attentions] == ["p0", "p1"]
    for layer, operator in enumerate(attentions):
        nodes = "qm qa qr q km ka kr k vm va vr v s d b p c t j"
        mask = ("m1", "m2", "m3", "m4", "bias") if layer == 0 else ()
        assert operator.covers == (*mask, *(f"{name}{layer}" for name in nodes.split()))
        assert operator.multiply_adds == 3 * 8 * (3 * 8 + 2 * 3)
    assert [event.operator.covers for event in events if event.tag == "Gemm"] == [
        ("o0", "ob0"),
        ("o1", "ob1"),
    ]
    (embedding,) = (event.operator for event in events if event.tag == "EmbedLayerNormalization")
    assert embedding.covers == ("words", "kinds", "placed", "summed", "x0")
