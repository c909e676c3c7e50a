"""A ruined result is mended or refused, and never written."""

import numpy as np
import pytest

import sinks
from instrument import OptapError, TensorKey
from runtime import AccuracyError, Session, calibrate
from runtime.model.graph import Model, Operator, Subgraph, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.quantization import Sandbox, quantize_with_outcome
from runtime.quantization.recipe import keyed_tensors
from runtime.quantization.repairs import uneven_joins
from runtime.quantization.samples import divided
from tests.runtime.quantization.test_repairs import ROWS, noise, onnx_chain, onnx_model, tflite_chain


@pytest.fixture(scope="module")
def quantize():
    with Sandbox() as sandbox:
        yield lambda *arguments, **options: quantize_with_outcome(*arguments, sandbox=sandbox, **options)


def recorded(model, samples, path):
    with Session(model) as session:
        calibrate(session, samples, path)
    return path


def onnx_head():
    text = """g (float[1,8,4] x) => (float[1,6,4] y) {
        boxes = Conv(x, u) s = Conv(x, v) scores = Sigmoid(s)
        both = Concat<axis=1>(boxes, scores) y = Conv(both, w) }"""
    model = onnx_model(text, u=noise(4, 8, 1) * 100, v=noise(2, 8, 1), w=np.eye(6, dtype="f")[..., None])
    return model, [[x.T[None].copy()] for (x,) in ROWS], lambda y: y[0, 4:]


def tflite_head():
    tensors = [Tensor(f"t{i}", "float32", (4, width)) for i, width in enumerate((8, 4, 2, 2, 6, 6))]
    weights = noise(4, 8) * 100, noise(2, 8), np.eye(6, dtype="f")
    tensors += [Tensor.constant(f"w{i}", values) for i, values in enumerate(weights)]
    operators = (
        Operator(0, "FULLY_CONNECTED", (0, 6, -1), (1,), {}, "FullyConnectedOptions"),
        Operator(1, "FULLY_CONNECTED", (0, 7, -1), (2,), {}, "FullyConnectedOptions"),
        Operator(2, "LOGISTIC", (2,), (3,)),
        Operator(3, "CONCATENATION", (1, 3), (4,), {"axis": 1}, "ConcatenationOptions"),
        Operator(4, "FULLY_CONNECTED", (4, 8, -1), (5,), {}, "FullyConnectedOptions"),
    )
    return (
        write_tflite(Model((Subgraph(0, tuple(tensors), operators, (0,), (5,)),))),
        ROWS,
        lambda y: y[:, 4:],
    )


@pytest.mark.parametrize("make", [onnx_head, tflite_head])
def test_a_join_of_boxes_and_scores_stays_in_float_with_what_follows(quantize, tmp_path, make):
    model, samples, scores = make()
    outcome = quantize(model, recorded(model, samples, tmp_path / "r"), tmp_path / "q")
    assert outcome.recipe.keep_float == {(0, 3), (0, 4)}
    assert outcome.integer_share.integer_operators >= 2
    with Session(model) as exact, Session(outcome.path) as rounded:
        errors = [scores(exact.run(*x)[0]) - scores(rounded.run(*x)[0]) for x in samples]
    assert np.abs(errors).mean() < 0.01


def test_an_integer_output_cannot_hold_such_a_join(quantize, tmp_path):
    model, samples, _ = tflite_head()
    with pytest.raises(OptapError, match="cannot share one scale"):
        quantize(model, recorded(model, samples, tmp_path / "r"), tmp_path / "q", float_io=False)
    with pytest.raises(AccuracyError):
        quantize(model, tmp_path / "r", tmp_path / "q", float_io=False, samples=samples)


@pytest.mark.parametrize(("width", "kept"), [(10, []), (100, [[(0, 1), (0, 2), (0, 3)]])])
def test_a_join_deep_inside_stays_in_float_only_up_to_the_next_layer(width, kept):
    text = """g (float[1,4] x) => (float[1,8] y) { n = Neg(x) j = Concat<axis=1>(x, n) r = Relu(j)
        a = MatMul(r, w) b = MatMul(a, w) c = MatMul(b, w) y = MatMul(c, w) }"""
    model = load_model(onnx_model(text, w=noise(8, 8)))
    ranges = {key: (0, width) for key, _ in keyed_tensors(model)} | {TensorKey(0, 0, 0, 0): (-1, 0)}
    assert [join.operators for join in uneven_joins(model, ranges, "int8")] == kept


def close_logits(body):
    """The classes lie less than one step apart."""
    text = f"g (float[N,8,1,1] x) => (float[N,8] logits) {{ {body} logits = Flatten(c) }}"
    weights = {"v": noise(8, 8, 1, 1), "w": noise(8, 8, 1, 1, seed=1) / 9, "b": np.full(8, 900, "f")}
    return onnx_model(text, **weights), [[x[..., None, None]] for (x,) in ROWS]


def test_a_ruined_result_leaves_the_output_as_it_was(quantize, tmp_path):
    (model, samples), out = close_logits("c = Conv(x, w, b)"), tmp_path / "int8.onnx"
    out.write_text("shipped")
    for _ in range(2):
        with pytest.raises(AccuracyError, match=r"same answers is below 90.*int8\.rejected\.onnx") as caught:
            quantize(model, None, out, samples=samples, overwrite=True)
    assert out.read_text() == "shipped"
    assert {path.name for path in tmp_path.iterdir()} == {"int8.onnx", caught.value.attempt.name}
    assert not caught.value.outcome.is_reached
    assert quantize(model, None, out, samples=samples, overwrite=True, min_same_answers=0).path == out


def test_a_result_below_the_floors_is_mended_unasked(quantize, tmp_path):
    model, samples = close_logits("a = Conv(x, v) c = Conv(a, w, b)")
    outcome = quantize(model, None, tmp_path / "q", samples=iter(samples), rule="absolute")
    assert outcome.recipe.keep_float == {(0, 1)}
    assert outcome.report.same_answers >= 0.9
    assert (outcome.recording.runs, outcome.report.samples) == (15, 15)


@pytest.mark.parametrize(("count", "shared"), [(19, 19), (20, 0), (4100, 0)])
def test_calibration_sees_none_of_the_samples_to_judge_on_if_there_are_enough(tmp_path, count, shared):
    calibration, number, judged = divided([[np.array(at)] for at in range(count)], tmp_path / "judged")
    seen, unseen = ({int(x) for (x,) in samples} for samples in (calibration, judged))
    assert (len(seen), len(seen & unseen), len(seen | unseen)) == (number, shared, count)
    assert len(judged) <= 2000
    assert max(unseen) > count * 0.8


def test_ranges_that_name_no_model_need_trust(quantize, tmp_path):
    model = tflite_chain()
    named, bare = recorded(model, ROWS, tmp_path / "r"), tmp_path / "bare"
    bare.write_bytes(named.read_bytes())
    for ranges in (bare, [named, bare], sinks.read_ranges(bare)):
        with pytest.raises(OptapError, match="which model"):
            quantize(model, ranges, tmp_path / "q")
    assert quantize(model, bare, tmp_path / "q", trust_ranges=True).path.exists()


@pytest.mark.parametrize(("make", "name"), [(tflite_chain, "q.ONNX"), (onnx_chain, "q.tflite")])
def test_a_file_does_not_get_the_other_formats_name(quantize, tmp_path, make, name):
    with pytest.raises(OptapError, match="convert"):
        quantize(make(), None, tmp_path / name, scheme="dynamic")
    assert not list(tmp_path.iterdir())


def test_a_weight_only_file_is_said_not_to_be_for_tflite_micro(quantize, tmp_path):
    assert "TFLite Micro" in quantize(tflite_chain(), None, tmp_path / "q", scheme="weight-only").notes[-1]
