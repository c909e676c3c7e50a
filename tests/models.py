"""Small models for tests, as .tflite bytes, and stock LiteRT to check them against."""

import json

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import ABSENT, Model, SignatureDef
from runtime.model.tflite_writer import write_tflite


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def tflite(*subgraphs, signatures=()):
    return write_tflite(Model(subgraphs, signatures))


class StockLiteRt:
    """The reference: LiteRT's public Interpreter, driven as its documentation says."""

    def __init__(self, content, *, xnnpack=True, keep_tensors=False):
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(
            model_content=content,
            experimental_op_resolver_type=resolver,
            experimental_preserve_all_tensors=keep_tensors,
        )
        self.interpreter.allocate_tensors()

    def run(self, *inputs):
        interpreter = self.interpreter
        details = interpreter.get_input_details()
        if any(tuple(d["shape"]) != x.shape for d, x in zip(details, inputs, strict=True)):
            for detail, array in zip(details, inputs, strict=True):
                interpreter.resize_tensor_input(detail["index"], array.shape)
            interpreter.allocate_tensors()
        for detail, array in zip(details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def assert_identical(outputs, expected):
    assert len(outputs) == len(expected)
    for output, reference in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, reference, strict=True)


def dense(graph, x, inputs, units, seed=0, **options):
    weights = noise(units, inputs, seed=seed) / np.float32(inputs**0.5)
    bias = noise(units, seed=seed + 1)
    return graph.apply("FULLY_CONNECTED", [x, weights, bias], (-1, units), "FullyConnectedOptions", **options)


def branching():
    """Two inputs of any batch size, two branches that meet, two outputs."""
    graph = SubgraphBuilder()
    a, b = graph.input((-1, 8), name="a"), graph.input((-1, 4), name="b")
    left = dense(graph, a, 8, 6, fused_activation_function="RELU", name="left")
    right = dense(graph, b, 4, 6, seed=2, name="right")
    total = graph.apply("ADD", [left, right], (-1, 6), "AddOptions", name="total")
    scores = graph.apply("SOFTMAX", [total], (-1, 6), "SoftmaxOptions", name="scores", beta=1.0)
    return tflite(graph.build(scores, total))


def half_precision_weights():
    graph = SubgraphBuilder()
    x = graph.input((1, 8))
    weights = graph.apply("DEQUANTIZE", [noise(4, 8).astype(np.float16)], (4, 8))
    return tflite(
        graph.build(graph.apply("FULLY_CONNECTED", [x, weights, ABSENT], (1, 4), "FullyConnectedOptions"))
    )


def recurrent():
    """Its state is a variable tensor."""
    graph = SubgraphBuilder()
    x = graph.input((1, -1, 4))
    hidden = graph.tensor((1, 3), is_variable=True)
    y = graph.apply(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        [x, noise(3, 4), noise(3, 3, seed=1), noise(3, seed=2), hidden],
        (1, -1, 3),
        "SequenceRNNOptions",
        fused_activation_function="TANH",
    )
    return tflite(graph.build(graph.apply("NEG", [y], (1, -1, 3))))


def accumulator():
    """Its state is a resource variable, which starts at ones and grows by each input."""

    def handle(graph):
        return graph.apply(
            "VAR_HANDLE", [], (), "VarHandleOptions", element_type="resource", shared_name=b"sum"
        )

    main, init = SubgraphBuilder(0), SubgraphBuilder(1)
    init.operator("ASSIGN_VARIABLE", [handle(init), np.ones((1, 4), np.float32)], [])
    x = main.input((1, 4))
    main.operator("CALL_ONCE", [], [], options_type="CallOnceOptions", calls={"init_subgraph_index": 1})
    variable = handle(main)
    total = main.apply("ADD", [main.apply("READ_VARIABLE", [variable], (1, 4)), x], (1, 4), "AddOptions")
    main.operator("ASSIGN_VARIABLE", [variable, total], [])
    return tflite(main.build(main.apply("NEG", [total], (1, 4))), init.build())


def random_generator():
    """Its state is hidden in a kernel."""
    graph = SubgraphBuilder()
    x = graph.input((4,))
    drawn = graph.apply("RANDOM_UNIFORM", [ints(4)], (4,), "RandomOptions", seed=1, seed2=2)
    return tflite(graph.build(graph.apply("ADD", [x, drawn], (4,), "AddOptions")))


def conditional():
    """x * 2 if x sums to more than 0, else -x."""
    main, then, otherwise = (SubgraphBuilder(index) for index in range(3))
    x = main.input((1, 4))
    total = main.apply("SUM", [x, ints(0, 1)], (), "ReducerOptions")
    is_positive = main.apply("GREATER", [total, np.zeros((), np.float32)], (), element_type="bool")
    y = main.tensor((1, 4))
    calls = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    main.operator("IF", [is_positive, x], [y], options_type="IfOptions", calls=calls)
    doubled = then.apply("MUL", [then.input((1, 4)), np.full(1, 2, np.float32)], (1, 4), "MulOptions")
    negated = otherwise.apply("NEG", [otherwise.input((1, 4))], (1, 4))
    return tflite(main.build(y), then.build(doubled), otherwise.build(negated))


def loop(turns=3):
    """Each turn appends the tanh of the rows so far, so the tensor doubles in size."""
    main, cond, body = (SubgraphBuilder(index) for index in range(3))
    x = main.input((1, 4))
    count, y = main.tensor((), "int32"), main.tensor((-1, 4))
    calls = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    main.operator("WHILE", [np.zeros((), np.int32), x], [count, y], options_type="WhileOptions", calls=calls)
    turn, _ = cond.input((), "int32"), cond.input((-1, 4))
    goes_on = cond.apply("LESS", [turn, np.array(turns, np.int32)], (), element_type="bool")
    turn, rows = body.input((), "int32"), body.input((-1, 4))
    next_turn = body.apply("ADD", [turn, np.ones((), np.int32)], (), "AddOptions", element_type="int32")
    more = body.apply("TANH", [rows], (-1, 4))
    grown = body.apply("CONCATENATION", [rows, more], (-1, 4), "ConcatenationOptions", axis=0)
    return tflite(
        main.build(main.apply("NEG", [y], (-1, 4))), cond.build(goes_on), body.build(next_turn, grown)
    )


def positives():
    """The size of its output depends on the input's values, and may be 0."""
    graph = SubgraphBuilder()
    x = graph.input((6,))
    is_positive = graph.apply("GREATER", [x, np.zeros(1, np.float32)], (6,), element_type="bool")
    where = graph.apply("WHERE", [is_positive], (-1, 1), element_type="int64")
    return tflite(graph.build(graph.apply("CAST", [where], (-1, 1))))


def lookup():
    """Fails for an index above 4."""
    graph = SubgraphBuilder()
    rows = graph.apply("GATHER", [noise(5, 3), graph.input((1,), "int32", "index")], (1, 3), "GatherOptions")
    return tflite(graph.build(graph.apply("TANH", [rows], (1, 3))))


def two_signatures():
    first, second = SubgraphBuilder(0), SubgraphBuilder(1)
    x, y = first.input((1, 3), name="negate_x:0"), second.input((2,), name="square_y:0")
    negated, squared = first.apply("NEG", [x], (1, 3)), second.apply("SQUARE", [y], (2,))
    signatures = (
        SignatureDef("negate", 0, {"x": x}, {"negated": negated}),
        SignatureDef("square", 1, {"y": y}, {"squared": squared}),
    )
    return tflite(first.build(negated), second.build(squared), signatures=signatures)


def custom(name="Triple"):
    """A custom operator between two builtin ones."""
    graph = SubgraphBuilder()
    negated, y = graph.apply("NEG", [graph.input((-1, 4))], (-1, 4)), graph.tensor((-1, 4))
    graph.operator(name, [negated], [y], is_custom=True)
    return tflite(graph.build(graph.apply("ABS", [y], (-1, 4))))


def normalisation():
    """RMS normalisation written out, which XNNPACK merges into fewer kernels that round differently."""
    graph = SubgraphBuilder()
    x = graph.input((4, 96))
    squares = graph.apply("MUL", [x, x], (4, 96), "MulOptions")
    total = graph.apply("SUM", [squares, ints(1)], (4, 1), "ReducerOptions", keep_dims=True)
    mean = graph.apply("MUL", [total, np.array(1 / 96, np.float32)], (4, 1), "MulOptions")
    scale = graph.apply(
        "RSQRT", [graph.apply("ADD", [mean, np.array(1e-6, np.float32)], (4, 1), "AddOptions")], (4, 1)
    )
    return tflite(graph.build(graph.apply("MUL", [x, scale], (4, 96), "MulOptions")))


def two_branches(width=8, depth=3, rows=1):
    """A short branch, first in the file, and a long one, added together."""
    graph = SubgraphBuilder()
    x = graph.input((rows, width))
    ends = []
    for length in (depth - 1, depth):
        y = x
        for layer in range(length):
            y = dense(graph, y, width, width, seed=10 * length + layer)
        ends.append(y)
    return tflite(graph.build(graph.apply("ADD", ends, (rows, width), "AddOptions")))


def package(folder, *contents, config=None, **manifest):
    """An nnpackage of these models. With two, the first one's output feeds the second."""
    (folder / "metadata").mkdir(parents=True)
    fields = {"major-version": "1", "models": [f"m{i}.tflite" for i in range(len(contents))]}
    for name, content in zip(fields["models"], contents, strict=True):
        (folder / name).write_bytes(content)
    if len(contents) == 2:
        fields |= {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["1:0:0"]}
        fields["model-connect"] = [{"from": "0:0:0", "to": ["1:0:0"]}]
    if config is not None:
        fields["configs"] = ["config.cfg"]
        (folder / "metadata/config.cfg").write_bytes(config.encode())
    (folder / "metadata/MANIFEST").write_text(json.dumps(fields | manifest))
    return folder


def chain(*types, shape=(1, 4)):
    graph = SubgraphBuilder()
    x = graph.input(shape)
    for operator_type in types:
        x = graph.apply(operator_type, [x], shape)
    return tflite(graph.build(x))
