"""The LiteRT rewriter's files, as a stock interpreter runs them."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import sinks
from runtime import Session, calibrate
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import ABSENT, Model, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.quantization import verify
from runtime.quantization.litert.format import LiteRTFormat
from runtime.quantization.recipe import SCHEMES, SCHEMES_WITH_RANGES, Recipe
from tests.random_tflite import RandomGraph

SHAPE = (8, 8)


class Stock:
    def __init__(self, content):
        self.engine = Interpreter(model_content=content)
        self.engine.allocate_tensors()
        self.inputs, self.outputs = self.engine.get_input_details(), self.engine.get_output_details()

    def ends(self, field):
        return [np.asarray(end[field]).tolist() for end in self.inputs + self.outputs]

    def answers(self, samples):
        """For each output, its real values on all the samples."""
        return [np.array(values) for values in zip(*map(self._answer, samples), strict=True)]

    def _answer(self, sample):
        for end, values in zip(self.inputs, sample, strict=True):
            scale, zero_point = end["quantization"]
            if scale:
                limits = np.iinfo(end["dtype"])
                values = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max)
            self.engine.set_tensor(end["index"], values.astype(end["dtype"]))
        self.engine.invoke()
        stored = [(self.engine.get_tensor(end["index"]), *end["quantization"]) for end in self.outputs]
        return [(values.astype(float) - zero_point) * (scale or 1) for values, scale, zero_point in stored]


def sqnr_db(original, quantized, samples):
    pairs = zip(Stock(original).answers(samples), Stock(quantized).answers(samples), strict=True)
    return np.min([10 * np.log10((np.sum(a**2) + 1e-9) / (np.sum((a - b) ** 2) + 1e-12)) for a, b in pairs])


def record(content, samples, folder):
    with Session(content) as session:
        calibrate(session, samples, folder / "ranges.bin")
    return folder / "ranges.bin"


class Graph(SubgraphBuilder):
    def __init__(self, index=0):
        super().__init__(index)
        self.random = np.random.default_rng(index)
        self.x = self.input(SHAPE)

    def noise(self, *shape, k=1.0):
        return (self.random.standard_normal(shape or SHAPE) * k).astype(np.float32)

    def dense(self, x, weights=None, bias=None, activation="NONE"):
        inputs = [
            x,
            self.noise(k=0.4) if weights is None else weights,
            self.noise(8) if bias is None else bias,
        ]
        options = {"fused_activation_function": activation}
        return self.apply("FULLY_CONNECTED", inputs, SHAPE, "FullyConnectedOptions", **options)

    def plus(self, a, b):
        return self.apply("ADD", [a, b], SHAPE, "AddOptions")

    def softmax(self, x):
        return self.apply("SOFTMAX", [x], SHAPE, "SoftmaxOptions", beta=1.0)

    def finish(self, folder, *outputs, others=lambda number: [], callees=()):
        """`others` gives a sample's inputs after the first."""
        self.content = write_tflite(Model((self.build(*outputs), *callees)))
        self.samples = [[self.noise(), *others(number)] for number in range(20)]
        self.ranges = sinks.read_ranges(record(self.content, self.samples, folder)).ranges("absolute")
        self.format = LiteRTFormat(load_model(self.content))

    def quantized(self, scheme="int8", **options):
        """Return the file, its notes and how many operators are float, once it has proved accurate."""
        content, notes = self.format.quantize(Recipe(scheme, self.ranges, **options))
        assert sqnr_db(self.content, content, self.samples) > 25
        share = self.format.integer_share(content)
        return content, " ".join(notes), share.operators - share.integer_operators


@pytest.fixture
def g():
    return Graph()


@pytest.mark.parametrize("float_io", [True, False])
def test_inputs_and_read_tensors_may_be_outputs(g, tmp_path, float_io):
    logits = g.dense(g.x)
    g.finish(tmp_path, g.dense(logits), logits, g.x, logits)
    content, notes, in_float = g.quantized(float_io=float_io)
    assert (notes, in_float) == ("", 0)
    assert Stock(content).ends("name") == Stock(g.content).ends("name")
    assert set(Stock(content).ends("dtype")) == {np.float32 if float_io else np.int8}


def test_a_nearly_dead_channel_gets_a_scale_that_holds_its_bias(g, tmp_path):
    weights = g.noise(k=0.4)
    weights[3] *= 1e-9
    g.finish(tmp_path, g.dense(g.x, weights, np.full(8, 3, np.float32)))
    assert g.quantized()[1:] == ("Weight scales were widened so that the biases fit, in operator 0.", 0)


def test_tensors_that_were_always_zero_are_still_integer(g, tmp_path):
    dead = g.dense(g.x, bias=np.full(8, -99, np.float32), activation="RELU")
    g.finish(tmp_path, g.plus(g.plus(g.x, dead), g.dense(g.input(SHAPE))), others=lambda _: [g.noise(k=0)])
    _, notes, in_float = g.quantized()
    assert "operators 1, 2 was zero" in notes
    assert in_float == 0


@pytest.mark.parametrize("depth", [-100, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("is_input", [True, False])
def test_a_mask_and_its_softmax_stay_float(g, tmp_path, depth, is_input):
    mask = np.triu(np.full(SHAPE, depth, np.float32), 1)
    weights = g.softmax(g.plus(g.dense(g.x), g.input(SHAPE) if is_input else mask))
    g.finish(tmp_path, g.dense(weights), others=lambda _: [mask] * is_input)
    _, notes, in_float = g.quantized()
    assert "mask" in notes
    assert in_float == 2


def test_a_small_variance_is_not_rounded_to_zero(g, tmp_path):
    shifted = g.plus(g.apply("MUL", [g.x, g.x], SHAPE, "MulOptions"), np.array(1e-3, np.float32))
    g.finish(tmp_path, g.dense(g.apply("RSQRT", [shifted], SHAPE)))
    _, notes, in_float = g.quantized()
    assert "near to zero" in notes
    assert in_float == 3


@pytest.mark.parametrize("float_io", [True, False])
def test_branches_are_integer_inside(g, tmp_path, float_io):
    branches, result = [Graph(1), Graph(2)], g.tensor(SHAPE)
    calls = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    g.operator("IF", [g.input((1,), "bool"), g.dense(g.x)], [result], options_type="IfOptions", calls=calls)
    callees = [branch.build(branch.dense(branch.x)) for branch in branches]
    g.finish(tmp_path, result, others=lambda number: [np.array([number % 2 == 0])], callees=callees)
    assert g.quantized(float_io=float_io)[2] == 0


def test_a_composite_is_integer_inside_if_it_has_ranges(g, tmp_path):
    body = Graph(1)
    graph = body.build(body.dense(body.x))
    body.finish(tmp_path, *graph.outputs)
    result = g.tensor(SHAPE)
    options = {"name": "test.block", "composite_attributes": np.array([0, 0, 1, 0, 0, 36, 1], np.uint8)}
    fields = {"options_type": "StableHLOCompositeOptions", "calls": {"decomposition_subgraph_index": 1}}
    g.operator("STABLEHLO_COMPOSITE", [g.x], [result], options=options, **fields)
    (tmp_path / "ranges.bin").unlink()
    g.finish(tmp_path, g.dense(result), callees=[graph])
    g.ranges = {key: bounds for key, bounds in g.ranges.items() if key.subgraph == 0}
    assert g.quantized()[1:] == ("No ranges were recorded inside operator 0, so float was kept there.", 1)
    g.ranges |= {key._replace(subgraph=1): bounds for key, bounds in body.ranges.items()}
    assert g.quantized()[1:] == ("", 0)


def test_shared_weights_are_stored_once_for_each_form(g, tmp_path):
    weights, bias = (g.add(Tensor.constant("shared", v)) for v in (g.noise(k=0.4), g.noise(8)))
    g.finish(tmp_path, g.dense(g.dense(g.dense(g.x, weights, bias), weights, bias), weights, bias))
    content, _, in_float = g.quantized(keep_float=frozenset({(0, 1)}))
    share = g.format.integer_share(content)
    assert in_float == 1
    assert (share.integer_weight_bytes, share.weight_bytes) == (64 + 2 * 32, 64 + 2 * 32 + 256 + 32)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_bias_shift_moves_its_channel(g, tmp_path, scheme, has_bias):
    layer, gain = g.dense(g.x, bias=None if has_bias else ABSENT), np.array(-0.5, np.float32)
    g.finish(tmp_path, g.apply("MUL", [layer, gain], SHAPE, "MulOptions"))
    shift, recipe = np.linspace(-0.3, 0.3, 8), Recipe(scheme, g.ranges)
    before, after = (
        Stock(g.format.quantize(variant).content).answers(g.samples)[0]
        for variant in (recipe, replace(recipe, bias_shifts={(0, 0): shift}))
    )
    np.testing.assert_allclose(np.mean(after - before, (0, 1)), shift * gain, atol=0.01)


def test_a_fused_group_counts_once_and_any_member_keeps_it_float(g, tmp_path):
    g.finish(tmp_path, g.apply("SIN", [g.apply("RELU", [g.dense(g.x)], SHAPE)], SHAPE))
    assert g.format.quantizable_ids("int8") == g.format.quantizable_ids("dynamic") == [(0, 0)]
    assert [g.quantized(keep_float=frozenset(kept))[2] for kept in ([], [(0, 0)], [(0, 1)])] == [1, 2, 2]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("type", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
def test_embedding_tables_shrink(g, tmp_path, scheme, type):
    ids_shape = (5, 1) if type == "GATHER_ND" else (5,)
    inputs = [g.noise(2000, 64), g.input(ids_shape, "int32")]
    rows = g.apply(
        type, inputs[:: 1 if "GATHER" in type else -1], (5, 64), "GatherOptions" * (type == "GATHER")
    )
    result = g.apply("TANH", [rows], (5, 64))
    g.finish(tmp_path, result, others=lambda _: [g.random.integers(0, 2000, ids_shape, np.int32)])
    assert len(g.quantized(scheme)[0]) < len(g.content) * (0.55 if scheme in ("float16", "int16") else 0.32)


def test_blazeface_is_one_piece_of_integer_operators(corpus, tmp_path):
    content = (corpus / "models/face_detection_short_range_fp16.tflite").read_bytes()
    samples = [[Graph().noise(1, 128, 128, 3, k=0.4)]]
    ranges = sinks.read_ranges(record(content, samples, tmp_path)).ranges()
    file_format = LiteRTFormat(load_model(content))
    result = file_format.quantize(Recipe("int8", ranges)).content
    types = [operator.type for _, operator in load_model(result).operators()]
    assert [types.count(type) for type in ("RELU", "QUANTIZE", "DEQUANTIZE")] == [0, 1, 2]
    assert result == file_format.quantize(Recipe("int8", ranges)).content


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_need_no_repair(tmp_path, seed):
    graph, scheme, float_io = RandomGraph(seed), ("int8", "int8", *SCHEMES)[seed % 7], seed % 3 > 0
    samples = [graph.sample() for _ in range(8)]
    ranges = sinks.read_ranges(record(graph.content, samples, tmp_path)).ranges("absolute")
    result = LiteRTFormat(load_model(graph.content)).quantize(Recipe(scheme, ranges, float_io=float_io))
    assert_drops_in(graph, result.content, samples, None if float_io else scheme)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_graphs_keep_the_guarantee(quantize, tmp_path, seed):
    graph, scheme, float_io = RandomGraph(seed), ("int8", "int8", "int8", *SCHEMES)[seed % 8], seed % 3 > 0
    samples = [graph.sample() for _ in range(8)]
    ranges, float_io = record(graph.content, samples, tmp_path), float_io or scheme not in SCHEMES_WITH_RANGES
    out = quantize(graph.content, ranges, tmp_path / "q", scheme=scheme, rule="absolute", float_io=float_io)
    assert_drops_in(graph, out.read_bytes(), samples, None if float_io else scheme)


def assert_drops_in(graph, content, samples, io_type):
    original, quantized = Stock(graph.content), Stock(content)
    real_type = np.dtype(io_type if io_type in SCHEMES_WITH_RANGES else "float32")
    assert quantized.ends("dtype") == [real_type if t == np.float32 else t for t in original.ends("dtype")]
    assert all(quantized.ends(field) == original.ends(field) for field in ("name", "shape"))
    assert quantized.engine.get_signature_list() == original.engine.get_signature_list()
    assert sqnr_db(graph.content, content, samples) >= 20


def test_labels_and_metadata_are_kept(corpus):
    model = load_model(corpus / "models/deeplabv3_257_float.tflite")
    content = LiteRTFormat(model).quantize(Recipe("dynamic", {})).content
    assert zipfile.ZipFile(io.BytesIO(content)).namelist() == ["labelmap.txt"]
    assert "TFLITE_METADATA" in load_model(content).metadata


def test_a_result_of_few_fixed_steps_stays_float(g, tmp_path):
    small = g.dense(g.x, g.noise(k=1e-3), ABSENT)
    g.finish(tmp_path, g.apply("TANH", [small], SHAPE))
    assert g.quantized()[2] == 1


@pytest.mark.parametrize(("scheme", "most"), [("dynamic", 0.35), ("weight-only", 0.45), ("float16", 0.6)])
def test_an_lstm_has_small_weights(corpus, scheme, most):
    original = (corpus / "models/mnist_lstm_float.tflite").read_bytes()
    content = LiteRTFormat(load_model(original)).quantize(Recipe(scheme, {})).content
    assert len(content) < most * len(original)
    assert sqnr_db(original, content, [[np.abs(Graph().noise(1, 28, 28, k=0.3))]]) > 20


def test_the_report_tells_which_operators_stay_in_float_anyway(g, tmp_path):
    halved = g.apply("DIV", [g.dense(g.x), np.float32([2])], SHAPE, "DivOptions")  # folded into the layer
    g.finish(tmp_path, g.apply("SIN", [halved], SHAPE))
    report = verify(g.content, g.quantized()[0], g.samples[:1])
    assert {row.type: row.is_quantizable for row in report.operators} == {"DIV": True, "SIN": False}
