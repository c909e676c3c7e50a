"""Runs ONNX models on onnxruntime, which is imported only when one is prepared."""
