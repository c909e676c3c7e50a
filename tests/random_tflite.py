"""Small random .tflite graphs, with shared tensors, constants and names, and inputs for them."""

import math
from dataclasses import replace

import numpy as np

from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import ABSENT, Model, SignatureDef, Tensor
from runtime.model.operator_versions import with_versions
from runtime.model.tflite_writer import write_tflite

UNARY = ["RELU", "RELU6", "RELU_N1_TO_1", "TANH", "LOGISTIC", "HARD_SWISH", "ELU", "ABS", "GELU"]
FLOAT_UNARY = ["NEG", "SIN", "SQUARE", "LOG_SOFTMAX"]
ARITHMETIC = {"ADD": "AddOptions", "SUB": "SubOptions", "MUL": "MulOptions"}
NAMES = ["", "x", "x#1", "x#inner", "x_dequant", "x#bias", "a;b", ".*"]


def ints(*values):
    return np.array(values, np.int32)


class RandomGraph:
    """Every tensor that an operator may read has four axes. Each `_add_` method appends a few operators."""

    def __init__(self, seed):
        self.random, self.builder = np.random.default_rng(seed), SubgraphBuilder()
        self.constants, self.subgraphs, self.id_inputs = {}, [], []
        shape = self.pick(1, 2), self.pick(2, 4, 5), self.pick(2, 4, 6), self.pick(1, 3, 4, 8)
        self.pool = [self.builder.input(shape) for _ in range(self.pick(1, 1, 2))]
        self.magnitudes = [self.pick(1, 1, 1, 1, 0.05, 20, 0 if i else 1) for i in self.pool]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_add_")]
        for _ in range(self.random.integers(1, 6)):
            x = self.pick(self.pool[-1], self.pool[-1], self.pick(*self.pool))
            self.pool.append(self.pick(*steps)(x, self.shape(x)))
        outputs = dict.fromkeys([self.pool[-1], *(i for i in self.pool if self.random.random() < 0.2)])
        self.graph = self.builder.build(*outputs)
        if self.pick(0, 0, 1):
            tensors = tuple(replace(t, name=self.pick(*NAMES, t.name)) for t in self.graph.tensors)
            self.graph = replace(self.graph, tensors=tensors)
        ends = [{f"end{n}": i for n, i in enumerate(side)} for side in (self.graph.inputs, outputs)]
        signatures = self.pick((), (SignatureDef("serve", 0, *ends),))
        self.content = write_tflite(with_versions(Model((self.graph, *self.subgraphs), signatures)))

    def sample(self):
        shape = self.shape(0)
        ids = [self.random.integers(0, 12, self.shape(i), np.int32) for i in self.id_inputs]
        return [self.noise(*shape) * np.float32(k) for k in self.magnitudes] + ids

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def noise(self, *shape):
        return self.random.uniform(-1.7, 1.7, shape).astype(np.float32)

    def shape(self, x):
        return self.builder.tensors[x].shape

    def op(self, type, inputs, shape, options_type="", **options):
        return self.builder.apply(type, inputs, tuple(map(int, shape)), options_type, **options)

    def constant(self, *shape, k=1.0, axis=0):
        """It may be one that is in use already, or have a slice that is zero or nearly so."""
        if shape not in self.constants or self.pick(0, 1):
            values = np.array(self.noise(*shape) * np.float32(k))
            if len(shape) > 1 and shape[axis] > 1:
                np.moveaxis(values, axis, 0)[0] *= self.pick(1, 1, 1, 0, 1e-9, 1e-30)
            self.constants[shape] = self.builder.add(Tensor.constant(f"c{len(self.builder.tensors)}", values))
        return self.constants[shape]

    def partner(self, shape, *, may_broadcast=True):
        alike = [i for i in self.pool if self.shape(i) == shape]
        if self.pick(0, 1):
            return self.pick(*alike)
        return self.constant(*self.pick(shape, shape[-1:], (), shape[-2:]) if may_broadcast else shape)

    def activation(self):
        return {"fused_activation_function": self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")}

    def window(self, shape, dilation=1):
        size, stride, padding = self.pick(1, 2, 3), self.pick(1, 2), self.pick("SAME", "VALID")
        reach = (size - 1) * dilation
        padding = "SAME" if reach >= min(shape[1:3]) else padding
        sides = [math.ceil((side - reach * (padding == "VALID")) / stride) for side in shape[1:3]]
        return size, (shape[0], *sides), {"stride_h": stride, "stride_w": stride, "padding": padding}

    def _add_convolution(self, x, shape):
        dilation, depth = self.pick(1, 1, 2), shape[3]
        size, sides, options = self.window(shape, dilation)
        options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation, **self.activation()}
        if self.pick(0, 1):
            multiplier = self.pick(1, 2)
            count = depth * multiplier
            inputs = [x, self.constant(1, size, size, count, k=1 / size, axis=3), self.constant(count)]
            options["depth_multiplier"] = multiplier
            return self.op("DEPTHWISE_CONV_2D", inputs, (*sides, count), "DepthwiseConv2DOptions", **options)
        groups = self.pick(1, 1, 2) if depth % 2 == 0 else 1
        count = self.pick(1, 4) * groups
        weights = self.constant(count, size, size, depth // groups, k=1 / size / depth**0.5)
        return self.op(
            "CONV_2D", [x, weights, self.constant(count)], (*sides, count), "Conv2DOptions", **options
        )

    def _add_transposed_convolution(self, x, shape):
        stride, size = self.pick(1, 2), self.pick(2, 3)
        result = shape[0], shape[1] * stride, shape[2] * stride, self.pick(1, 4)
        inputs = [ints(*result), self.constant(result[3], size, size, shape[3], k=0.3), x]
        inputs += self.pick([], [self.constant(result[3])])
        options = {"stride_h": stride, "stride_w": stride, "padding": "SAME", **self.activation()}
        return self.op("TRANSPOSE_CONV", inputs, result, "TransposeConvOptions", **options)

    def _add_dense(self, x, shape):
        count = self.pick(1, 4, 8)
        weights = self.constant(count, shape[3], k=shape[3] ** -0.5)
        bias = self.pick(ABSENT, self.constant(count), self.constant(count), np.full(count, -99, np.float32))
        options = {"keep_num_dims": True, **self.activation()}
        return self.op(
            "FULLY_CONNECTED", [x, weights, bias], (*shape[:3], count), "FullyConnectedOptions", **options
        )

    def _add_matrix_product(self, x, shape):
        batch, (rows, depth), adjoint = shape[:2], shape[2:], self.pick(False, True)
        stored = self.constant(*self.pick((), batch, (1,)), *((4, depth) if adjoint else (depth, 4)), k=0.5)
        inputs, result, options = self.pick(
            ([x, stored], (rows, 4), {"adj_y": adjoint}),
            ([x, self.partner(shape, may_broadcast=False)], (rows, rows), {"adj_y": True}),
            ([x, self.partner(shape, may_broadcast=False)], (depth, depth), {"adj_x": True}),
            ([self.constant(*batch, 3, rows), x], (3, depth), {}),
        )
        return self.op("BATCH_MATMUL", inputs, (*batch, *result), "BatchMatMulOptions", **options)

    def _add_pool(self, x, shape):
        size, sides, options = self.window(shape)
        options |= {"filter_height": size, "filter_width": size, **self.activation()}
        return self.op(
            self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), [x], (*sides, shape[3]), "Pool2DOptions", **options
        )

    def _add_unary(self, x, shape):
        type = self.pick(*UNARY, *FLOAT_UNARY, "LEAKY_RELU", "PRELU")
        if type == "LEAKY_RELU":
            return self.op(type, [x], shape, "LeakyReluOptions", alpha=self.pick(0.01, 0.2, 1.5))
        inputs = [x, self.constant(1, 1, shape[3], k=0.3)] if type == "PRELU" else [x]
        return self.op(type, inputs, shape, "GeluOptions" * (type == "GELU"))

    def _add_arithmetic(self, x, shape):
        type, inputs = self.pick(*ARITHMETIC), [x, self.partner(shape)][:: self.pick(1, -1)]
        return self.op(type, inputs, shape, ARITHMETIC[type], **self.activation())

    def _add_binary(self, x, shape):
        inputs = [x, self.partner(shape)][:: self.pick(1, -1)]
        return self.op(self.pick("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"), inputs, shape)

    def _add_root(self, x, shape):
        floor = np.array(self.pick(0.01, 1), np.float32)
        positive = self.op("ADD", [self.op("ABS", [x], shape), floor], shape, "AddOptions")
        type = self.pick("SQRT", "RSQRT", "DIV", "LOG")
        return self.op(type, [x] * (type == "DIV") + [positive], shape, "DivOptions" * (type == "DIV"))

    def _add_softmax(self, x, shape):
        if depth := self.pick(0, 0, -100, -1e9, -np.inf):
            x = self.op("ADD", [x, np.triu(np.full(shape[2:], depth, np.float32), 1)], shape, "AddOptions")
        return self.op("SOFTMAX", [x], shape, "SoftmaxOptions", beta=self.pick(1.0, 1.0, 0.5))

    def _add_reduction(self, x, shape):
        axes = self.pick((1, 2), (3,), (1,), (-2,))
        result = np.zeros(shape).sum(axes, keepdims=True).shape
        type = self.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
        return self.op(type, [x, ints(*axes)], result, "ReducerOptions", keep_dims=True)

    def _add_join(self, x, shape):
        axis, other = self.pick(1, 2, 3), self.partner(shape, may_broadcast=False)
        result = np.concatenate([np.zeros(shape)] * 2, axis).shape
        if self.pick(0, 1):
            return self.op("CONCATENATION", [x, other], result, "ConcatenationOptions", axis=axis)
        stacked = (*shape[:axis], 2, *shape[axis:])
        packed = self.op("PACK", [other, x], stacked, "PackOptions", axis=axis, values_count=2)
        return self.op("RESHAPE", [packed, ints(*result)], result)

    def _add_select(self, x, shape):
        chosen = self.random.random(shape) < 0.5
        return self.op(
            self.pick("SELECT", "SELECT_V2"), [chosen, x, self.partner(shape, may_broadcast=False)], shape
        )

    def _add_split(self, x, shape):
        count = 2 - shape[2] % 2
        parts = [self.builder.tensor((*shape[:2], shape[2] // count, shape[3])) for _ in range(count)]
        options = {"options": {"num_splits": count}, "options_type": "SplitOptions"}
        self.builder.operator("SPLIT", [np.array(2, np.int32), x], parts, **options)
        self.pool += parts[1:]
        return parts[0]

    def _add_movement(self, x, shape):
        n, h, w, c = shape
        widths, padded = ints((0, 0), (1, 0), (1, 1), (0, 0)), (n, h + 1, w + 2, c)
        type, inputs, result, options_type = self.pick(
            ("TRANSPOSE", [ints(0, 3, 1, 2)], (n, c, h, w), ""),
            ("RESHAPE", [ints(n, 1, h * w, c)], (n, 1, h * w, c), ""),
            ("PAD", [widths], padded, ""),
            ("PADV2", [widths, np.array(-2, np.float32)], padded, ""),
            ("SLICE", [ints(0, 0, 0, 0), ints(n, 1, w, c)], (n, 1, w, c), ""),
            (
                "STRIDED_SLICE",
                [ints(0, 0, 0, 0), ints(*shape), ints(1, 2, 1, 1)],
                (n, (h + 1) // 2, w, c),
                "StridedSliceOptions",
            ),
            ("TILE", [ints(1, 2, 1, 1)], (n, 2 * h, w, c), ""),
            ("REVERSE_V2", [ints(2)], shape, ""),
            ("GATHER", [ints(0, n - 1)], (2, h, w, c), "GatherOptions"),
            ("RESIZE_BILINEAR", [ints(5, 3)], (n, 5, 3, c), "ResizeBilinearOptions"),
            ("RESIZE_NEAREST_NEIGHBOR", [ints(5, 3)], (n, 5, 3, c), "ResizeNearestNeighborOptions"),
        )
        return self.op(type, [x, *inputs], result, options_type)

    def _add_rearrangement(self, x, shape):
        n, h, w, c = shape
        padded, origin = (n, h + 1, w, c), ints(0, 0, 0, 0)
        choices = [
            lambda: self.op(
                "MIRROR_PAD", [x, ints((0, 0), (1, 0), (0, 0), (0, 0))], padded, "MirrorPadOptions", mode=1
            ),
            lambda: self.op(
                "BROADCAST_TO", [x, ints(2, h, w, c) if n == 1 else ints(*shape)], (n + (n == 1), h, w, c)
            ),
            lambda: self.op("GATHER_ND", [x, ints([0])], (1, h, w, c)),
            lambda: self.op("DYNAMIC_UPDATE_SLICE", [x, self.constant(n, 1, w, c), origin], shape),
            lambda: self.op(
                "SQUEEZE",
                [self.op("EXPAND_DIMS", [x, ints(0)], (1, *shape))],
                shape,
                "SqueezeOptions",
                squeeze_dims=[0],
            ),
            lambda: self.op(
                "SPLIT_V", [x, ints(c), np.array(3, np.int32)], shape, "SplitVOptions", num_splits=1
            ),
            lambda: self.op(
                "UNPACK",
                [self.op("RESHAPE", [x, ints(1, *shape)], (1, *shape))],
                shape,
                "UnpackOptions",
                num=1,
            ),
        ]
        return self.pick(*choices)()

    def _add_blocks(self, x, shape):
        n, h, w, c = shape
        if h % 2 or w % 2:
            return self._add_rearrangement(x, shape)
        if self.pick(0, 1):
            x = self.op(
                "SPACE_TO_DEPTH", [x], (n, h // 2, w // 2, 4 * c), "SpaceToDepthOptions", block_size=2
            )
            return self.op("DEPTH_TO_SPACE", [x], shape, "DepthToSpaceOptions", block_size=2)
        blocks = [ints(2, 2), ints((0, 0), (0, 0))]
        x = self.op("SPACE_TO_BATCH_ND", [x, *blocks], (4 * n, h // 2, w // 2, c))
        return self.op("BATCH_TO_SPACE_ND", [x, *blocks], shape)

    def _add_loop(self, x, shape):
        condition, body = (SubgraphBuilder(len(self.subgraphs) + n) for n in (1, 2))
        (turn, _), (count, state) = ((g.input((), "int32"), g.input(shape)) for g in (condition, body))
        goes_on = condition.apply("LESS", [turn, np.array(2, np.int32)], (), element_type="bool")
        count = body.apply("ADD", [count, np.array(1, np.int32)], (), "AddOptions", element_type="int32")
        state = body.apply("ADD", [state, self.noise(shape[3])], shape, "AddOptions")
        calls = {
            "cond_subgraph_index": len(self.subgraphs) + 1,
            "body_subgraph_index": len(self.subgraphs) + 2,
        }
        self.subgraphs += condition.build(goes_on), body.build(count, state)
        results = [self.builder.tensor((), "int32"), self.builder.tensor(shape)]
        self.builder.operator(
            "WHILE", [np.array(0, np.int32), x], results, options_type="WhileOptions", calls=calls
        )
        return results[1]

    def _add_embedding(self, x, shape):
        table, is_gather = self.constant(12, 8), self.pick(0, 1)
        self.id_inputs.append(ids := self.builder.input((1, 2, 3) if is_gather else (6,), "int32"))
        if is_gather:
            return self.op("GATHER", [table, ids], (1, 2, 3, 8), "GatherOptions")
        rows = self.op("EMBEDDING_LOOKUP", [ids, table], (6, 8))
        return self.op("RESHAPE", [rows, ints(1, 2, 3, 8)], (1, 2, 3, 8))

    def _add_composite(self, x, shape):
        body, result = SubgraphBuilder(len(self.subgraphs) + 1), self.builder.tensor(shape)
        inner = body.apply("MUL", [body.input(shape), self.noise(shape[3])], shape, "MulOptions")
        self.subgraphs.append(body.build(body.apply("TANH", [inner], shape)))
        self.builder.operator(
            "STABLEHLO_COMPOSITE",
            [x],
            [result],
            options={
                "name": "test.block",
                "composite_attributes": np.array([0, 0, 1, 0, 0, 36, 1], np.uint8),
            },
            options_type="StableHLOCompositeOptions",
            calls={"decomposition_subgraph_index": len(self.subgraphs)},
        )
        return result
