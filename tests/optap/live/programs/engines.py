"""A small model on each engine, for programs that know nothing of optap. The tests provide the files."""

import numpy as np


def litert():
    from ai_edge_litert.interpreter import Interpreter

    def load(path="model.tflite"):
        model = Interpreter(path)
        model.allocate_tensors()
        (image,), (scores,) = model.get_input_details(), model.get_output_details()

        def serve(value=1.0, dtype=np.float32):
            model.set_tensor(image["index"], np.full(image["shape"], value, dtype))
            model.invoke()
            return model.get_tensor(scores["index"]).tolist()

        return serve

    return load


def onnxruntime():
    import onnxruntime

    def load(path="model.onnx", threads=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = onnxruntime.InferenceSession(path, options)
        return lambda value=1.0, dtype=np.float32: model.run(None, {"x": np.full((3, 32), value, dtype)})[
            0
        ].tolist()

    return load


def torch():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()).eval()

    def serve(value=1.0):
        with torch.no_grad():
            return model(torch.full((3, 32), value)).tolist()

    return lambda: serve
