"""Tap an onnxruntime session that the program made itself, and print where its time goes.

It needs the `onnx` extra.
"""

import os
import tempfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported

import numpy as np
import onnx
import onnxruntime

import optap

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
attention (float[256, 256] x) => (float[256, 256] y) {
    scores = MatMul(x, x)
    y = Softmax(scores)
}
"""

session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
feeds = {"x": np.ones((256, 256), np.float32)}

with tempfile.TemporaryDirectory() as folder:
    with optap.ArrowSink(folder) as log, optap.tap(session) as tap:
        tap.attach(optap.TracingObserver(log), sample=optap.Every(5))
        for _ in range(100):
            session.run(None, feeds)  # the program's own call, unchanged

    for operator in optap.summarize(folder).operators.to_pylist():
        print(
            f"{operator['type']:8} {operator['median_ns'] / 1000:6.0f} µs {operator['share']:5.0%} of a run"
        )
