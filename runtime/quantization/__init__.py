"""From recorded ranges to a verified int8 model, by hand or inside a serving process."""

from runtime.quantization.formats import model_size_bytes
from runtime.quantization.on_device import OnDeviceQuantization, State, quantize_on_device
from runtime.quantization.quantizing import Outcome, quantize, quantize_with_outcome
from runtime.quantization.recipe import QuantizationError
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.verification import Report, verify

__all__ = [
    "OnDeviceQuantization",
    "Outcome",
    "QuantizationError",
    "Report",
    "Sandbox",
    "State",
    "model_size_bytes",
    "quantize",
    "quantize_on_device",
    "quantize_with_outcome",
    "verify",
]
