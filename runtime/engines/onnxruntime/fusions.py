"""What onnxruntime's optimisers make each kind of kernel from."""

from __future__ import annotations

from typing import NamedTuple


class Fusion(NamedTuple):
    """The types of the file's nodes that a kernel can stand for. Each counts only if it ran as no kernel."""

    cores: frozenset[str]
    """Every such kernel stands for one node of these types, which gets its time."""
    before: frozenset[str] = frozenset()
    """It takes in nodes of these types that feed the core alone."""
    after: tuple[frozenset[str], ...] = ()
    """It takes in a chain of nodes behind the core, with at most one from each set and in this order."""
    around: frozenset[str] = frozenset()
    """It replaces a formula, which is spelt out in connected nodes of these types."""
    is_block: bool = False
    """Whether it replaces all the nodes between its inputs and its outputs, of whatever types."""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


LAYOUT_CHANGES = _types("ReorderInput ReorderOutput")
FOLDED_INTO_WEIGHTS = _types("BatchNormalization Add Mul")
"""A convolution takes these in by changing its weights, provided that their other inputs are constant."""
ACTIVATIONS = _types(
    "Relu Clip LeakyRelu Tanh Sigmoid HardSigmoid HardSwish Elu Selu Softplus Softsign ThresholdedRelu"
)

_CONV, _PAD, _PRODUCTS = _types("Conv"), _types("Pad"), _types("MatMul Gemm")
_FOLDS = (FOLDED_INTO_WEIGHTS,) * 3
_BIAS = _types("Add BatchNormalization")
_NORM = _types("ReduceMean Sub Pow Add Sqrt Div Mul Cast")
_GELU = _types("Div Mul Add")
_QUANTIZED_ENDS = _types("DequantizeLinear"), (_types("Relu Clip"), _types("QuantizeLinear"))

FUSED_CONV = Fusion(_CONV, _PAD, (*_FOLDS, _types("Add Sum"), ACTIVATIONS))
"""A convolution in the blocked layout has the type Conv, but takes in as much as a FusedConv does."""

FUSIONS = {
    "Conv": Fusion(_CONV, _PAD, _FOLDS),
    "FusedConv": FUSED_CONV,
    "MaxPool": Fusion(_types("MaxPool"), _PAD),
    "AveragePool": Fusion(_types("AveragePool"), _PAD),
    "Gemm": Fusion(_PRODUCTS, _types("Transpose"), (_BIAS,)),
    "FusedGemm": Fusion(_PRODUCTS, _types("Transpose"), (_BIAS, ACTIVATIONS)),
    "FusedMatMul": Fusion(_types("MatMul"), _types("Transpose Mul Div"), (_types("Mul Div"),)),
    "Gelu": Fusion(_types("Erf Gelu"), around=_GELU),
    "BiasGelu": Fusion(_types("Erf Gelu"), around=_GELU),
    "FastGelu": Fusion(_types("Tanh Gelu"), around=_types("Mul Add Pow Cast")),
    "QuickGelu": Fusion(_types("Sigmoid"), around=_types("Mul")),
    "LayerNormalization": Fusion(_types("Sqrt LayerNormalization"), around=_NORM),
    "SkipLayerNormalization": Fusion(_types("Sqrt LayerNormalization"), around=_NORM),
    "SimplifiedLayerNormalization": Fusion(_types("Sqrt"), around=_NORM),
    "SkipSimplifiedLayerNormalization": Fusion(_types("Sqrt SimplifiedLayerNormalization"), around=_NORM),
    "BiasSoftmax": Fusion(_types("Softmax"), _types("Add")),
    "EmbedLayerNormalization": Fusion(_types("Sqrt LayerNormalization"), is_block=True),
    **dict.fromkeys(
        _types("Attention QAttention MultiHeadAttention GroupQueryAttention"),
        Fusion(_types("Softmax Attention MultiHeadAttention GroupQueryAttention"), is_block=True),
    ),
    "QGemm": Fusion(_PRODUCTS, *_QUANTIZED_ENDS),
    "MatMulIntegerToFloat": Fusion(_types("MatMul MatMulInteger"), _types("DequantizeLinear")),
    "DynamicQuantizeMatMul": Fusion(_types("MatMulInteger"), around=_types("DynamicQuantizeLinear Cast Mul")),
    **{
        f"QLinear{name}": Fusion(_types(f"{name} QLinear{name}"), *_QUANTIZED_ENDS)
        for name in _types("Conv MatMul Add Mul Sigmoid Softmax Concat AveragePool GlobalAveragePool")
    },
}
