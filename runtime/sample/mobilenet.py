"""A model that is large enough for its times to be sound, and is built when asked for, to ship no weights."""

from __future__ import annotations

import numpy as np

from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model
from runtime.model.tflite_writer import write_tflite

__all__ = ["untrained_mobilenet"]

_SIDE = 224
_STEM_FILTERS = 8
_BLOCKS = (16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5, (256, 2), (256, 1)
"""The filters and the stride of each."""


def untrained_mobilenet() -> bytes:
    """Return a .tflite file that turns a photo into a vector: a narrow MobileNet v1 with seeded weights."""
    generator, graph = np.random.default_rng(0), SubgraphBuilder()

    def convolve(x: int, name: str, size: int, stride: int, filters: int | None = None) -> int:
        """Without `filters`, each channel is convolved on its own."""
        _, side, _, depth = graph.tensors[x].shape
        shape = (filters or 1, size, size, depth)
        weights = generator.normal(0, (2 / (size**2 * (depth if filters else 1))) ** 0.5, shape)
        constants = weights.astype(np.float32), np.zeros(filters or depth, np.float32)
        options = {"padding": "SAME", "stride_w": stride, "stride_h": stride}
        options |= {"fused_activation_function": "RELU6", **({} if filters else {"depth_multiplier": 1})}
        type, table = ("CONV_2D", "Conv2D") if filters else ("DEPTHWISE_CONV_2D", "DepthwiseConv2D")
        output = graph.tensor((1, side // stride, side // stride, filters or depth), name=name)
        graph.operator(type, [x, *constants], [output], options=options, options_type=f"{table}Options")
        return output

    x = convolve(graph.input((1, _SIDE, _SIDE, 3), name="photo"), "stem/conv", 3, 2, _STEM_FILTERS)
    for number, (filters, stride) in enumerate(_BLOCKS, 1):
        x = convolve(x, f"block_{number}/depthwise/conv", 3, stride)
        x = convolve(x, f"block_{number}/pointwise/conv", 1, 1, filters)
    axes = np.array([1, 2], np.int32)
    x = graph.apply("MEAN", [x, axes], (1, _BLOCKS[-1][0]), "ReducerOptions", name="pool/vector")
    return write_tflite(Model((graph.build(x),)))
