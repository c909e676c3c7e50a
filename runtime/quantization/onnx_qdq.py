"""Feeds recorded ranges to onnxruntime's quantizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from instrument import TensorKey
from runtime.formats.onnx_weights import densify, without_links
from runtime.graph.model import Model, OnnxFile, Operator
from runtime.quantization.errors import QuantizationError
from runtime.quantization.ranges import Range, is_usable, keyed_tensors

_PER_CHANNEL_OPSET = 13
_PER_CHANNEL_IR_VERSION = 7
QUANTIZED_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


def quantize(
    model: Model, file: OnnxFile, ranges: Mapping[TensorKey, Range], operators: list[Operator]
) -> bytes:
    """Return the content of a QDQ model in which `operators` use uint8, with a scale for each channel."""
    from onnxruntime.quantization import CalibrationMethod, QuantType
    from onnxruntime.quantization.calibrate import TensorsData
    from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

    source = model.subgraphs[0]
    if not operators:
        raise QuantizationError(
            f"{model.name} has no MatMul, Conv or Gemm with float32 weights to quantize, outside If and Loop"
        )
    bounds = _bounds_for(model, operators, ranges)
    try:
        proto = _quantizable_proto(file)
        chosen = {source.operator_name(operator) for operator in operators}
        nodes = [node for node in proto.graph.node if chosen.intersection(node.output)]
        for node in nodes:  # the quantizer picks nodes by name, which a file may omit
            node.name = f"{node.output[0]}/int8"
        quantizer = QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=False,
            # With signed activations, onnxruntime on x86 leaves in float the operators that share an input.
            # Unsigned ones times signed weights saturate on CPUs without VNNI, so both are unsigned.
            weight_qType=QuantType.QUInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            extra_options={
                # onnxruntime has an integer MatMul with a float result, which loses less.
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
                "WeightSymmetric": True,  # its integer Conv needs one zero point for all channels
            },
        )
        return bytes(quantizer.quantize_model().SerializeToString())
    except Exception as error:  # the quantizer has no error class of its own
        cause = " ".join(str(error).split())
        raise QuantizationError(f"onnxruntime cannot quantize {model.name}: {cause}") from error


def _bounds_for(model: Model, operators: list[Operator], ranges: Mapping[TensorKey, Range]) -> dict[str, Any]:
    recorded = {t.name: ranges[key] for key, t in keyed_tensors(model) if key in ranges}
    bounds = {}
    for operator in operators:
        for tensor in (operator.inputs[0], *operator.outputs):
            name = model.subgraphs[0].tensors[tensor].name
            low, high = recorded.get(name, (math.nan, math.nan))
            if not is_usable(low, high):
                raise QuantizationError(
                    f"there is no usable range for tensor {name!r}; record the ranges again,"
                    f" or keep operator {operator.index} in float"
                )
            bounds[name] = np.array(low, np.float32), np.array(high, np.float32)
    return bounds


def _quantizable_proto(file: OnnxFile) -> Any:
    """Load the model with every weight as a plain initializer, in an opset that has per-channel scales."""
    import onnx

    content, folder = without_links(file)
    proto = onnx.load_model_from_string(content)
    densify(proto.graph, folder)
    if folder:
        onnx.load_external_data_for_model(proto, str(folder))
    proto.ir_version = max(proto.ir_version, _PER_CHANNEL_IR_VERSION)
    if any(o.domain in ("", "ai.onnx") and o.version < _PER_CHANNEL_OPSET for o in proto.opset_import):
        proto = onnx.version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
    graph = proto.graph
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[position]
    weights = {tensor.name for tensor in graph.initializer}
    for position, value in reversed(list(enumerate(graph.input))):
        if value.name in weights:
            del graph.input[position]
    return onnx.shape_inference.infer_shapes(proto)
