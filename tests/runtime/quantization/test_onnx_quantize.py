import logging

import numpy as np
import pytest

from runtime import Session, calibrate
from runtime.quantization import verify
from runtime.quantization.verification import OutputNoise
from tests.models import noise

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def quantized(quantize, folder, text, samples, **weights):
    """The paths of a float model and of its quantized form."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    onnx.save(model, folder / "m.onnx")
    with Session(folder / "m.onnx") as session:
        calibrate(session, samples, folder / "r")
    return folder / "m.onnx", quantize(folder / "m.onnx", folder / "r", folder / "q.onnx", rule="absolute")


@pytest.mark.parametrize(
    ("kind", "shape", "weights", "kernel"),
    [
        ("MatMul", (1, 4, 8), (8, 8), "MatMulIntegerToFloat"),
        ("Conv", (1, 8, 4, 4), (8, 8, 1, 1), "QLinearConv"),
    ],
)
def test_operators_that_share_an_input_run_on_integers(quantize, tmp_path, kind, shape, weights, kernel):
    spec = f"float{list(shape)}"
    text = f"g ({spec} x) => ({spec} y) {{ a = {kind}(x, v) b = {kind}(x, w) y = Max(a, b) }}"
    _, out = quantized(
        quantize, tmp_path, text, [[noise(*shape)]], v=noise(*weights), w=noise(*weights, seed=1)
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(out, options, providers=["CPUExecutionProvider"])
    assert [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node].count(kernel) == 2


def test_large_products_do_not_saturate(quantize, tmp_path):
    samples = [[np.ones((1, 4, 64), np.float32)]]
    text = "g (float[1, 4, 64] x) => (float[1, 4, 8] y) { y = MatMul(x, w) }"
    assert (
        verify(*quantized(quantize, tmp_path, text, samples, w=np.ones((64, 8), np.float32)), samples).sqnr_db
        > 40
    )


def test_the_root_logger_is_left_alone(quantize, tmp_path, monkeypatch):
    text = "g (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        quantized(quantize, tmp_path, text, [[noise(1, 8)]], w=noise(8, 8))
        assert logging.root.handlers == []


def test_an_output_that_changes_shape_is_reported_as_such(quantize, optap, tmp_path):
    text = """g (float[1, 8] x) => (float[N, 2] found) <float limit = {0.5}> {
        scores = MatMul(x, w)
        above = Greater(scores, limit)
        places = NonZero(above)
        rows = Transpose(places)
        found = Cast<to = 1>(rows) }"""
    faint = np.full((1, 8), 0.01, np.float32)
    model, out = quantized(quantize, tmp_path, text, [[faint]], w=np.eye(8, dtype=np.float32))
    report = verify(model, out, [[faint], [faint * 100]])
    assert (report.sqnr_db, report.same_answers) == (-200, None)
    assert report.outputs == (OutputNoise("found", 200, 1),)
    np.save(tmp_path / "x.npy", faint * 100)
    said = optap("quantize", model, "--ranges", "r", "--out", "b", "--inputs", "x.npy", status=1).stdout
    assert "'found' has another shape than the float model's on 1 of 1 sample," in said
    assert "-200" not in said
    assert "--keep-float" not in said


def test_the_command_names_the_ruined_output_and_an_operator_that_it_quantized(quantize, optap, tmp_path):
    text = """g (float[1, 8] x) => (float[1, 8] fine, float[1, 8] ruined) {
        fine = Neg(x)
        product = MatMul(x, w)
        ruined = Sub(product, x) }"""
    model, out = quantized(quantize, tmp_path, text, [[noise(1, 8)]], w=np.eye(8, dtype=np.float32) * 1.0001)
    np.save(tmp_path / "x.npy", noise(1, 8))
    result = optap("quantize", model, "--ranges", "r", "--out", out, "--force", "--inputs", "x.npy", status=1)
    said = result.stdout
    assert "('ruined', the noisiest of 2)" in said
    assert "far from the float model: an SQNR of" in result.stderr
    assert "larger than the float model" in said
    assert "--keep-float 1" in said
