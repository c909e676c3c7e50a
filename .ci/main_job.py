"""Uses the installed optap as a user would, once through each of its dependencies.

`make test-floors` runs this where every dependency has the oldest version that pyproject.toml allows.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import distributed
import numpy as np
import onnx
import pyarrow.dataset
import soundfile
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from PIL import Image

import sinks
from runtime import InputFiles, Session, read_samples, sample

SERVICE = """
import http.client, sys, time
import numpy as np, onnxruntime
from ai_edge_litert.interpreter import Interpreter

interpreter, session = Interpreter(sys.argv[1]), onnxruntime.InferenceSession("m.onnx")
interpreter.allocate_tensors()
for _ in range(5):
    interpreter.invoke()
    session.run(None, {"x": np.ones((1, 64), np.float32)})
metrics, deadline_s = "", time.monotonic() + 60
while "optap_operator_seconds_total{" not in metrics and time.monotonic() < deadline_s:
    time.sleep(0.2)
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2]))
    connection.request("GET", "/metrics")
    metrics = connection.getresponse().read().decode()
print(metrics)
"""


def optap(*arguments: object, says: str = "", status: int = 0, **variables: str) -> None:
    command = [str(Path(sys.executable).with_name("optap")), *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    output = result.stdout + result.stderr
    is_right = result.returncode == status and says in output and "Traceback" not in output
    assert is_right, f"{command} should say {says!r}. It exited with {result.returncode}:\n{output}"


def write_files() -> None:
    images, labels = sample.digits()
    np.savez("digits.npz", x=images[:64], y=labels[:64])
    # Circle extends the .tflite schema, so that this model differs only in the file's identifier.
    Path("m.circle").write_bytes(sample.MODEL.read_bytes().replace(b"TFL3", b"CIR0", 1))
    generator = np.random.default_rng(0)
    np.save("x.npy", generator.normal(size=(32, 64)).astype(np.float32))
    weights = onnx.numpy_helper.from_array(generator.normal(size=(64, 64)).astype(np.float32), "w")
    nodes = [make_node("MatMul", ["x", "w"], ["h"], "dense"), make_node("Relu", ["h"], ["y"], "relu")]
    x, y = (make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64]) for name in "xy")
    graph = make_graph(nodes, "m", [x], [y], [weights])
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8), "m.onnx")


def command_line() -> None:
    optap("--help", says="quantize")
    optap("quantize", "--help", says="--ranges")
    optap("profile", says="Missing argument", status=2)
    optap("profile", "absent.tflite", says="absent.tflite", status=2)
    optap("demo", says="(delegate)")


def analysis() -> None:
    optap("profile", sample.MODEL, "--runs", 30, "--out", "before", says="CONV_2D")
    optap("profile", "m.circle", "--runs", 30, "--out", "after", says="CONV_2D")
    optap("summary", "before", "--slowest", 3, says="CONV_2D")
    optap("diff", "before", "before", "--no-strict", "--markdown", says="|")
    optap("report", "after", "--out", "report.html")
    assert "CONV_2D" in Path("report.html").read_text()
    optap("export", "after", "--format", "chrome", "--out", "trace.json")
    assert "CONV_2D" in Path("trace.json").read_text()


def quantization() -> None:
    optap("profile", "m.onnx", "--runs", 10, says="MatMul")
    for model, inputs in ((sample.MODEL, "digits.npz"), (Path("m.onnx"), "x.npy")):
        ranges, out = f"{model.stem}.bin", Path(f"int8{model.suffix}")
        optap("calibrate", model, "--inputs", inputs, "--out", ranges)
        optap("quantize", model, "--ranges", ranges, "--inputs", inputs, "--out", out)
        assert out.stat().st_size < model.stat().st_size
    images, labels = sample.digits()
    with Session("int8.tflite") as session:
        assert np.mean(session.run(images)[0].argmax(1) == labels) > 0.9


def photos_and_sounds() -> None:
    Image.new("RGB", (20, 20), "white").save("white.png")
    soundfile.write("level.flac", np.full(64, 0.5), 8000)
    for model, files, value in (
        (sample.MODEL, InputFiles("white.png", pixels="0..1"), 1),
        ("m.onnx", InputFiles("level.flac", sample_rate=8000), 0.5),
    ):
        with Session(model) as session:
            ((array,),) = read_samples(files, session.inputs)
        assert np.allclose(array, value), array


def dashboards() -> None:
    posts = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments: object) -> None:
            pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        optap(
            *("run", "--out", "served", "--every", 1, "--prometheus", port, "--otel", "--"),
            *(sys.executable, "-c", SERVICE, sample.MODEL, port),
            says="optap_operator_seconds_total{",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"http://127.0.0.1:{collector.server_port}/v1/traces",
        )
        collector.shutdown()
    assert b"invoke m" in b"".join(posts) and b"invoke digits" in b"".join(posts)
    tags = pyarrow.dataset.dataset("served/events", format="arrow").to_table()["tag"].to_pylist()
    assert "CONV_2D" in tags and any("MatMul" in tag for tag in tags), set(tags)


def on_dask() -> None:
    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert sinks.summarize("before", scheduler=cluster.scheduler_address) == sinks.summarize("before")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_files()
        with ThreadPoolExecutor(2) as pool:
            for job in [pool.submit(job) for job in (command_line, analysis, quantization, dashboards)]:
                job.result()
        photos_and_sounds()
        on_dask()
    print("The main job works.")
