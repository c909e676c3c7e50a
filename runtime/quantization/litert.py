"""The step that is specific to LiteRT: litert-quantizer rewrites the model."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.formats.loading import load_model
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import Model, Subgraph
from runtime.quantization.errors import QuantizationError
from runtime.quantization.ranges import Range, keyed_tensors
from runtime.quantization.recipe import OperatorId

_log = logging.getLogger("optap")

_EVERYWHERE = ".*"
_WEIGHT_BITS = 8


def quantize(
    model: Model,
    ranges: Mapping[str, Range],
    *,
    scheme: str,
    keep_float: Collection[OperatorId],
    float_io: bool,
) -> bytes:
    """Return the quantized .tflite file's content. Tensor names must be unique, and the ranges checked."""
    from litert_quantizer import algorithm_manager, model_modifier, qtyping, quantizer

    class QuietQuantizer(quantizer.Quantizer):  # type: ignore[misc]
        def _get_quantized_model(self, *arguments: Any, **options: Any) -> Any:
            """The original draws a progress bar, whatever `quantize` was told."""
            modifier = model_modifier.ModelModifier(self._float_model)
            return modifier.modify_model(*arguments, **{**options, "enable_progress_bar": False})

    operation, leave = qtyping.TFLOperationName, algorithm_manager.AlgorithmName.NO_QUANTIZE
    engine = QuietQuantizer(bytearray(write_tflite(model)))
    if scheme == "weight-only":
        engine.add_weight_only_config(_EVERYWHERE, operation.ALL_SUPPORTED, _WEIGHT_BITS)
    else:
        activation_bits = 16 if scheme == "int16" else 8
        engine.add_static_config(_EVERYWHERE, operation.ALL_SUPPORTED, activation_bits, _WEIGHT_BITS)
    for end in (operation.INPUT, operation.OUTPUT) if float_io else ():
        engine.update_quantization_recipe(_EVERYWHERE, end, algorithm_key=leave)
    for subgraph, operator in model.operators():
        # The quantizer treats a constant left operand as weights, and the kernel then answers all zeros.
        is_mishandled = operator.type == "BATCH_MATMUL" and subgraph.tensors[operator.inputs[0]].is_constant
        if (subgraph.index, operator.index) in keep_float or (is_mishandled and scheme != "weight-only"):
            scope = re.escape("".join(f"{subgraph.tensors[i].name};" for i in operator.outputs))
            engine.update_quantization_recipe(f"^{scope}$", operation.ALL_SUPPORTED, algorithm_key=leave)
    statistics = {
        tensor.name: {
            end: np.full((1,) * len(tensor.shape), value, np.float32)
            for end, value in zip(("min", "max"), ranges[tensor.name], strict=True)
        }
        for _, tensor in keyed_tensors(model)
        if tensor.name in ranges
    }
    try:
        # numpy's warning about a bias that overflows names nothing, so ours below takes its place.
        with warnings.catch_warnings(), np.errstate(invalid="ignore"):
            # The warning is about the quantizer's own interpreter.
            warnings.filterwarnings("ignore", ".*preserve_all_tensors")
            result = engine.quantize(
                statistics or None, enable_progress_bar=False, enable_progress_report=False
            )
    except Exception as error:  # it has no error type of its own
        raise QuantizationError(
            f"litert-quantizer failed on {model.name} ({error}); keep that operator in float or change scheme"
        ) from error
    quantized = load_model(bytes(result.quantized_model))
    _warn_of_overflowed_biases(model, quantized)
    subgraphs = tuple(map(_with_interface_of, model.subgraphs, quantized.subgraphs))
    return write_tflite(replace(quantized, subgraphs=subgraphs + quantized.subgraphs[len(subgraphs) :]))


def _warn_of_overflowed_biases(original: Model, quantized: Model) -> None:
    names = {
        tensor.name
        for subgraph in quantized.subgraphs
        for tensor in subgraph.tensors
        if tensor.quantization and tensor.element_type in ("int32", "int64")
        if tensor.data is not None and (np.abs(tensor.data.astype(np.int64)) >= np.iinfo(np.int32).max).any()
    }
    indexes = [
        str(operator.index)
        for subgraph, operator in original.operators()
        if any(i >= 0 and subgraph.tensors[i].name in names for i in operator.inputs)
    ]
    if indexes:
        _log.warning(
            "some biases of %s overflow 32 bits, in operators %s; if the result is poor, keep those in float",
            original.name,
            ", ".join(indexes),
        )


def _with_interface_of(original: Subgraph, quantized: Subgraph) -> Subgraph:
    """The quantizer adds conversions at the ends, whose tensors have other names and lose varying axes."""
    tensors = list(quantized.tensors)
    for old, new in zip(
        original.inputs + original.outputs, quantized.inputs + quantized.outputs, strict=True
    ):
        wanted = original.tensors[old]
        for index, tensor in enumerate(tensors):
            if tensor.name == wanted.name and index != new:
                tensors[index] = replace(tensor, name=f"{tensor.name}#inner")
        tensors[new] = replace(tensors[new], name=wanted.name, shape_signature=wanted.shape_signature)
    return replace(quantized, tensors=tuple(tensors))
