"""From recorded ranges to a verified int8 model, by hand or inside a serving process."""

from runtime.quantization.errors import QuantizationError
from runtime.quantization.on_device import OnDeviceQuantization, State, quantize_on_device
from runtime.quantization.quantizing import quantize
from runtime.quantization.report import Report
from runtime.quantization.verification import model_size_bytes, verify

__all__ = [
    "OnDeviceQuantization",
    "QuantizationError",
    "Report",
    "State",
    "model_size_bytes",
    "quantize",
    "quantize_on_device",
    "verify",
]
