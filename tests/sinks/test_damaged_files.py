"""Damaged circle, ONNX and zip files, and an interrupted command."""

import contextlib
import hashlib
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from instrument import OptapError
from runtime import Session, sample
from sinks import summarize
from tests import models
from tests.conftest import ROOT


def sessions_of(content, count):
    """Yield each mutant that opens, with its session. Some must open, and the others give an OptapError."""
    choose, opened = random.Random(0), 0
    for _ in range(count):
        mutant = bytearray(content)
        for _ in range(choose.randint(1, 4)):
            mutant[choose.randrange(len(mutant))] = choose.randrange(256)
        try:
            session = Session(mutant)
        except OptapError:
            continue
        opened += 1
        with session:
            yield bytes(mutant), session
    assert 0 < opened < count


def test_a_mutated_circle_file(corpus):
    for mutant, session in sessions_of((corpus / "models/while_000.circle").read_bytes(), 400):
        assert session.describe()[0].hash == hashlib.sha256(mutant).hexdigest()


def test_a_mutated_zip(tmp_path):
    folder = models.package(
        tmp_path / "net", models.chain("ABS"), models.chain("NEG"), config="EXECUTOR=Linear"
    )
    shutil.make_archive(tmp_path / "net", "zip", folder)
    x = models.noise(1, 4)
    for _, session in sessions_of((tmp_path / "net.zip").read_bytes(), 600):
        models.assert_identical(session.run(x), [-abs(x)])  # the archive has checksums


def test_a_mutated_onnx_file():
    parser = pytest.importorskip("onnx.parser")
    text = """<ir_version: 8, opset_import: ["": 17]> net (float[N, 2] x) => (float[N, 2] y)
        <float[2] w = {1, 2}> { a = Mul(x, w) y = Softmax <axis = 1> (a) }"""
    onnxruntime, x, answered = pytest.importorskip("onnxruntime"), models.noise(3, 2), 0
    for mutant, session in sessions_of(parser.parse_model(text).SerializeToString(), 1000):
        with contextlib.suppress(OptapError):
            outputs, stock = session.run(x), onnxruntime.InferenceSession(mutant)
            models.assert_identical(outputs, stock.run(None, {stock.get_inputs()[0].name: x}))
            answered += 1
    assert answered >= 10


def test_ctrl_c_in_a_command_leaves_a_whole_log(tmp_path):
    command = [
        sys.executable,
        "-m",
        "optap",
        "profile",
        sample.MODEL,
        "--runs",
        "200000",
        "--out",
        tmp_path,
    ]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("operators/*.arrow")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert summarize(tmp_path).runs > 0
    assert list(tmp_path.glob("events/_*")) == []
