"""Gradients against finite differences, and the trainer's promises."""

from dataclasses import replace

import numpy as np
import pytest

from instrument import BufferedProfiler, NonFiniteWatch, OptapError, TracingObserver
from runtime import Config, Session, sample
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.training import Trainer
from sinks import ArrowSink, read_counters, summarize
from tests import models
from tests.models import ints, noise
from tests.recorder import OPERATOR

IMAGE = (-1, 5, 5, 2)
STRIDE_1, STRIDE_2 = ({"stride_w": n, "stride_h": n} for n in (1, 2))
DILATED = {"dilation_w_factor": 2, "dilation_h_factor": 2, **STRIDE_1}
POOL = {"filter_width": 2, "filter_height": 3, "padding": "SAME", **STRIDE_2}
CONV, DEPTHWISE = [noise(3, 3, 2, 2), noise(3)], [noise(1, 3, 3, 4), noise(4)]

# The type, its inputs after the first (None for the first again), the output's shape, and its options.
CASES = [
    (
        "CONV_2D",
        CONV,
        (5, 5, 3),
        "Conv2D",
        {"padding": "SAME", "fused_activation_function": "RELU", **STRIDE_1},
    ),
    ("CONV_2D", CONV, (3, 3, 3), "Conv2D", {"padding": "SAME", **STRIDE_2}),
    ("CONV_2D", CONV, (1, 3, 3), "Conv2D", {"padding": "VALID", **DILATED}),
    ("DEPTHWISE_CONV_2D", DEPTHWISE, (3, 3, 4), "DepthwiseConv2D", {"depth_multiplier": 2, **STRIDE_2}),
    ("DEPTHWISE_CONV_2D", DEPTHWISE, (5, 5, 4), "DepthwiseConv2D", {"depth_multiplier": 2, **DILATED}),
    (
        "FULLY_CONNECTED",
        [noise(3, 50), noise(3)],
        (3,),
        "FullyConnected",
        {"fused_activation_function": "RELU6"},
    ),
    *((type, [], (3, 3, 2), "Pool2D", POOL) for type in ("AVERAGE_POOL_2D", "MAX_POOL_2D")),
    *((type, [None], (5, 5, 2), type.title(), {}) for type in ("ADD", "MUL")),
    *((type, [np.float32([2, 3])], (5, 5, 2), type.title(), {}) for type in ("SUB", "DIV")),
    *(
        (type, [], (5, 5, 2), "", {})
        for type in ("RELU", "RELU6", "RELU_N1_TO_1", "TANH", "LOGISTIC", "HARD_SWISH")
    ),
    ("LEAKY_RELU", [], (5, 5, 2), "LeakyRelu", {"alpha": 0.2}),
    ("MEAN", [ints(1, -2)], (2,), "Reducer", {}),
    ("MEAN", [np.array(1, np.int32)], (5, 2), "Reducer", {}),
    ("PAD", [ints(0, 0, 1, 0, 0, 2, 0, 0).reshape(4, 2)], (6, 7, 2), "", {}),
    ("RESHAPE", [ints(1, 50)], (50,), "", {}),
    ("CONCATENATION", [None], (5, 5, 4), "Concatenation", {"axis": -1}),
    ("SOFTMAX", [], (5, 5, 2), "Softmax", {"beta": 0.7}),
]


def first_layer(graph):
    weights = [noise(2, 1, 1, 2, seed=3), noise(2, seed=4)]
    return graph.apply("CONV_2D", [graph.input(IMAGE), *weights], IMAGE, "Conv2DOptions", **STRIDE_1)


def assert_gradients_are_right(content, x, expected, **options):
    trainer = Trainer(Session(content), rate=1, **options)
    start = trainer._state
    trainer.step(x, expected)
    for i, after in trainer._state.weights.items():
        gradient, direction, losses = start.weights[i] - after, noise(*after.shape, seed=i), []
        for shift in (1e-3, -1e-3):
            trainer._state = replace(
                start, weights={**start.weights, i: start.weights[i] + shift * direction}
            )
            losses.append(trainer.step(x, expected, update=False))
        assert (gradient * direction).sum() == pytest.approx(
            (losses[0] - losses[1]) / 2e-3, rel=0.02, abs=3e-3
        )


@pytest.mark.parametrize(("type", "more", "shape", "table", "options"), CASES)
def test_each_gradient(type, more, shape, table, options):
    graph = SubgraphBuilder()
    x = first_layer(graph)
    y = graph.apply(
        type,
        [x, *(x if i is None else i for i in more)],
        (-1, *shape),
        table and f"{table}Options",
        **options,
    )
    assert_gradients_are_right(
        models.tflite(graph.build(y)), noise(3, *IMAGE[1:], seed=9), noise(3, *shape, seed=8)
    )


@pytest.mark.parametrize("type", ["ADD", "SUB", "MUL", "DIV"])
def test_a_broadcast_operands_gradient(type):
    graph = SubgraphBuilder()
    x = first_layer(graph)
    mean = graph.apply("MEAN", [x, ints(1, 2)], (-1, 1, 1, 2), "ReducerOptions", keep_dims=True)
    y = graph.apply(
        type, [x, graph.apply("LOGISTIC", [mean], (-1, 1, 1, 2))], IMAGE, f"{type.title()}Options"
    )
    assert_gradients_are_right(
        models.tflite(graph.build(y)), noise(3, *IMAGE[1:]), noise(3, *IMAGE[1:], seed=8)
    )


@pytest.mark.parametrize("reduction", ["sum", "sum-over-batch-size"])
def test_cross_entropy(reduction):
    x, labels = sample.digits()[0][:4], np.array([0, 1, 2, 3])
    options = {"loss": "cross-entropy", "reduction": reduction, "last": 2}
    assert_gradients_are_right(sample.MODEL, x, labels, **options)
    losses = -np.log(Session(sample.MODEL).run(x)[0][range(4), labels])
    expected = losses.sum() if reduction == "sum" else losses.mean()
    assert Trainer(Session(sample.MODEL), **options).step(x, labels) == pytest.approx(expected, rel=1e-3)


def test_an_operator_without_a_gradient_is_refused_only_on_the_trained_path():
    graph = SubgraphBuilder()
    x = graph.apply("SIN", [models.dense(graph, graph.input((-1, 4)), 4, 4)], (-1, 4))
    session = Session(models.tflite(graph.build(models.dense(graph, x, 4, 4))))
    with pytest.raises(OptapError, match=r"operator 1 \(SIN\)"):
        Trainer(session)
    trainer = Trainer(session, last=1, rate=0.1)
    assert trainer.step(noise(2, 4), noise(2, 4)) > trainer.step(noise(2, 4), noise(2, 4))


def test_a_checkpoint_resumes_exactly_and_the_export_serves_alike(tmp_path):
    x, y, content = noise(8, 4), noise(8, 4, seed=1), models.two_branches(4, rows=-1)
    session = Session(content)
    unbroken, resumed = (Trainer(s, optimizer="adam", rate=0.05) for s in (session, Session(content)))
    before = session.run(x)
    for step in range(6):
        if step == 3:
            unbroken.save_checkpoint(tmp_path / "c.npz")
        unbroken.step(x, y)
    resumed.load_checkpoint(tmp_path / "c.npz")
    for _ in range(3):
        resumed.step(x, y)
    resumed.export(tmp_path / "m.tflite")
    models.assert_identical(session.run(x), models.StockLiteRt((tmp_path / "m.tflite").read_bytes()).run(x))
    assert np.square(session.run(x)[0] - y).mean() < np.square(before[0] - y).mean()
    with pytest.raises(OptapError, match="another"):
        Trainer(Session(content)).load_checkpoint(tmp_path / "c.npz")


def test_a_rate_from_a_numpy_schedule_leaves_the_weights_float32():
    x, outputs = noise(2, 4), []
    for rate in (0.01, np.float64(0.01)):
        session = Session(models.two_branches(4, rows=-1))
        trainer = Trainer(session)
        trainer.rate = rate
        trainer.step(x, x)
        outputs.append(session.run(x))
    models.assert_identical(*outputs)


def test_cross_entropy_over_one_class_is_refused():
    graph = SubgraphBuilder()
    session = Session(models.tflite(graph.build(models.dense(graph, graph.input((-1, 4)), 4, 1))))
    with pytest.raises(OptapError, match="always 0"):
        Trainer(session, loss="cross-entropy")


def test_a_circle_model_that_cannot_be_written_is_refused_before_it_is_trained(monkeypatch):
    graph = SubgraphBuilder()
    x = graph.apply("RMS_NORM", [graph.input((1, 4)), noise(4)], (1, 4))
    model = Model((graph.build(models.dense(graph, x, 4, 4)),))
    monkeypatch.setattr("runtime.engines.litert.engine.read_litert_model", lambda *source: model)
    with pytest.raises(OptapError, match="no BuiltinOperator RMS_NORM"):
        Trainer(Session(b"circle"))


@pytest.mark.parametrize("name", ["version", "tensor_1"])
def test_a_checkpoint_that_holds_a_pickle_is_refused(tmp_path, name):
    trainer = Trainer(Session(sample.MODEL))
    trainer.save_checkpoint(tmp_path / "c.npz")
    with np.load(tmp_path / "c.npz") as arrays:
        np.savez(tmp_path / "pickled.npz", **{**arrays, name: np.array(1, object)})
    with pytest.raises(OptapError, match="not a whole optap checkpoint"):
        trainer.load_checkpoint(tmp_path / "pickled.npz")


@pytest.mark.parametrize(
    ("inputs", "targets", "cause"),
    [
        ([(2, 3, 4), (2, 5, 4)], [(4, 3, 4)], "x: its samples differ in shape"),
        ([(4, 3, 4)], [(2, 3, 4), (2, 5, 4)], "y: its samples differ in shape"),
        ([(4, 3, 4)], [(4, 2, 3, 4)], "x has 4 samples, but y has 8"),
    ],
)
def test_the_command_refuses_data_that_makes_no_batches(optap, tmp_path, inputs, targets, cause):
    graph = SubgraphBuilder()
    y = graph.apply(
        "FULLY_CONNECTED",
        [graph.input((1, -1, 4)), noise(4, 4), -1],
        (1, -1, 4),
        "FullyConnectedOptions",
        keep_num_dims=True,
    )
    (tmp_path / "m.tflite").write_bytes(models.tflite(graph.build(y)))
    for folder, shapes in (("x", inputs), ("y", targets)):
        (tmp_path / folder).mkdir()
        for number, shape in enumerate(shapes):
            np.save(tmp_path / folder / f"{number}.npy", noise(*shape))
    result = optap("train", "m.tflite", "--inputs", "x", "--targets", "y", "--out", "t.tflite", status=2)
    assert cause in result.stderr


def test_phases_and_the_loss_reach_the_log(tmp_path):
    with ArrowSink(tmp_path) as log, Session(models.two_branches(4)) as session:
        session.attach(TracingObserver(log))
        heard = session.attach(BufferedProfiler(mask=OPERATOR)).observer
        trainer = Trainer(session, last=2)
        losses = [trainer.step(noise(2, 4), noise(2, 4)) for _ in range(3)]
    order = [*((i, "forward") for i in range(7)), (5, "backward"), (4, "backward"), (4, "update")]
    assert [(event.metadata1, event.phase) for event in heard.events] == order * 3
    assert [(row["index"], row["phase"]) for row in summarize(tmp_path).operators.to_pylist()] == order
    assert read_counters(tmp_path)["value"].to_pylist() == losses


def test_the_watch_sees_a_gradient_overflow():
    graph = SubgraphBuilder()
    y = graph.apply(
        "FULLY_CONNECTED", [graph.input((1, 1)), np.float32([[1e-15]]), -1], (1, 1), "FullyConnectedOptions"
    )
    session, watch = Session(models.tflite(graph.build(y))), NonFiniteWatch()
    session.attach(watch)
    Trainer(session).step(np.float32([[1e30]]), np.float32([[0]]))
    assert (watch.finding.tensor.index, watch.finding.tensor.phase) == (0, "backward")


def test_the_command_relearns_resnets_last_layer(corpus, optap, tmp_path):
    model = load_model(corpus / "models/resnet8_float.tflite")
    (graph,) = model.subgraphs
    blank = graph.operators[-2].inputs[1:]
    tensors = [
        Tensor.constant(t.name, noise(*t.shape) / 10) if i in blank else t
        for i, t in enumerate(graph.tensors)
    ]
    (tmp_path / "m.tflite").write_bytes(
        write_tflite(replace(model, subgraphs=(replace(graph, tensors=tensors),)))
    )
    data, test = corpus / "data/cifar10_calibration.npz", np.load(corpus / "data/cifar10_test.npz")
    options = "--loss", "cross-entropy", "--optimizer", "adam", "--rate", 0.01, "--epochs", 20, "--last", 2
    optap("train", "m.tflite", "--inputs", data, "--targets", data, *options, "--out", "t.tflite")
    (scores,) = Session(tmp_path / "t.tflite", Config()).run(test["x"].astype(np.float32))
    assert np.mean(scores.argmax(1) == test["y"]) >= 0.82


def test_the_embedded_model_is_good():
    images, labels = sample.digits()
    assert np.mean(Session(sample.MODEL).run(images)[0].argmax(1) == labels) >= 0.97
