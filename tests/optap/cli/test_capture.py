"""What `optap tune -- COMMAND` takes from a program, and what it leaves behind."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import psutil
import pytest

from optap import UsageError
from optap.cli.capture import captured
from runtime.sample import MODEL
from runtime.tuning import capture
from tests.conftest import ROOT

PROGRAM = """
import os, sys
import numpy as np, onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter, OpResolverType

options = ort.SessionOptions()
options.intra_op_num_threads = 1
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session, buffer = ort.InferenceSession("linked.onnx", options), np.zeros((4, 2), "f4").T
os.remove("weights.bin")
try:
    session.run(None, {"x": np.zeros((2, 5), "f4")})
except Exception:
    pass
for number in range(2000):
    buffer[:] = number
    session.run(None, {"x": buffer})
if child := os.fork():
    os.waitpid(child, 0)
    print("the program's own output")
    sys.exit()
content = open(sys.argv[1], "rb").read()
for number in range(6):
    interpreter = Interpreter(None, content, None, 1, OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()
    interpreter.set_tensor(detail["index"], np.full(detail["shape"], number, detail["dtype"]))
    interpreter.invoke()
os._exit(0)
"""

SERVER = """
import os, signal, sys
import numpy as np, onnxruntime as ort
ort.InferenceSession("linked.onnx").run(None, {"x": np.ones((2, 4), "f4")})
print(os.getpid(), flush=True)
signal.pause()
"""


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """A model with external data, in the current folder."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(3 * np.eye(4, dtype="f4"), "w"))
    path = tmp_path / "linked.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return path


def test_models_settings_and_inputs_are_taken_as_the_program_used_them(linked, capfd):
    program = linked.with_name("program.py")
    program.write_text(PROGRAM)
    with captured([sys.executable, str(program), str(MODEL)]) as ((session, interpreter), notes):
        assert (session.name, session.path, session.place) == ("linked", str(linked), f"{program}:10")
        assert session.calls == 2001 and session.axis_orders == {"x": (1, 0)}
        assert session.settings["threads"] == 1 and session.settings["optimization"] == "ORT_DISABLE_ALL"
        assert session.settings["entries"] == {"session.intra_op.allow_spinning": "0"}
        assert {sample["x"].shape for sample in session.samples} == {(2, 4)}  # and not the one that failed
        numbers = [sample["x"][0, 0] for sample in session.samples]
        assert capture.MAX_SAMPLES - 1 <= len(set(numbers)) <= capture.MAX_SAMPLES
        assert numbers == sorted(numbers) and numbers[0] < 500 and numbers[-1] > 1500
        assert session.runner(session).run(session.samples[-1])[0][0, 0] == 3 * numbers[-1]

        assert interpreter.model.read_bytes() == MODEL.read_bytes() and interpreter.calls == 6
        assert (interpreter.settings["threads"], interpreter.settings["resolver"]) == (1, "BUILTIN_REF")
        assert [x.flat[0] for sample in interpreter.samples for x in sample.values()] == list(range(6))
        assert len(notes) == 1 and "loaded 6 times" in notes[0]

        folder = session.model.parents[2]
        assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.rglob("*"))} == {0o600, 0o700}
    assert not folder.exists()
    assert "own output" not in capfd.readouterr().out


def test_large_inputs_are_kept_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "MAX_SAMPLES_BYTES", 1000)
    use = capture._Use(tmp_path)
    for size in [10] * 50 + [100] * 50:
        if (slot := use.next_slot()) is not None:
            use.keep(slot, {"x": np.zeros(size, "u1")})
    assert 0 < len(list(tmp_path.iterdir())) <= 10


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([sys.executable, "-c", "raise SystemExit(3)"], "exited with status 3"),
        ([sys.executable, "-c", "pass"], "called no model"),
        ([sys.executable, "-I", "serve.py"], "-I keeps Python"),
        (["no-such-serve.py"], "try: python no-such-serve.py"),
    ],
)
def test_a_program_that_gives_nothing_to_tune_is_refused(linked, command, cause):
    with pytest.raises(UsageError, match=cause), captured(command):
        pass


def test_sigterm_stops_the_program_and_removes_its_inputs(linked, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "optap", "tune", "--json", "--", sys.executable, "-c", SERVER]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(scratch)}, **pipes) as tuning:
        server = psutil.Process(int(next(line for line in tuning.stderr if line.strip().isdigit())))
        had_samples = any(scratch.rglob("*.sample"))
        tuning.send_signal(signal.SIGTERM)
        assert tuning.communicate()[0] == ""
    assert had_samples and tuning.returncode == 128 + signal.SIGTERM
    assert not list(scratch.glob("optap-tune-*")) and not server.is_running()


KILLED = """
import os, signal
from runtime.tuning import private_folder
with private_folder() as folder:
    (folder / "0.sample").write_text("private")
    print(folder, flush=True)
    os.killpg(0, signal.SIGKILL)
"""


def test_sigkill_leaves_no_inputs_behind(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", KILLED]
    # This returns once the process that removes the folder has closed the pipes too.
    killed = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
    assert killed.returncode == -signal.SIGKILL and killed.stdout.startswith(str(tmp_path))
    assert not list(tmp_path.glob("optap-tune-*"))
