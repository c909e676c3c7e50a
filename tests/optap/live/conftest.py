import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import optap
from runtime import sample
from tests.conftest import ROOT

PROGRAMS = Path(__file__).with_name("programs")
LIBRARIES = {"litert": "ai_edge_litert", "onnxruntime": "onnxruntime", "torch": "torch"}


def requests_of(log):
    return sorted(optap.read_requests(log).to_pylist(), key=lambda row: row["start_ns"])


def same_output(processes):
    plain, *others = (process.communicate(timeout=240) for process in processes)
    assert others == [plain] * len(others)
    assert len({process.returncode for process in processes}) == 1
    return plain


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python in a folder with models. With `options`, a list, it does so under `optap run`."""
    processes = []

    def start(*arguments, engine="litert", options=None, folder=tmp_path, summary=False):
        if not find_spec(LIBRARIES[engine]):
            pytest.skip(f"needs {engine}")
        folder.mkdir(exist_ok=True)
        shutil.copy(sample.MODEL, folder / "model.tflite")
        if engine == "onnxruntime":
            from tests.runtime.engines.onnxruntime.common import dense

            (folder / "model.onnx").write_bytes(dense().SerializeToString())
        front = [] if options is None else [sys.executable, "-m", "optap", "run", *options, "--"]
        if not summary:  # the program then takes itself for a child process
            front += ["env", "OPTAP_RUN_PID=1"]
        process = subprocess.Popen(
            [*front, sys.executable, "-u", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{PROGRAMS}", "OMP_NUM_THREADS": "1"},
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        processes.append(process)
        return process

    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short, which pytest's are not
        monkeypatch.setenv("OPTAP_CONTROL_DIR", sockets)
        yield start
        for process in processes:
            with process:
                process.kill()
