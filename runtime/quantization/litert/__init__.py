"""Rewrites a LiteRT model with quantized operators and weights."""
