"""What can go wrong between ranges and a quantized model."""

from instrument import OptapError


class QuantizationError(OptapError, ValueError):
    """The model cannot be quantized with these ranges and settings."""


class CrashError(QuantizationError):
    """The sandbox's process died during a call."""


class CancelledError(Exception):
    """Unwinds the background thread of quantization on a device. It never reaches a caller."""
