"""`optap.profile()`. It patches the engines' classes for good, so each test is a program of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from sinks import read_calls
from tests.conftest import ROOT

START = """
import os, threading, numpy as np, optap, pytest


def calls(profile):
    return optap.read_calls(profile.log).num_rows

def sockets():
    return sum("socket" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
"""
ENGINES = """
import onnx, onnxruntime
from ai_edge_litert.interpreter import Interpreter
from runtime import sample

graph = "g (float[N, 4] x) => (float[N, 4] y) { e = Exp(x) y = Sqrt(e) }"
onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), "small.onnx")
feeds, image = {"x": np.ones((1, 4), np.float32)}, sample.digits()[0][:1]
plain, tapped = (onnxruntime.InferenceSession("small.onnx") for _ in range(2))
tap = optap.tap(tapped, name="<img src=x>")
interpreter, session = Interpreter(str(sample.MODEL)), optap.Session(sample.MODEL)
interpreter.allocate_tensors()
native = type(interpreter._interpreter)

def serve():
    with optap.request("all"):
        plain.run(None, feeds), tapped.run(None, feeds), interpreter.invoke(), session.run(image)
"""


def run(folder, *pieces, before=()):
    (folder / "program.py").write_text("\n".join(map(textwrap.dedent, (START, *pieces))))
    command = [sys.executable, *before, "program.py"]
    env = {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)}
    result = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0 and "warning" not in result.stderr.lower(), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it counts sockets in /proc")
def test_it_records_every_model_and_leaves_them_as_they_were(tmp_path):
    program = """
    serve()
    before = sockets()
    with pytest.raises(KeyError), optap.profile() as outer:
        serve()
        assert sockets() == before
        with optap.profile("kept") as inner:
            (thread := threading.Thread(target=lambda: [serve() for _ in range(5)])).start()
            thread.join()
            newer, new_session = onnxruntime.InferenceSession("small.onnx"), optap.Session("small.onnx")
            newer.run(None, feeds), new_session.run(feeds)
        serve(), newer.run(None, feeds)
        assert calls(outer) == 31
        if not os.fork():
            serve()
            os._exit(not session.bus.idle)
        assert os.wait()[1] == 0
        raise KeyError
    serve()
    assert (calls(outer), calls(inner), outer.summary().runs, inner.summary().runs) == (31, 22, 31, 22)
    assert optap.read_requests(outer.log)["name"].to_pylist() == ["all"] * 7
    assert {"Exp", "CONV_2D"} <= set(outer.summary().operators["type"].to_pylist())
    assert outer.summary(slowest=2).slowest.num_rows == 2

    assert type(plain) is type(newer) is onnxruntime.InferenceSession
    assert type(interpreter._interpreter) is native
    assert session.bus.idle and new_session.bus.idle and tap.bus.idle and not tap.closed
    assert optap.Tap.bus_of(onnxruntime.InferenceSession("small.onnx")) is None

    text, html = str(outer), outer._repr_html_()
    assert text == repr(outer.summary()) and "CONV_2D" in text and "<img src=x>" in text
    assert "CONV_2D" in html and "&lt;img src=x&gt;" in html and "<img" not in html
    with pytest.raises(optap.UsageError, match="one block"), outer:
        pass
    folder = outer.log
    del outer
    assert not folder.exists()

    with optap.profile("kept") as long:
        for _ in range(1000):
            plain.run(None, feeds), new_session.run(feeds)
    assert calls(long) == 2022 and 200 <= long.summary().runs < 1000
    with optap.profile() as empty:
        pass
    assert "no observed runs" in repr(empty) and empty.summary().runs == 0
    """
    run(tmp_path, ENGINES, program)


def test_it_hears_a_server_that_was_running_before_it(tmp_path):
    program = """
    from http.client import HTTPConnection
    from wsgiref.simple_server import make_server
    def application(environ, start_response):
        start_response("503 Busy", [])
        return [b""]
    with make_server("127.0.0.1", 0, application) as server, optap.profile() as profile:
        connection = HTTPConnection(*server.server_address, timeout=60)
        connection.request("GET", "/secret")
        server.handle_request()
        assert connection.getresponse().status == 503
        connection.close()
    (row,) = profile.summary().requests.to_pylist()
    assert (row["name"], row["failed"]) == ("GET", 1)
    """
    run(tmp_path, program)


def test_torch_modules_and_their_parts_are_found_each_time(tmp_path):
    pytest.importorskip("torch")
    program = """
    import torch
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.ones(1, 4)
    for _ in range(2):
        with optap.profile() as profile:
            model(x), model(x)
        assert calls(profile) == 2 and "Linear" in profile.summary().operators["type"].to_pylist()
        model(x), model[0](x)
    with optap.profile() as profile:
        model[0](x)
    assert calls(profile) == 1
    assert optap.Tap.bus_of(model) is None
    """
    run(tmp_path, program)


def test_under_optap_run_both_record_and_the_run_goes_on(tmp_path):
    program = """
    from ai_edge_litert.interpreter import Interpreter
    from runtime import sample
    with optap.profile() as profile:
        model = Interpreter(str(sample.MODEL))
        model.allocate_tensors(), model.invoke()
    model.invoke()
    assert calls(profile) == 1
    """
    run(tmp_path, program, before=["-m", "optap", "run", "--out", "log", "--", sys.executable])
    assert read_calls(tmp_path / "log").num_rows == 2
