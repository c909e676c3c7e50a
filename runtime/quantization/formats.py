"""All that differs between quantizing a LiteRT model and an ONNX one. Both classes have the same members."""

from __future__ import annotations

from runtime.model.graph import Model, OnnxModel
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.litert.format import LiteRTFormat
from runtime.quantization.onnx.format import OnnxFormat
from runtime.quantization.recipe import QuantizationError


def format_of(model: Model) -> LiteRTFormat | OnnxFormat:
    if isinstance(model, OnnxModel) and model.ort_numbering:
        raise QuantizationError(f"{model.name} is a .ort file; quantize the .onnx file that it was made from")
    return OnnxFormat(model, model.file) if isinstance(model, OnnxModel) else LiteRTFormat(model)


def model_size_bytes(model: ModelSource) -> int:
    """Return a model's size as a Report gives it: as a .tflite file, or as ONNX with its external weights."""
    return format_of(load_model(model)).size_bytes()
