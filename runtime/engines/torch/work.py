"""What one call of a module does by itself, without its submodules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from torch import nn
from torch.ao.nn import quantized

from runtime.engines.torch.values import Shapes

_LINEAR = nn.Linear, quantized.Linear
_CONVOLUTIONS = nn.modules.conv._ConvNd, quantized.modules.conv._ConvNd
_RECURRENT = nn.RNNBase, nn.RNNCellBase
_ATTENDING = nn.MultiheadAttention, nn.TransformerEncoderLayer

_Formula = Callable[[Shapes, Shapes], int]


class Work(NamedTuple):
    """It holds neither the module nor its weights."""

    dtype: str = ""
    """That of its weights. To ask each call's tensors for theirs would slow the request."""
    weight_bytes: int = 0
    item_bytes: int = 0
    """The size of one number in its inputs and outputs, or 0 if that is not known."""
    formula: _Formula | None = None

    def multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        """Returns 0 if the shapes do not tell. A jagged tensor has a size of -1."""
        try:
            return self.formula(inputs, outputs) if self.formula and outputs and -1 not in inputs[0] else 0
        except IndexError:
            return 0

    def size_bytes(self, inputs: Shapes, outputs: Shapes) -> int:
        """The total of its inputs, weights and outputs, or 0 if that is not known."""
        if not (self.item_bytes and outputs) or -1 in outputs[0]:
            return 0
        return self.weight_bytes + self.item_bytes * sum(map(prod, inputs + outputs))


def work_of(module: Any) -> Work:
    """It never raises, since a subclass may lack anything that its base class has."""
    try:
        weights = list(module.parameters(recurse=isinstance(module, _ATTENDING)))
        formula = _formula_of(module, sum(weight.numel() for weight in weights if weight.dim() == 2))
        if not weights:
            is_quantized = formula is not None and ".quantized." in type(module).__module__
            return Work(_quantized_type(module) if is_quantized else "", formula=formula)
        dtype = weights[0].dtype
        is_sized = dtype.is_floating_point and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        weight_bytes = sum(weight.numel() for weight in weights) * dtype.itemsize
        return Work(str(dtype).removeprefix("torch."), weight_bytes, dtype.itemsize * is_sized, formula)
    except Exception:
        return Work()


def _quantized_type(module: Any) -> str:
    packed_type = getattr(module._packed_params, "dtype", None)
    return "float16" if "float16" in str(packed_type) else "int8"


def _formula_of(module: Any, matrix_elements: int) -> _Formula | None:
    # The Conv1D of transformers is a linear layer.
    if isinstance(module, _LINEAR) or (type(module).__name__ == "Conv1D" and hasattr(module, "nf")):
        return lambda inputs, outputs: prod(outputs[0]) * inputs[0][-1]
    if isinstance(module, _CONVOLUTIONS):
        channels = module.out_channels if module.transposed else module.in_channels
        size, is_transposed = channels // module.groups * prod(module.kernel_size), module.transposed
        return lambda inputs, outputs: prod((inputs if is_transposed else outputs)[0]) * size
    if isinstance(module, _RECURRENT):
        return lambda inputs, _: prod(inputs[0][:-1]) * matrix_elements
    if isinstance(module, nn.MultiheadAttention):
        return partial(_attention, module.batch_first)
    if isinstance(module, nn.TransformerEncoderLayer):
        return partial(_encoder_layer, module.self_attn.batch_first, matrix_elements)
    return None


def _attention(is_batch_first: bool, inputs: Shapes, _: Shapes) -> int:
    """Four projections, the scores, and the weighted sum of the values."""
    query, key, value = inputs[0], inputs[1], inputs[2]
    projections = (2 * prod(query) + prod(key) + prod(value)) * query[-1]
    return projections + 2 * prod(query) * key[-2 if is_batch_first else 0]


def _encoder_layer(is_batch_first: bool, matrix_elements: int, inputs: Shapes, _: Shapes) -> int:
    tokens = inputs[0]
    return prod(tokens[:-1]) * matrix_elements + 2 * prod(tokens) * tokens[-2 if is_batch_first else 0]
