import numpy as np
import pytest

from runtime import Session, calibrate
from runtime.model.loading import load_model
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import Recipe, ranges_of_model
from sinks import read_ranges
from tests.models import noise

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

IMAGE, ROWS = noise(1, 4, 6, 6), noise(6, 4, seed=1)
WEIGHTS = {
    "k": noise(4, 4, 1, 1, seed=2),
    "w": noise(4, 4, seed=3),
    "b": noise(4, seed=4),
    "v": np.array([0.5, 1, 2, 4], np.float32),
}
RESIDUAL = """a = Conv(x, k) n = BatchNormalization(a, v, b, b, v) r = Relu(n)
    c = Conv(r, k, b) s = Add(c, r) t = Relu(s) y = Conv(t, k)"""


def prepared(folder, body, x, functions="", **weights):
    """The model's format, and its ranges."""
    header = '<ir_version: 8, opset_import: ["" : 17, "own" : 1]>'
    spec = f"{'float' if x.dtype.kind == 'f' else 'int64'}{list(x.shape)}"
    proto = onnx.parser.parse_model(f"{header} g ({spec} x) => (y) {{ {body} }} {functions}")
    stored = {name: values for name, values in (WEIGHTS | weights).items() if f" {name}" in body}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in stored.items())
    with Session(proto.SerializeToString()) as session:
        calibrate(session, [[x]], folder / "ranges")
    model = load_model(proto.SerializeToString())
    return format_of(model), ranges_of_model(model, read_ranges(folder / "ranges").ranges("absolute"), {})


def answer(content, x):
    return onnxruntime.InferenceSession(content).run(None, {"x": x})[0]


def kernels(folder, content):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(content, options)
    found = [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]
    return [kind for kind in found if kind not in ("Transpose", "QuantizeLinear", "DequantizeLinear")]


def test_a_residual_block_is_all_integer(tmp_path):
    file_format, ranges = prepared(tmp_path, RESIDUAL, IMAGE)
    content = file_format.quantize(Recipe("int8", ranges)).content
    assert kernels(tmp_path, content) == ["QLinearConv", "QLinearConv", "QLinearAdd", "QLinearConv"]
    assert file_format.integer_share(content) == (4, 4, 48, 48)  # one shared filter, and two biases
    assert file_format.quantizable_ids("int8") == [(0, 0), (0, 3), (0, 6)]
    assert file_format.quantize(Recipe("int8", ranges)).content == content


def test_keeping_a_batch_norm_in_float_keeps_its_convolution(tmp_path):
    file_format, ranges = prepared(tmp_path, RESIDUAL, IMAGE)
    content = file_format.quantize(Recipe("int8", ranges, frozenset({(0, 1)}))).content
    assert kernels(tmp_path, content).count("QLinearConv") == 2
    share = file_format.integer_share(content)
    assert share.integer_operators < share.operators


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, w) y = Add(a, b)",
        "a = Gemm(x, w, b) y = Relu(a)",
        "a = Gemm(x, w, b) r = Relu(a) y = Gemm(r, w)",
        "a = Gemm(x, w, b) c = Gemm(a, w) y = Max(a, c)",
    ],
)
def test_dense_layers_run_on_integers(tmp_path, body):
    file_format, ranges = prepared(tmp_path, body, ROWS)
    found = kernels(tmp_path, file_format.quantize(Recipe("int8", ranges)).content)
    assert sum(kind.startswith(("QGemm", "MatMulInteger")) for kind in found) == body.count("w")


@pytest.mark.parametrize("scheme", ["int8", "dynamic", "weight-only"])
@pytest.mark.parametrize(
    ("body", "x", "gains"),
    [
        ("y = MatMul(x, w)", ROWS, 1),
        ("y = Gemm<alpha = 2.0>(x, w, b)", ROWS, 1),
        ("a = Conv(x, k) y = BatchNormalization(a, v, b, b, v)", IMAGE, np.sqrt(WEIGHTS["v"])),
    ],
)
def test_a_shift_is_added_to_the_operator_s_own_result(tmp_path, scheme, body, x, gains):
    file_format, ranges = prepared(tmp_path, body, x)
    shift = np.array([0.3, -0.3, 0.2, 0], np.float32)
    plain, shifted = (
        answer(file_format.quantize(Recipe(scheme, ranges, bias_shifts=shifts)).content, x)
        for shifts in ({}, {(0, 0): shift})
    )
    np.testing.assert_allclose(
        (shifted - plain).swapaxes(0, 1).reshape(4, -1).mean(1), shift * gains, atol=0.04
    )


def test_a_dead_channel_keeps_its_bias_and_a_note_says_so(tmp_path):
    file_format, ranges = prepared(tmp_path, "y = Conv(x, k, v)", IMAGE, k=WEIGHTS["k"] * np.float32(1e-9))
    content, (note,) = file_format.quantize(Recipe("int8", ranges))
    np.testing.assert_allclose(answer(content, IMAGE)[0, :, 0, 0], WEIGHTS["v"], atol=0.02)
    assert "wider scale" in note and "operator 0" in note


def test_neighbouring_weights_cannot_saturate_16_bits(tmp_path):
    file_format, ranges = prepared(tmp_path, "y = Conv(x, k)", IMAGE, k=np.ones((4, 4, 1, 1), np.float32))
    stored = onnx.load_from_string(file_format.quantize(Recipe("int8", ranges)).content).graph.initializer
    (weights,) = (onnx.numpy_helper.to_array(tensor) for tensor in stored if len(tensor.dims) == 4)
    assert 120 * 255 < 2 * int(weights.max()) * 255 < 2**15


def test_an_operator_in_a_local_function_has_the_id_of_the_call(tmp_path):
    function = """<domain: "own", opset_import: ["" : 17]>
        dense (p, q) => (r) { t = Tanh(p) m = MatMul(t, q) r = Neg(m) }"""
    file_format, ranges = prepared(tmp_path, "a = own.dense(x, w) y = own.dense(a, w)", ROWS, function)
    assert file_format.quantizable_ids("int8") == [(0, 0), (0, 1)]
    for kept, integer_operators in [((), 2), ([(0, 1)], 1)]:
        content = file_format.quantize(Recipe("int8", ranges, frozenset(kept))).content
        assert file_format.integer_share(content).integer_operators == integer_operators


@pytest.mark.parametrize(("scheme", "share"), [("int8", 0.3), ("dynamic", 0.3), ("float16", 0.52)])
def test_an_embedding_table_shrinks_and_keeps_its_faint_rows(tmp_path, scheme, share):
    table, rows = noise(200, 64) * np.logspace(-3, 1, 200, dtype=np.float32)[:, None], np.array([0, 7, -1])
    file_format, ranges = prepared(tmp_path, "y = Gather( table, x)", rows, table=table)
    content = file_format.quantize(Recipe(scheme, ranges)).content
    assert len(content) < share * table.nbytes
    assert (np.abs(answer(content, rows) - table[rows]).max(1) < 0.01 * np.abs(table[rows]).max(1)).all()


def test_weights_beyond_float16_stay_float32(tmp_path):
    body = "a = MatMul(x, huge) y = MatMul(a, w)"
    file_format, _ = prepared(tmp_path, body, ROWS, huge=WEIGHTS["w"] * np.float32(1e6))
    content, (note,) = file_format.quantize(Recipe("float16", {}))
    assert np.isfinite(answer(content, ROWS)).all()
    assert "float32, in operator 0" in note
