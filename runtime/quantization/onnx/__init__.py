"""Rewrites an ONNX model with quantized operators and weights."""
