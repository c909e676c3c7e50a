"""Makes small random ONNX models, with the operators, attributes and sharing that real ones have."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# Names like those that quantizers make up.
SUFFIXES = (
    "_scale",
    "_zero_point",
    "_quantized",
    "/scale",
    "/quantized",
    "/bias",
    "/product",
    "/unrounded",
    "0",
)


class RandomModel:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick(9, 10, 11, 12, 13, 13, 17, 17, 20, 21)
        self.nodes, self.initializers, self.functions, self.stored, self.names = [], [], [], {}, ["x"]
        self.input_shape = self.pick((1, 4, 6, 6), (2, 3, 5, 6), (1, 16, 4, 4), (2, 4, 8), (4, 8), (1, 16))
        self.shapes = {"x": self.input_shape}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_conv] * 6 + [
            self.add_matmul,
            self.add_gemm,
            self.add_activation,
            self.add_join,
        ] * 2
        last = self.pick(self.add_conv, self.add_gemm, self.add_matmul)("x") or self.add_matmul("x")
        length = self.pick(2, 4, 6, 8)
        while len(self.shapes) < length:
            source = last if self.chance(0.8) else self.pick(*self.shapes)
            last = self.pick(*steps)(source) or last
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [name for name in self.shapes if name not in read or self.chance(0.1)]

    def content(self):
        inputs = [self.value("x")]
        if self.chance(0.2):
            inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.initializers]
        graph = helper.make_graph(
            self.nodes, "g", inputs, [*map(self.value, self.outputs)], self.initializers
        )
        model = helper.make_model(
            graph, ir_version=10, opset_imports=self.imports(), functions=self.functions
        )
        helper.set_model_props(model, {"labels": "cat,dog"})
        return model.SerializeToString()

    def samples(self, count):
        return [[self.noise(*self.input_shape)] for _ in range(count)]

    def imports(self):
        return [helper.make_opsetid(*pair) for pair in (("", self.opset), ("com.microsoft", 1), ("own", 1))]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return self.random.random() < share

    def noise(self, *shape):
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def value(self, name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, self.shapes[name])

    def name(self):
        name = self.pick(*self.names) + self.pick(*SUFFIXES)
        self.names.append(f"t{len(self.names)}." if name in self.names or self.chance(0.5) else name)
        return self.names[-1]

    def node(self, kind, inputs, shape=None, **attributes):
        result = self.name()
        self.nodes.append(helper.make_node(kind, inputs, [result], self.pick("", result), **attributes))
        if shape is not None:
            self.shapes[result] = tuple(map(int, shape))
        return result

    def constant(self, values, dtype=np.float32):
        values = np.asarray(values, dtype)
        if self.chance(0.2):
            return self.node("Constant", [], value=numpy_helper.from_array(values))
        self.initializers.append(numpy_helper.from_array(values, name := self.name()))
        return self.node("Identity", [name]) if self.chance(0.1) else name

    def weights(self, shape, terms=1, channel_axis=None):
        """New ones, perhaps with a dead channel, or those that another node has too."""
        if (shape, terms) not in self.stored or self.chance(0.5):
            values = self.noise(*shape) / np.sqrt(terms)
            if channel_axis is not None and shape[channel_axis] > 1 and self.chance(0.3):
                np.moveaxis(values, channel_axis, 0)[0] *= self.pick(0, 1e-6, 1e-12, 1e-30)
            self.stored[shape, terms] = self.constant(values)
        return self.stored[shape, terms]

    def add_conv(self, x):
        if len(self.shapes[x]) < 3:
            return None
        batch, channels, *sizes = self.shapes[x]
        group = self.pick(1, 1, channels, 2 - channels % 2)
        out = group * self.pick(1, 2) if group > 2 else self.pick(channels * group, 4, 16)
        size, stride, dilation, rank = self.pick(1, 3), self.pick(1, 1, 2), self.pick(1, 1, 2), len(sizes)
        inputs = [
            x,
            self.weights((out, channels // group, *[size] * rank), channels // group * size**rank, 0),
        ]
        inputs += self.pick(list, lambda: [self.weights((out,))], lambda: [self.weights((out,))])()
        pads = {"dilations": [dilation] * rank, "pads": [size // 2 * dilation] * 2 * rank}
        pads = self.pick(pads, pads, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
        shape = batch, out, *(-(-each // stride) for each in sizes)
        return self.node("Conv", inputs, shape, group=group, strides=[stride] * rank, **pads)

    def add_conv_transpose(self, x):
        if len(shape := self.shapes[x]) == 4:
            weights = self.weights((shape[1], 4, 2, 2), shape[1], 1)
            return self.node("ConvTranspose", [x, weights], (shape[0], 4, shape[2] + 1, shape[3] + 1))
        return None

    def add_gemm(self, x):
        if len(self.shapes[x]) != 2:
            return None
        flip_a, flip_b, out = self.pick(0, 0, 1), self.pick(0, 1), self.pick(1, 6, 8)
        rows, terms = self.shapes[x][:: -1 if flip_a else 1]
        inputs = [x, self.weights((out, terms) if flip_b else (terms, out), terms, 1 - flip_b)]
        if self.opset < 11 or self.chance(0.8):
            computed = [name for name, shape in self.shapes.items() if shape == (rows, out)]
            stored = self.weights(self.pick((out,), (out,), (), (1,), (1, out), (rows, 1), (rows, out)))
            inputs.append(self.pick(stored, stored, *computed))
        factors = {"alpha": self.pick(1.0, 1.0, -0.5), "beta": self.pick(1.0, 1.0, 2.0, 0.0)}
        return self.node("Gemm", inputs, (rows, out), transA=flip_a, transB=flip_b, **factors)

    def add_matmul(self, x):
        *batch, rows, terms = self.shapes[x]
        out = self.pick(1, 8, 8, terms)
        if self.chance(0.1):
            return self.node("MatMul", [self.weights((out, rows), rows), x], (*batch, out, terms))
        if batch and self.chance(0.15):
            return self.node("MatMul", [x, self.weights((terms,), terms)], (*batch, rows))
        if self.chance(0.1):
            weights = self.node("Transpose", [self.weights((out, terms), terms, 0)])
        else:
            weights = self.weights((*self.pick((), (), batch, [1] * len(batch)), terms, out), terms, -1)
        return self.node("MatMul", [x, weights], (*batch, rows, out))

    def add_batch_norm(self, x):
        shape = self.shapes[x][1:2]
        variance = self.constant(self.random.uniform(0.5, 2, shape))
        return self.node(
            "BatchNormalization", [x, *(self.weights(shape) for _ in range(3)), variance], self.shapes[x]
        )

    def add_affine(self, x):
        shape = self.shapes[x]
        constant = self.weights(self.pick((), shape[-1:], (shape[1], *[1] * (len(shape) - 2)), shape))
        return self.node(self.pick("Add", "Mul", "Sub"), [x, constant][:: self.pick(1, -1)], shape)

    def add_activation(self, x):
        kind = self.pick(
            "Relu", "Relu", "Relu", "Clip", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "Gelu", "Softmax"
        )
        if kind != "Clip":
            return self.node(kind, [x], self.shapes[x], domain="com.microsoft" if kind == "Gelu" else "")
        low, high = self.pick((0.0, 6.0), (0.0, 1.0), (-1.0, 1.0), (0.5, 2.0))
        if self.opset < 11:
            return self.node(kind, [x], self.shapes[x], min=low, max=high)
        return self.node(
            kind, [x, self.constant(low), self.constant(high)][: self.pick(2, 3)], self.shapes[x]
        )

    def add_join(self, x):
        shape = self.shapes[x]
        other = self.pick(*(name for name in self.shapes if self.shapes[name] == shape))
        if self.chance(0.3):
            return self.node("Concat", [x, other], (shape[0], 2 * shape[1], *shape[2:]), axis=1)
        return self.node(self.pick("Add", "Add", "Mul", "Max"), [x, other], shape)

    def add_pool(self, x):
        batch, channels, *sizes = self.shapes[x]
        if not sizes or min(sizes) < 2:
            return None
        kind, rank = self.pick("MaxPool", "AveragePool", "GlobalAveragePool"), len(sizes)
        if kind == "GlobalAveragePool":
            return self.node(kind, [x], (batch, channels, *[1] * rank))
        counted = {"count_include_pad": self.pick(0, 1)} if kind == "AveragePool" else {}
        return self.node(kind, [x], self.shapes[x], kernel_shape=[3] * rank, pads=[1] * 2 * rank, **counted)

    def add_move(self, x):
        shape = self.shapes[x]
        if self.chance(0.5):
            order = self.random.permutation(len(shape)).tolist()
            return self.node("Transpose", [x], [shape[axis] for axis in order], perm=order)
        shape = self.pick((shape[0], np.prod(shape[1:])), (*shape[:2], np.prod(shape[2:], dtype=int), 1))
        return self.node("Reshape", [x, self.constant(shape, np.int64)], shape)

    def add_slice(self, x):
        *rest, size = self.shapes[x]
        if size < 2 or self.opset < 10:
            return None
        bounds = [self.constant([value], np.int64) for value in (1, size, len(rest))]
        return self.node("Slice", [x, *bounds], (*rest, size - 1))

    def add_resize(self, x):
        if len(shape := self.shapes[x]) == 4:
            inputs = [x, *([self.constant([])] if self.opset > 10 else []), self.constant([1, 1, 2, 2])]
            kind, mode = "Resize" if self.opset > 9 else "Upsample", self.pick("nearest", "linear")
            return self.node(kind, inputs, (*shape[:2], 2 * shape[2], 2 * shape[3]), mode=mode)
        return None

    def add_masked_softmax(self, x):
        mask = np.zeros(self.shapes[x][-1])
        mask[1::2] = self.pick(-1e4, -1e9, np.finfo(np.float32).min, -np.inf)
        masked = self.node("Add", [x, self.constant(mask)])
        return self.node("Softmax", [masked], self.shapes[x], axis=len(self.shapes[x]) - 1)

    def add_zeros(self, x):
        return self.node("Sub", [x, x], self.shapes[x])

    def add_lookup(self, x):
        rows = self.constant(self.random.integers(-128, 128, self.shapes[x][:-1]), np.int64)
        return self.node("Gather", [self.weights((128, 8), 1, 0), rows], (*self.shapes[x][:-1], 8))

    def add_function(self, x):
        shape, kind = self.shapes[x], f"Layer{len(self.functions)}"
        is_conv = len(shape) == 4
        terms = shape[1 if is_conv else -1]
        body = [
            helper.make_node("Tanh", ["a"], ["b"]),
            helper.make_node("Conv" if is_conv else "MatMul", ["b", "w"], ["c"]),
            helper.make_node("Relu", ["c"], ["d"]),
        ]
        self.functions.append(helper.make_function("own", kind, ["a", "w"], ["d"], body, self.imports()))
        weights = self.weights((terms, terms, *[1, 1] * is_conv), terms, 0)
        return self.node(kind, [x, weights], shape, domain="own")

    def add_branches(self, x):
        """Both read `x` from outside, and have weights of their own under one name."""
        shape, (weights, result) = self.shapes[x], (self.name(), self.name())

        def branch():
            stored = numpy_helper.from_array(self.noise(shape[-1], shape[-1]) / shape[-1] ** 0.5, weights)
            output = helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)
            return helper.make_graph(
                [helper.make_node("MatMul", [x, weights], [result])], "b", [], [output], [stored]
            )

        largest = self.node("ReduceMax", ["x"], keepdims=0)
        condition = self.node("Greater", [largest, self.constant(self.pick(2.0, 2.5))])
        return self.node("If", [condition], shape, then_branch=branch(), else_branch=branch())
