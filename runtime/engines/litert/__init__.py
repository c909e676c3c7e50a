"""Runs .tflite and .circle models, on LiteRT and on optap's other backends."""
