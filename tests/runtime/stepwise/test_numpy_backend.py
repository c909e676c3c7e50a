from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runtime import Config, Session
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import ABSENT, Model, Quantization
from runtime.model.loading import load_model
from runtime.model.region import Region
from runtime.model.state import VariableKey
from runtime.stepwise.numpy.backend import NumpyBackend
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS
from runtime.stepwise.numpy.operators.convolution import Axis
from tests.models import StockLiteRt, assert_identical, ints, noise, tflite

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ON_NUMPY = Config(backends=("numpy",))


class Case:
    """One operator. An array among its inputs may become a constant; a tuple is a variable's shape."""

    def __init__(self, inputs, options_type="", *, result=None, outputs=1, **options):
        self.inputs, self.options_type, self.options = inputs, options_type, options
        self.results = [result or inputs[0].dtype.name] * outputs

    def build(self, type, is_constant=lambda: False):
        """The subgraph, and what to feed it."""
        graph, indexes, fed = SubgraphBuilder(), [], []
        for value in self.inputs:
            if value is None:
                indexes.append(ABSENT)
            elif isinstance(value, tuple):
                indexes.append(graph.tensor(value, is_variable=True))
            elif value.size and is_constant():
                indexes.append(value)
            else:
                indexes.append(graph.input(value.shape, value.dtype.name))
                fed.append(value)
        outputs = [graph.tensor((), result) for result in self.results]
        version = 2 if type == "BROADCAST_TO" else 1
        graph.operator(
            type, indexes, outputs, options=self.options, options_type=self.options_type, version=version
        )
        return graph.build(*outputs), fed


class Draw:
    def __init__(self, data):
        self.draw = data.draw

    def int(self, low=1, high=4):
        return self.draw(st.integers(low, high))

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def shape(self, min_rank=1, max_rank=4):
        return [self.int() for _ in range(self.int(min_rank, max_rank))]

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def array(self, shape, *types):
        values, type = 3 * noise(*shape, seed=self.int(0, 99)), self.pick(*types or ["float32"])
        return np.asarray(values > 0 if type == "bool" else values, type)

    def numbers(self, shape=None):
        return self.array(self.shape() if shape is None else shape, "float32", "int32", "int64")

    def broadcasting(self, shape):
        return [self.pick(size, 1) for size in shape[self.int(0, len(shape)) :]]

    def fused(self):
        return {"fused_activation_function": self.pick("NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def window(self):
        strides = {"stride_h": self.int(1, 3), "stride_w": self.int(1, 3)}
        return {"padding": self.pick("SAME", "VALID"), **strides, **self.fused()}

    def dilated(self):
        return {**self.window(), "dilation_h_factor": self.int(1, 2), "dilation_w_factor": self.int(1, 2)}

    def image(self, channels):
        return self.array([self.int(1, 2), self.int(7, 11), self.int(7, 11), channels])


def unary(d, types=("float32",)):
    return Case([d.array(d.shape(0), *types)])


def positive(d):
    return Case([np.abs(d.array(d.shape()))])


def binary(d, types=("float32", "int32"), options_type="", result=None):
    shape = d.shape()
    x = d.array(d.broadcasting(shape), *types)
    y = d.array(d.broadcasting(shape), x.dtype.name)
    if y.dtype != bool:
        y[y == 0] = 1
    return Case([x, y], options_type, result=result, **(d.fused() if options_type else {}))


def prelu(d):
    shape = d.shape()
    return Case([d.array(shape), d.array(d.broadcasting(shape))])


def conv(d):
    groups, depth = d.int(1, 2), d.int()
    weights = d.array([groups * d.int(), d.int(), d.int(), depth])
    return Case([d.image(groups * depth), weights, d.array([len(weights)])], "Conv2DOptions", **d.dilated())


def depthwise(d):
    depth, multiplier = d.int(), d.int(1, 3)
    weights, bias = d.array([1, d.int(), d.int(), depth * multiplier]), d.array([depth * multiplier])
    options = {"depth_multiplier": multiplier, **d.dilated()}
    return Case([d.image(depth), weights, bias], "DepthwiseConv2DOptions", **options)


def transpose_conv(d):
    weights, options = d.array(d.shape(4)), d.window()
    shape = d.image(len(weights)).shape
    sizes = [
        Axis(options["padding"], shape[axis], weights.shape[axis], options[stride]).positions
        for axis, stride in ((1, "stride_h"), (2, "stride_w"))
    ]
    inputs = [ints(*shape), weights, d.array([shape[0], *sizes, weights.shape[3]]), d.array([len(weights)])]
    return Case(inputs[: d.int(3, 4)], "TransposeConvOptions", result="float32", **options)


def pool(d):
    return Case(
        [d.image(d.int())], "Pool2DOptions", filter_height=d.int(), filter_width=d.int(), **d.window()
    )


def resize(d, options_type):
    option = d.pick("align_corners", "half_pixel_centers")
    return Case([d.array(d.shape(4)), ints(d.int(1, 9), d.int(1, 9))], options_type, **{option: d.flag()})


def fully_connected(d):
    x, units = d.array(d.shape(2)), d.int()
    inputs = [x, d.array([units, x.shape[-1]]), d.array([units]) if d.flag() else None]
    return Case(inputs, "FullyConnectedOptions", keep_num_dims=d.flag(), **d.fused())


def batch_matmul(d):
    batch, depth, adj_x, adj_y = d.shape(0, 2), d.int(), d.flag(), d.flag()
    x = d.array([*d.broadcasting(batch), *[d.int(), depth][:: -1 if adj_x else 1]])
    y = d.array([*d.broadcasting(batch), *[depth, d.int()][:: -1 if adj_y else 1]])
    return Case([x, y], "BatchMatMulOptions", adj_x=adj_x, adj_y=adj_y)


def lstm(d):
    x, units, time_major = d.array(d.shape(3, 3)), d.int(), d.flag()
    weights = [d.array([units, depth]) / 4 for depth in (x.shape[2], units) for _ in range(4)]
    biases, state = [d.array([units]) for _ in range(4)], (x.shape[time_major], units)
    inputs = [x, *weights, None, None, None, *biases, None, None, state, state, *[None] * 4]
    options = {"fused_activation_function": "TANH", "cell_clip": d.pick(0.0, 0.5), "time_major": time_major}
    return Case(inputs, "UnidirectionalSequenceLSTMOptions", **options)


def reduction(d, types=("float32", "int32")):
    x = d.array(d.shape(), *types)
    return Case(
        [x, ints(*[d.axis(x.ndim) for _ in range(d.int(1, 2))])], "ReducerOptions", keep_dims=d.flag()
    )


def arg_extreme(d, options_type):
    x, (result, code) = d.array(d.shape(), "float32", "int32"), d.pick(("int32", 2), ("int64", 4))
    return Case([x, ints(d.axis(x.ndim))], options_type, result=result, output_type=code)


def select(d, broadcasts):
    # With one element in all, LiteRT keeps the output's declared shape, which here is a placeholder.
    x = d.array([*d.shape(0, 3), 2], "float32", "int32")
    condition = d.array(d.broadcasting(x.shape) if broadcasts else d.pick(x.shape, x.shape[:1]), "bool")
    y = d.array(d.broadcasting(x.shape) if broadcasts else x.shape, x.dtype.name)
    return Case([condition, x, y], result=x.dtype.name)


def reshape(d):
    x = d.numbers()
    shape = ints(-1, x.shape[0])
    return Case([x, shape]) if d.flag() else Case([x], "ReshapeOptions", new_shape=shape)


def squeeze(d):
    axes = ints(*d.pick((), (0,), (-1,), (0, -1)))
    return Case([d.numbers([1, *d.shape(1, 2), 1])], "SqueezeOptions", squeeze_dims=axes)


def with_parameter(parameter):
    def case(d):
        x = d.numbers()
        return Case([x, ints(*parameter(d, x))])

    return case


def fill(d):
    value = d.numbers(())
    return Case([ints(*d.shape()), value], result=value.dtype.name)


def concatenation(d):
    x = d.numbers()
    axis = d.axis(x.ndim)
    return Case([x, -x.repeat(d.int(), axis), x][: d.int(1, 3)], "ConcatenationOptions", axis=axis)


def pack(d):
    x, count = d.numbers(d.shape(0, 3)), d.int()
    parts = [d.array(x.shape, x.dtype.name) for _ in range(count)]
    return Case(parts, "PackOptions", axis=d.axis(x.ndim + 1), values_count=count)


def unpack(d):
    x = d.array(d.shape(), "float32", "int32")
    axis = d.axis(x.ndim)
    return Case([x], "UnpackOptions", outputs=x.shape[axis], axis=axis, num=x.shape[axis])


def split(d):
    x = d.array([2 * size for size in d.shape()])
    return Case([ints(d.axis(x.ndim)), x], "SplitOptions", result="float32", outputs=2, num_splits=2)


def split_v(d):
    x = d.array([2 + size for size in d.shape()])
    return Case([x, ints(1, -1, 1), ints(d.axis(x.ndim))], "SplitVOptions", outputs=3, num_splits=3)


def pad(d, has_value=False):
    x = d.numbers()
    amounts = ints(*[[d.int(0, 2), d.int(0, 2)] for _ in x.shape])
    return Case([x, amounts, d.array((), x.dtype.name)][: 2 + has_value])


def mirror_pad(d):
    x, mode = d.numbers(), d.int(0, 1)
    amounts = ints(*[[d.int(0, size - 1 + mode) for _ in range(2)] for size in x.shape])
    return Case([x, amounts], "MirrorPadOptions", mode=mode)


def slice_(d):
    x = d.numbers()
    starts = [d.int(0, size - 1) for size in x.shape]
    counts = [d.pick(-1, d.int(1, size - start)) for size, start in zip(x.shape, starts, strict=True)]
    return Case([x, ints(*starts), ints(*counts)])


def strided_slice(d):
    x = d.numbers()
    masks = {name: d.int(0, 2**x.ndim - 1) for name in ("begin_mask", "end_mask")}
    special = d.pick("shrink_axis_mask", "new_axis_mask", "ellipsis_mask")
    masks[special] = d.pick(0, 1 << d.int(0, x.ndim - 1))
    starts, stops = [d.axis(size) for size in x.shape], [d.int(-5, 5) for _ in x.shape]
    strides = [1 if masks[special] >> axis & 1 else d.pick(1, 2, -1, -2) for axis in range(x.ndim)]
    return Case([x, ints(*starts), ints(*stops), ints(*strides)], "StridedSliceOptions", **masks)


def gather(d):
    x = d.numbers()
    axis = d.axis(x.ndim)
    return Case([x, np.asarray(d.array(d.shape(0, 2), "int32") % x.shape[axis])], "GatherOptions", axis=axis)


def gather_nd(d):
    x = d.numbers()
    depth = d.int(1, x.ndim)
    return Case([x, d.array([*d.shape(0, 2), depth], "int32") % ints(*x.shape[:depth])])


def cases(names, case):
    return dict.fromkeys(names.split(), case)


CASES = {
    **cases("ABS NEG SQUARE EXP SIN COS FLOOR CEIL ROUND TANH LOGISTIC HARD_SWISH ELU ZEROS_LIKE", unary),
    **cases("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1", unary),
    **cases("SQRT RSQRT LOG LOG_SOFTMAX", positive),
    **{name: partial(binary, options_type=f"{name.title()}Options") for name in ("ADD", "SUB", "MUL", "DIV")},
    **cases("FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE", binary),
    **cases("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", partial(binary, result="bool")),
    **cases("LOGICAL_AND LOGICAL_OR", partial(binary, types=["bool"])),
    **cases("SUM REDUCE_MAX REDUCE_MIN", reduction),
    **cases("MEAN REDUCE_PROD", partial(reduction, types=["float32"])),
    **cases("REDUCE_ANY REDUCE_ALL", partial(reduction, types=["bool"])),
    **cases("MAX_POOL_2D AVERAGE_POOL_2D", pool),
    "LOGICAL_NOT": partial(unary, types=["bool"]),
    "POW": lambda d: Case([*positive(d).inputs, d.array(())]),
    "PRELU": prelu,
    "LEAKY_RELU": lambda d: Case([d.array(d.shape())], "LeakyReluOptions", alpha=d.pick(0.1, 2.0)),
    "CAST": lambda d: Case([d.numbers()], result=d.pick("float32", "int32", "int64", "bool")),
    "DEQUANTIZE": lambda d: Case([d.array(d.shape(), "float16")], result="float32"),
    "SELECT": partial(select, broadcasts=False),
    "SELECT_V2": partial(select, broadcasts=True),
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": depthwise,
    "TRANSPOSE_CONV": transpose_conv,
    "RESIZE_BILINEAR": partial(resize, options_type="ResizeBilinearOptions"),
    "RESIZE_NEAREST_NEIGHBOR": partial(resize, options_type="ResizeNearestNeighborOptions"),
    "FULLY_CONNECTED": fully_connected,
    "BATCH_MATMUL": batch_matmul,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "SOFTMAX": lambda d: Case([d.array(d.shape())], "SoftmaxOptions", beta=d.pick(1.0, 0.5)),
    "ARG_MAX": partial(arg_extreme, options_type="ArgMaxOptions"),
    "ARG_MIN": partial(arg_extreme, options_type="ArgMinOptions"),
    "RESHAPE": reshape,
    "SQUEEZE": squeeze,
    "EXPAND_DIMS": with_parameter(lambda d, x: [d.axis(x.ndim + 1)]),
    "TRANSPOSE": with_parameter(lambda d, x: d.draw(st.permutations(range(x.ndim)))),
    "BROADCAST_TO": with_parameter(lambda d, x: [2, *(size if size > 1 else d.int() for size in x.shape)]),
    "TILE": with_parameter(lambda d, x: [d.int(1, 3) for _ in x.shape]),
    "SHAPE": lambda d: Case([d.numbers()], "ShapeOptions", result="int32", out_type=2),
    "FILL": fill,
    "CONCATENATION": concatenation,
    "PACK": pack,
    "UNPACK": unpack,
    "SPLIT": split,
    "SPLIT_V": split_v,
    "PAD": pad,
    "PADV2": partial(pad, has_value=True),
    "MIRROR_PAD": mirror_pad,
    "SLICE": slice_,
    "STRIDED_SLICE": strided_slice,
    "GATHER": gather,
    "GATHER_ND": gather_nd,
}


def region_of(subgraph, operators=None):
    return Region.around(Model((subgraph,)), subgraph, operators or subgraph.operators)


def compiled(region, **settings):
    kernel = NumpyBackend(Config(**settings)).compile(region)
    kernel.prepare()
    return kernel


def is_supported(subgraph):
    return NumpyBackend(ON_NUMPY).supports(region_of(subgraph))


def assert_close(outputs, expected, tolerance=1e-4):
    for output, reference in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, reference, rtol=tolerance, atol=tolerance, strict=True)


def test_every_operator_has_a_case():
    assert set(IMPLEMENTATIONS) == {*CASES, "INSTANCE_NORM", "RMS_NORM"}


@pytest.mark.parametrize("type", CASES)
@settings(max_examples=15)
@given(data=st.data())
def test_an_operator_agrees_with_litert(type, data):
    d = Draw(data)
    case = CASES[type](d)
    subgraph, fed = case.build(type, d.flag)
    assert is_supported(subgraph)
    kernel, before = compiled(region_of(subgraph)), [array.copy() for array in fed]
    runs = [[array.copy() for array in kernel(fed)] for _ in range(2)]
    assert_identical(fed, before)
    assume(all(output.size for output in runs[0]))  # the stock Interpreter cannot return an empty tensor
    reference, all_inputs = case.build(type)
    stock = StockLiteRt(tflite(reference), xnnpack=False)
    for outputs in runs:
        assert_close(outputs, stock.run(*all_inputs))


def test_rms_norm_follows_its_formula():
    x, gamma = noise(2, 3, 8), noise(8, seed=1)
    subgraph, fed = Case([x, gamma], epsilon=0.1).build("RMS_NORM")
    assert is_supported(subgraph)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gamma
    assert_close(compiled(region_of(subgraph))(fed), [expected])


def test_instance_norm_follows_its_formula():
    x, gamma, beta = noise(2, 4, 5, 3), noise(3, seed=1), noise(3, seed=2)
    case = Case([x, gamma, beta], epsilon=0.1, fused_activation_function="RELU")
    subgraph, fed = case.build("INSTANCE_NORM")
    assert is_supported(subgraph)
    normal = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1)
    assert_close(compiled(region_of(subgraph))(fed), [np.maximum(normal * gamma + beta, 0)])


@pytest.mark.parametrize(
    ("type", "case"),
    [
        ("ADD", Case([noise(2), noise(2)], fused_activation_function="SIGN_BIT")),
        ("ADD", Case([noise(2), noise(2)], from_a_later_schema=1)),
        ("ADD", Case([np.ones(2, np.int8)] * 2)),
        ("FULLY_CONNECTED", Case([noise(1, 2), np.ones((2, 2), np.int8)])),
        ("FULLY_CONNECTED", Case([noise(1, 2), noise(2, 2)], weights_format=1)),
        ("GATHER", Case([noise(2, 2), ints([0], [1])], axis=1, batch_dims=1)),
        ("CONV_2D", Case([noise(1, 2, 2, 1), noise(1, 1, 1, 1)])),
        ("NEG", Case([(2,)], result="float32")),
    ],
)
def test_it_declines_what_it_would_get_wrong(type, case):
    assert not is_supported(case.build(type)[0])


@pytest.mark.parametrize("field", [{"quantization": Quantization(noise(1), ints(0))}, {"sparsity": object()}])
def test_it_declines_packed_tensors(field):
    subgraph, _ = Case([ints(1)]).build("NEG")
    assert not is_supported(replace(subgraph, tensors=[replace(t, **field) for t in subgraph.tensors]))


@pytest.mark.parametrize(
    ("type", "inputs"),
    [
        ("GATHER", [noise(3), ints(3)]),
        ("GATHER", [noise(3), ints(-1)]),
        ("DIV", [ints(1), ints(0)]),
        ("SLICE", [noise(3), ints(2), ints(2)]),
        ("ADD", [noise(2), noise(3)]),
    ],
)
def test_bad_input_fails_the_run_and_not_prepare(type, inputs):
    subgraph, fed = Case(inputs).build(type)
    kernel = compiled(region_of(subgraph))
    with pytest.raises((ValueError, IndexError)):
        kernel(fed)


def test_nan_and_infinity_propagate_without_warnings():
    subgraph, fed = Case([np.float32([-1, 0])]).build("LOG")
    assert_identical(compiled(region_of(subgraph))(fed), [np.float32([np.nan, -np.inf])])


def test_shapes_follow_values_computed_inside_a_partition():
    graph = SubgraphBuilder()
    size, x = graph.input((1,), "int32"), graph.input((6,))
    doubled = graph.apply("ADD", [size, size], (1,), element_type="int32")
    start = graph.apply("SLICE", [x, ints(0), doubled], (-1,))
    kernel = compiled(region_of(graph.build(graph.apply("NEG", [start], (-1,)))))
    assert kernel.output_shapes_vary
    for count in (1, 3, 0, 2):
        assert_identical(kernel([ints(count), noise(6)]), [-noise(6)[: 2 * count]])


FLOAT_MODELS = [
    "anomaly_float",
    "basic_pitch_dynamic",
    "deeplabv3_257_float",
    "face_detection_short_range_fp16",
    "mnist_lstm_float",
    "mobilenet_v1_025_224_float",
    "resnet8_float",
    "toy_transformer_two_signatures",
    "vww_float",
]


def inputs_for(subgraph, indexes, batch=1):
    arrays = []
    for tensor in (subgraph.tensors[index] for index in indexes):
        shape = [batch if size < 0 else size for size in tensor.shape_signature or tensor.shape]
        arrays.append(np.abs(noise(*shape, seed=len(arrays))).astype(tensor.dtype))
    return arrays


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_a_public_model_agrees_with_litert(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    subgraph, stock = load_model(path).subgraphs[0], StockLiteRt(path.read_bytes(), xnnpack=False)
    assert all(NumpyBackend(ON_NUMPY).supports(region_of(subgraph, [op])) for op in subgraph.operators)
    region = replace(region_of(subgraph), inputs=subgraph.inputs, outputs=subgraph.outputs)
    kernel = compiled(region)
    for batch in (1, 2, 1):
        inputs = inputs_for(subgraph, subgraph.inputs, batch)
        assert_close(kernel(inputs), stock.run(*inputs), 2e-3)


@pytest.mark.parametrize("name", ["resnet8_float", "face_detection_short_range_fp16", "basic_pitch_dynamic"])
def test_a_session_runs_wholly_on_numpy(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    subgraph, stock = load_model(path).subgraphs[0], StockLiteRt(path.read_bytes(), xnnpack=False)
    with Session(path, ON_NUMPY) as session:
        for batch in (1, 2):
            inputs = inputs_for(subgraph, subgraph.inputs, batch)
            assert_close(session.run(*inputs), stock.run(*inputs), 2e-3)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_a_partition_equals_its_steps_bit_for_bit(corpus, name):
    subgraph = load_model(corpus / "models" / f"{name}.tflite").subgraphs[0]
    whole = region_of(subgraph)
    inputs = inputs_for(subgraph, whole.inputs)
    values = dict(zip(whole.inputs, inputs, strict=True))
    for operator in subgraph.operators:
        step = region_of(subgraph, [operator])
        values.update(zip(step.outputs, compiled(step)([values[i] for i in step.inputs]), strict=True))
    assert_identical(compiled(whole)(inputs), [values[index] for index in whole.outputs])


def test_first_fit_needs_less_memory_than_bump(corpus):
    region = region_of(load_model(corpus / "models" / "resnet8_float.tflite").subgraphs[0])
    first_fit, bump = (compiled(region, memory_planner=name) for name in ("firstfit", "bump"))
    assert 0 < first_fit.arena_bytes < bump.arena_bytes / 2
    assert_identical(first_fit([noise(1, 32, 32, 3)]), bump([noise(1, 32, 32, 3)]))


def test_lstm_state_moves_between_kernels(corpus):
    subgraph = load_model(corpus / "models" / "mnist_lstm_float.tflite").subgraphs[0]
    first, second = (compiled(region_of(subgraph)) for _ in range(2))
    state = first.read_state()
    assert set(state) == {
        VariableKey(0, i) for i, tensor in enumerate(subgraph.tensors) if tensor.is_variable
    }
    first([noise(1, 28, 28)])
    assert not any(value.any() for value in state.values())
    second.write_state(first.read_state())
    assert_identical(second([noise(1, 28, 28)]), first([noise(1, 28, 28)]))
