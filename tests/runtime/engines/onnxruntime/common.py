"""The small models and the listener that the tests of onnxruntime share."""

import numpy as np
import pytest

from instrument import EventType, Observer

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

OPERATORS, TENSORS = EventType.OPERATOR_INVOKE_EVENT, EventType.TENSOR_EVENT
X = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)


class Listener(Observer):
    def __init__(self, mask):
        self.mask, self.operators, self.tensors = mask, [], {}

    def on_end(self, event):
        self.operators.append(event)

    def on_tensor(self, event):
        self.tensors[event.tag] = np.array(event.data)


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model


def dense(seed=1):
    generator = np.random.default_rng(seed)
    return parsed(
        "g (float[N, 32] x) => (float[N, 16] y) { m = MatMul(x, w) a = Add(m, b) y = Relu(a) }",
        w=generator.normal(size=(32, 16)).astype(np.float32),
        b=generator.normal(size=16).astype(np.float32),
    )


def opened(source=None, kind=onnxruntime.InferenceSession, **settings):
    """Return an application's own session, by default of the dense model."""
    options = onnxruntime.SessionOptions()
    for name, value in {"intra_op_num_threads": 1, "log_severity_level": 4, **settings}.items():
        setattr(options, name, value)
    return kind(source or dense().SerializeToString(), options, providers=["CPUExecutionProvider"])
