import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.quantization.litert.float_passes import fused
from runtime.quantization.litert.format import with_constants_folded

SHAPE = (1, 4, 4, 4)
"""Its axes are equal, so that a constant along the wrong one still fits."""


def answers(model, shape=None, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    interpreter = Interpreter(model_content=write_tflite(model), experimental_op_resolver_type=resolver)
    (port,) = interpreter.get_input_details()
    if shape:
        interpreter.resize_tensor_input(port["index"], shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(
        port["index"], np.random.default_rng(0).normal(size=shape or port["shape"]).astype("f")
    )
    interpreter.invoke()
    return {out["name"]: interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()}


def assert_same_function(model, other, **how):
    expected, actual = answers(model, **how), answers(other, **how)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-4 * max(1, np.abs(value).max()), strict=True)


def types(model):
    return [operator.type for _, operator in model.operators()]


def random_model(seed):
    rng, graph = np.random.default_rng(seed), SubgraphBuilder()
    constants = {}

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def constant(*shape):
        if shape not in constants or rng.random() < 0.6:
            value = rng.uniform(0.3, 1.5, shape) * rng.choice([-1, 1], shape)
            constants[shape] = graph.add(Tensor.constant(f"c{len(graph.tensors)}", value.astype("f")))
        return constants[shape]

    def host(x, **options):
        window = {"stride_w": 1, "stride_h": 1, "padding": "SAME", **options}
        kind, bias = (
            pick("conv", "depthwise", "dense", "transposed", "pool", "padded"),
            pick([], [constant(4)]),
        )
        if kind == "padded":
            widths = np.int32([[0, 0], pick([1, 1], [1, 1], [0, 2]), [1, 1], [0, 0]])
            x, window["padding"] = graph.apply("PAD", [x, widths], (1, 6, 6, 4)), "VALID"
        type, inputs, options_type, options = {
            "depthwise": (
                "DEPTHWISE_CONV_2D",
                [x, constant(1, 3, 3, 4), constant(4)],
                "DepthwiseConv2D",
                window,
            ),
            "dense": (
                "FULLY_CONNECTED",
                [x, constant(4, 4), *bias],
                "FullyConnected",
                {**options, "keep_num_dims": True},
            ),
            "transposed": (
                "TRANSPOSE_CONV",
                [np.int32(SHAPE), constant(4, 3, 3, 4), x, *bias],
                "TransposeConv",
                window,
            ),
            "pool": (
                pick("MAX_POOL_2D", "AVERAGE_POOL_2D"),
                [x],
                "Pool2D",
                {**window, "filter_width": 2, "filter_height": 2},
            ),
        }.get(kind, ("CONV_2D", [x, constant(4, 3, 3, 4), constant(4)], "Conv2D", window))
        return graph.apply(type, inputs, SHAPE, f"{options_type}Options", **options)

    def arithmetic(x, **options):
        type = pick("ADD", "SUB", "MUL", "DIV")
        other = constant(*pick((), (1,), (4,), (4,), (1, 1, 1, 4), (4, 1), (4, 1, 1), SHAPE))
        inputs = [x, other] if type == "DIV" else pick([x, other], [other, x], [x, pick(*results)])
        return graph.apply(type, inputs, SHAPE, f"{type.title()}Options", **options)

    def activation(x, **_):
        type = pick("RELU", "RELU6", "RELU_N1_TO_1", "TANH", "MAXIMUM", "MINIMUM")
        limit = [np.array(pick(0, 6, 1, -1), "f")] if type.endswith("MUM") else []
        return graph.apply(type, [x, *limit], SHAPE)

    results = [graph.input(SHAPE)]
    for _ in range(10):
        x = results[-1] if rng.random() < 0.85 else pick(*results)
        step = pick(host, arithmetic, activation)
        results.append(
            step(x, fused_activation_function=pick(*["NONE"] * 6, "RELU", "RELU6", "RELU_N1_TO_1"))
        )
    return Model((graph.build(*{results[-1], pick(*results[1:])}),))


def test_random_graphs_keep_their_function():
    merged = set()
    for seed in range(150):
        model = random_model(seed)
        result, hosts = fused(model)
        assert_same_function(model, result)
        assert_same_function(model, result, resolver=OpResolverType.AUTO)
        assert set(hosts) == {(0, operator.index) for _, operator in model.operators()}
        assert set(hosts.values()) == {(0, operator.index) for _, operator in result.operators()}
        names = [tensor.name for tensor in result.subgraphs[0].tensors]
        assert len(set(names)) == len(names)
        merged |= {types(model)[old] for (_, old), (_, new) in hosts.items() if old != new}
    assert merged == {
        "ADD",
        "SUB",
        "MUL",
        "DIV",
        "PAD",
        "RELU",
        "RELU6",
        "RELU_N1_TO_1",
        "MAXIMUM",
        "MINIMUM",
    }


def batch_norm(gain=2.0):
    graph = SubgraphBuilder()
    x = graph.apply("FULLY_CONNECTED", [graph.input((1, 2)), np.eye(2, dtype="f")], (1, 2))
    scaled = graph.apply("MUL", [x, np.float32([gain, -3])], (1, 2))
    y = graph.apply("RELU", [graph.apply("ADD", [scaled, np.float32([1, 2])], (1, 2))], (1, 2))
    return graph, scaled, y


def test_batch_norm_and_its_activation_join_the_weights():
    graph, _, y = batch_norm()
    model = Model((graph.build(y),))
    result, hosts = fused(model)
    assert hosts == {(0, index): (0, 0) for index in range(4)}
    assert_same_function(model, result)


def test_a_tensor_that_is_an_output_stays():
    graph, scaled, y = batch_norm()
    assert types(fused(Model((graph.build(scaled, y),)))[0]) == ["FULLY_CONNECTED", "ADD"]


def test_an_infinite_constant_stays_out_of_the_weights():
    graph, _, y = batch_norm(np.inf)
    assert types(fused(Model((graph.build(y),)))[0]) == ["FULLY_CONNECTED", "MUL", "ADD"]


@pytest.mark.parametrize(
    ("size", "widths", "stride", "dilation", "is_absorbed"),
    [
        (8, [0, 1], 2, 1, True),
        (8, [1, 1], 2, 1, False),
        (7, [1, 1], 2, 1, True),
        (8, [2, 2], 1, 2, True),
        (8, [1, 1], 1, 2, False),
        (-1, [1, 1], 1, 1, True),
        (-1, [1, 1], 2, 1, False),
    ],
)
def test_a_pad_goes_only_if_it_equals_same_padding(size, widths, stride, dilation, is_absorbed):
    graph = SubgraphBuilder()
    x = graph.apply(
        "PAD", [graph.input((1, size, size, 1)), np.int32([[0, 0], widths, widths, [0, 0]])], (1, -1, -1, 1)
    )
    options = {
        "stride_w": stride,
        "stride_h": stride,
        "dilation_w_factor": dilation,
        "dilation_h_factor": dilation,
    }
    inputs = [x, np.arange(9, dtype="f").reshape(1, 3, 3, 1), np.float32([1])]
    model = Model(
        (
            graph.build(
                graph.apply("CONV_2D", inputs, (1, -1, -1, 1), "Conv2DOptions", padding="VALID", **options)
            ),
        )
    )
    result, _ = fused(model)
    assert ("PAD" not in types(result)) == is_absorbed
    assert_same_function(model, result, shape=(1, 8, 8, 1) if size < 0 else None)


@pytest.mark.parametrize(
    "name", ["face_detection_short_range_fp16", "basic_pitch_dynamic", "deeplabv3_257_float"]
)
def test_real_models_keep_their_function(corpus, name):
    model = with_constants_folded(load_model(corpus / f"models/{name}.tflite"))
    result, _ = fused(model)
    assert "RELU" not in types(result)
    assert_same_function(model, result)
