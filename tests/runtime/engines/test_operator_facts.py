"""Each engine's multiply-adds, types and layers, against published totals and counts made another way."""

import numpy as np
import pytest

import optap
from runtime.model.builder import SubgraphBuilder
from runtime.model.describing import onnx_multiply_adds
from tests import models
from tests.models import ints, noise


@pytest.fixture
def operators(tmp_path_factory):
    """Observes two calls of a session or a tap, and gives the summary's operators."""

    def observe(observed, call):
        path = tmp_path_factory.mktemp("log")
        with optap.ArrowSink(path) as log, observed:
            observed.attach(optap.TracingObserver(log))
            call(), call()
        return optap.summarize(path).operators.to_pylist()

    return observe


@pytest.fixture
def onnx_operators(operators):
    def observe(model, *inputs, **settings):
        session = optap.Session(model.SerializeToString(), optap.Config(**settings))
        return operators(session, lambda: session.run(*inputs))

    return observe


@pytest.fixture
def parsed():
    from tests.runtime.engines.onnxruntime.common import parsed

    return parsed


def total(rows):
    return sum(row["multiply_adds"] or 0 for row in rows)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "millions"),
    [
        ("mobilenet_v1_025_224_float", (1, 224, 224, 3), "float32", 41),
        ("mobilenet_v2_224_uint8", (1, 224, 224, 3), "uint8", 300),
    ],
)
def test_mobilenets_have_their_published_totals(operators, corpus, name, shape, dtype, millions):
    session = optap.Session(corpus / f"models/{name}.tflite")
    rows = operators(session, lambda: session.run(np.zeros(shape, dtype)))
    assert total(rows) // 10**6 == millions
    assert {row["dtype"] for row in rows} == {dtype}
    assert all(row["layer"].startswith("Mobilenet") for row in rows if row["multiply_adds"])


def test_litert_counts_transposed_operators_and_not_state(operators):
    graph = SubgraphBuilder()
    x = graph.input((1, 4, 4, 3))
    options = {"padding": "SAME", "stride_w": 2, "stride_h": 2}
    wide = graph.apply(
        "TRANSPOSE_CONV",
        [ints(1, 8, 8, 5), noise(5, 3, 3, 3), x],
        (1, 8, 8, 5),
        "TransposeConvOptions",
        **options,
    )
    y = graph.apply("BATCH_MATMUL", [wide, noise(8, 7)], (1, 8, 5, 7), "BatchMatMulOptions", adj_x=True)
    session = optap.Session(models.tflite(graph.build(y)))
    rows = operators(session, lambda: session.run(noise(1, 4, 4, 3)))
    assert [row["multiply_adds"] for row in rows[:2]] == [4 * 4 * 3 * 3 * 3 * 5, 8 * 5 * 7 * 8]
    assert rows[0]["dtype"] == "float32"
    session = optap.Session(models.recurrent())
    assert total(operators(session, lambda: session.run(noise(1, 6, 4)))) == 6 * (3 * 4 + 3 * 3)


@pytest.mark.parametrize("settings", [{}, {"timing": "stepwise"}], ids=str)
def test_onnx_convolutions_count_neither_padding_nor_other_groups(onnx_operators, parsed, settings):
    model = parsed(
        """g (float[N, 16, 8, 8] x) => (float[N, 3, 12, 12] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first) r = Relu(a) b = Conv<group = 20>(r, second)
        y = ConvTranspose<strides = [2, 2]>(b, third) }""",
        first=noise(20, 16, 3, 3),
        second=noise(20, 1, 3, 3),
        third=noise(20, 3, 2, 2),
    )
    rows = onnx_operators(model, noise(2, 16, 8, 8), **settings)
    expected = [2 * 64 * 20 * 16 * 9, 2 * 36 * 20 * 9, 2 * 36 * 20 * 3 * 4]
    assert [row["multiply_adds"] for row in rows if row["multiply_adds"]] == expected
    assert {row["dtype"] for row in rows if row["multiply_adds"]} == {"float32"}


def test_a_quantized_convolution_has_its_packed_weights(onnx_operators, parsed):
    model = parsed(
        """g (uint8[1, 8, 6, 6] x) => (uint8[1, 4, 4, 4] y) {
        a = DequantizeLinear(x, s, z) w = DequantizeLinear(q, s, zw)
        c = Conv(a, w) y = QuantizeLinear(c, s, z) }""",
        q=np.ones((4, 8, 3, 3), np.int8),
        s=np.array(0.1, np.float32),
        z=np.array(0, np.uint8),
        zw=np.array(0, np.int8),
    )
    (row,) = (row for row in onnx_operators(model, np.ones((1, 8, 6, 6), np.uint8)) if row["multiply_adds"])
    assert (row["type"], row["dtype"], row["multiply_adds"]) == ("QLinearConv", "uint8", 16 * 4 * 8 * 9)
    assert row["bytes"] >= 8 * 36 + 4 * 8 * 9 + 64 and row["memory_bytes"] == 64


def test_onnx_products_and_recurrent_layers(onnx_operators, parsed):
    model = parsed(
        """g (float[5, 2, 8] x) => (float[5, 8, 8] y, float[5, 2, 3] e, float[5, 1, 2, 6] h) {
        t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, x)
        e = Einsum<equation = "...i,oi->...o">(x, v) h = GRU<hidden_size = 6>(x, w, r) }""",
        v=noise(3, 8),
        w=noise(1, 18, 8),
        r=noise(1, 18, 6),
    )
    counts = [row["multiply_adds"] for row in onnx_operators(model, noise(5, 2, 8)) if row["multiply_adds"]]
    assert counts == [5 * 8 * 8 * 2, 10 * 3 * 8, 10 * (18 * 8 + 18 * 6)]


def test_a_failed_or_empty_call_has_no_multiply_adds():
    assert onnx_multiply_adds("MatMul", [(2, 3)], []) == onnx_multiply_adds("Gemm", [(0, 3)], [(0, 4)]) == 0


def test_the_exporters_metadata_and_weights_names_tell_layers(onnx_operators, parsed):
    model = parsed(
        """g (float[3, 8] x) => (float[3, 8] y) {
        val_1 = MatMul(x, v) val_2 = Erf(val_1) y = MatMul(val_2, w) }""",
        v=noise(8, 8),
        **{"blocks.0.out.weight": noise(8, 8, seed=1)},
    )
    first, _, last = model.graph.node
    first.metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'blocks.0', 'blocks.0.fc', 'linear']"
    )
    last.input[1] = "blocks.0.out.weight"  # the parser takes no dots in a name
    assert [(row["name"], row["layer"]) for row in onnx_operators(model, noise(3, 8))] == [
        ("blocks.0.fc/linear/MatMul", "blocks.0.fc"),
        ("val_2", "blocks.0"),
        ("y", "blocks.0.out"),
    ]


def test_modules_count_what_pytorch_counts_and_no_time_twice(tmp_path):
    torch = pytest.importorskip("torch")
    from torch import nn
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Sequential(
        nn.Sequential(nn.Conv1d(4, 6, 3, groups=2), nn.ReLU(), nn.ConvTranspose1d(6, 5, 2, stride=2)),
        nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        nn.Linear(16, 7),
        nn.GRU(7, 3, num_layers=2, bidirectional=True),
    )
    x = torch.ones(2, 4, 10)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(x)
    with optap.ArrowSink(tmp_path) as log, optap.tap(model) as tap:
        tap.attach(optap.TracingObserver(log))
        model(x), model(x)
    summary = optap.summarize(tmp_path)
    rows = {row["name"]: row for row in summary.operators.to_pylist()}
    assert 2 * total(rows.values()) == counter.get_total_flops()
    assert (rows["2"]["dtype"], rows["2"]["bytes"]) == ("float32", 4 * (10 * 16 + 16 * 7 + 7 + 10 * 7))
    layers = {row["name"]: row for row in summary.layers.to_pylist() if row["repeats"] == 1}
    assert list(layers) == ["0", "0.0", "0.1", "0.2", "1", "2", "3"]
    assert sum(row["share"] for row in layers.values() if not row["depth"]) <= 1
