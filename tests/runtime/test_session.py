"""The session as a caller sees it: opening, details, inputs, errors, closing."""

import gc
import weakref

import numpy as np
import pytest

from instrument import BufferedProfiler, Bus, EventType, MinMaxRecorder, OptapError, Status, TracingObserver
from runtime import Config, Session, sample
from runtime.model.builder import SubgraphBuilder
from tests import models
from tests.models import StockLiteRt, assert_identical, noise

A, B = noise(1, 8), noise(1, 4)


@pytest.fixture
def session():
    with Session(models.branching()) as session:
        yield session


def test_path_and_bytes_give_stock_litert_outputs(tmp_path):
    content = models.branching()
    (tmp_path / "m.tflite").write_bytes(content)
    for source in (content, bytearray(content), tmp_path / "m.tflite", str(tmp_path / "m.tflite")):
        assert_identical(Session(source).run(A, B), StockLiteRt(content).run(A, B))


def test_the_litert_backend_uses_builtin_kernels():
    images = sample.digits()[0][:3]
    session = Session(sample.MODEL, Config(backends=("litert",)))
    expected = StockLiteRt(sample.MODEL.read_bytes(), xnnpack=False).run(images)
    assert_identical(session.run(images), expected)
    session.attach(profiler := BufferedProfiler(mask=EventType.OPERATOR_INVOKE_EVENT))
    assert_identical(session.run(images), expected)
    assert {event.backend for event in profiler.events} == {"litert"}


def test_details(session):
    assert [(s.name, s.dtype, s.shape, s.shape_signature) for s in session.inputs] == [
        ("a", np.float32, (1, 8), (-1, 8)),
        ("b", np.float32, (1, 4), (-1, 4)),
    ]
    assert [spec.name for spec in session.outputs] == ["scores", "total"]


def test_inputs_in_any_lossless_form(session):
    a, b = noise(3, 8), noise(3, 4)
    expected = session.run(a, b)
    assert_identical(session.run({"b": b, "a": a}), expected)
    assert_identical(session.run(np.asfortranarray(a), b.astype(">f4")), expected)
    assert_identical(session.run(a.tolist(), np.repeat(b, 2, axis=1)[:, ::2]), expected)


def test_outputs_belong_to_the_caller(session):
    session.attach(BufferedProfiler())
    kept = [session.run(noise(1, 8, seed=seed), B)[0] for seed in range(4)]
    assert len({output.tobytes() for output in kept}) == 4


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((A,), r"got 1 inputs.*'a' \(float32 \[\?, 8\]\), 'b'"),
        ((A, noise(1, 5)), r"'b' must be float32 \[\?, 4\], but has shape \[1, 5\]"),
        ((A[0], B), r"'a' must be.*batch axis"),
        ((A.astype(np.float64), B), r"'a' must be float32.*is float64"),
        (({"a": A},), r"'b'.*missing"),
        (({"a": A, "c": B},), r"no input 'c'"),
        ((A, None), r"'b' must be float32"),
    ],
)
def test_wrong_inputs_are_named(session, inputs, message):
    with pytest.raises(OptapError, match=message):
        session.run(*inputs)
    assert session.run(A, B)[0].shape == (1, 6)


def test_signatures():
    session = Session(models.two_signatures())
    assert {key: s.inputs[0].name for key, s in session.signatures.items()} == {"negate": "x", "square": "y"}
    x, y = noise(1, 3), noise(2)
    profiler = BufferedProfiler(mask=EventType.OPERATOR_INVOKE_EVENT)
    for _ in range(2):
        assert_identical(session.run({"x": x}), [-x])
        assert_identical(session.run({"square_y:0": y}, signature="square"), [y * y])
        session.attach(profiler)
    assert [(e.tag, e.metadata2) for e in profiler.events] == [("NEG", 0), ("SQUARE", 1)]
    with pytest.raises(OptapError, match=r"no signature 'cube'.*negate"):
        session.run(y, signature="cube")


def test_a_missing_custom_operator_is_refused_by_name():
    with pytest.raises(OptapError, match="custom operator Triple"):
        Session(models.custom()).prepare()


def test_a_custom_operator_that_only_xnnpack_has_is_served_and_timed():
    graph = SubgraphBuilder()
    x, y = graph.input((1, 2, 2, 1)), graph.tensor((1, 4, 4, 1))
    weights = graph.apply("DEQUANTIZE", [np.ones((1, 2, 2, 1), np.float16)], (1, 2, 2, 1))
    same_padding_and_strides = np.array([1, 2, 2], np.int32).tobytes()
    operands = [x, weights, np.ones(1, np.float32)]
    graph.operator(
        "Convolution2DTransposeBias", operands, [y], is_custom=True, custom_options=same_padding_and_strides
    )
    model, profiler = models.tflite(graph.build(y)), BufferedProfiler()
    with Session(model) as session, session.attach(profiler):
        assert (session.run(np.ones((1, 2, 2, 1), np.float32))[0] == 2).all()
    assert "Convolution2DTransposeBias" in [event.tag for event in profiler.events]
    with pytest.raises(OptapError, match=r"custom operator Convolution2DTransposeBias.*register_kernel"):
        Session(model, Config(backends="litert")).prepare()


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: TracingObserver("log"), "ArrowSink"),
        (lambda: MinMaxRecorder("minmax.bin"), "MinMaxSink"),
        (lambda: Session(models.custom(), {"threads": 2}), "must be a Config"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused_at_once(mistake, advice):
    with pytest.raises(OptapError, match=advice):
        mistake()


@pytest.mark.parametrize("content", [b"", b"not a model at all", models.branching()[:200]])
def test_a_bad_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "bad.tflite").write_bytes(content)
    with pytest.raises(OptapError, match=r"cannot open .*bad\.tflite"):
        Session(tmp_path / "bad.tflite")


def test_a_failing_operator_ends_its_event_and_leaves_the_session_usable():
    session = Session(models.lookup())
    expected = session.run(models.ints(1))
    with pytest.raises(OptapError, match="out of bounds"):
        session.run(models.ints(9))
    tap = session.attach(profiler := BufferedProfiler())
    with pytest.raises(OptapError, match="out of bounds"):
        session.run(models.ints(9))
    assert [(e.tag, e.status) for e in profiler.events] == [
        ("Invoke", Status.ERROR),
        ("GATHER", Status.ERROR),
    ]
    assert_identical(session.run(models.ints(1)), expected)
    assert tap.active


def test_close_detaches_and_refuses_further_use(session):
    tap = session.attach(BufferedProfiler())
    session.close()
    session.close()
    assert tap.reason == "closed"
    for call in (lambda: session.run(A, B), session.reset_state, lambda: session.attach(BufferedProfiler())):
        with pytest.raises(OptapError, match="closed"):
            call()


def test_sessions_share_a_bus():
    bus = Bus()
    first, second = Session(models.branching(), bus=bus), Session(models.lookup(), bus=bus)
    everything, only_second = (BufferedProfiler(mask=EventType.OPERATOR_INVOKE_EVENT) for _ in range(2))
    tap = bus.attach(everything)
    second.attach(only_second)
    with bus.run():
        first.run(A, B)
        second.run(models.ints(0))
    assert tap.runs == 1
    assert [event.model.index for event in everything.events] == [0, 0, 0, 0, 1, 1]
    assert [event.tag for event in only_second.events] == ["GATHER", "TANH"]


def test_a_shared_bus_does_not_keep_a_session_alive():
    bus = Bus()
    session = Session(models.branching(), bus=bus)
    session.attach(BufferedProfiler())
    session.run(A, B)
    reference = weakref.ref(session)
    del session
    gc.collect()
    assert reference() is None


def test_the_embedded_model_is_small_and_right():
    images, labels = sample.digits()
    assert (Session(sample.MODEL).run(images)[0].argmax(axis=1) == labels).mean() >= 0.95
    assert sample.MODEL.stat().st_size + sample.DATA.stat().st_size < 300_000


def test_shapes_of_one_size_are_told_apart():
    with Session(models.chain("NEG", shape=(-1, -1))) as session:
        for shape in ((2, 3), (3, 2), (1, 6), (0, 6), (6, 0), (6, 1), (2, 3)):
            assert_identical(session.run(noise(*shape)), [-noise(*shape)])
