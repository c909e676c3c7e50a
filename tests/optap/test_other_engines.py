"""What an install brings, and that the user of one engine meets no other."""

import os
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest

from runtime import ModelError, libraries
from runtime.quantization.sandbox import python_environment
from tests.conftest import ROOT

SWITCH = "ORT_DISABLE_TELEMETRY"
PROGRAMS = {
    "torch": """
import optap, torch
model = torch.nn.Linear(2, 2).eval()
call = lambda: model(torch.ones(1, 2))
""",
    "onnxruntime": """
import numpy, onnx, onnxruntime, optap
text = '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
onnx.save(onnx.parser.parse_model(text), "m.onnx")
model, x = onnxruntime.InferenceSession("m.onnx"), numpy.ones(2, "f")
call = lambda: model.run(None, {"x": x})
with optap.Session("m.onnx") as session:
    session.run(x)
""",
}
CALLS = """
for _ in range(5):
    call()
with optap.tap(model) as tapped:
    heard = tapped.attach(optap.BufferedProfiler())
    call()
assert heard.error is None
"""
READING = """
from optap.cli.app import build_app
for line in "summary log", "report log --out page.html", "diff log log":
    build_app()(line.split(), standalone_mode=False)
"""


@pytest.mark.parametrize("engine", PROGRAMS)
def test_the_other_engines_are_never_imported(tmp_path, engine):
    pytest.importorskip(engine)
    for other in {"ai_edge_litert", "onnxruntime"} - {engine}:
        (tmp_path / f"{other}.py").write_text("open('imported', 'w').close(); raise OSError('broken')")
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    observed = "-m", "optap", "run", "--out", "log", "--every", "1", "--", sys.executable
    for arguments in (*observed, "-c", PROGRAMS[engine] + CALLS), ("-c", READING):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 and "broken" not in result.stderr, result.stderr
    operator = "Linear" if engine == "torch" else "Relu"
    assert operator in result.stdout and operator in (tmp_path / "page.html").read_text()
    assert not (tmp_path / "imported").exists()


def test_only_the_onnx_extra_brings_onnxruntime():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]

    def brings_it(requirements):
        own = [each[6:-1].split(",") for each in requirements if each.startswith("optap[")]
        is_named = any(each.startswith("onnxruntime") for each in requirements)
        return is_named or any(brings_it(extras[name]) for names in own for name in names)

    assert not brings_it(project["dependencies"])
    assert {name for name in extras if brings_it(extras[name])} == {"onnx", "dev"}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Give a function that puts a module with this code in the place of onnxruntime."""

    def write(code):
        (tmp_path / "onnxruntime.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "onnxruntime", None)  # so that the stand-in is taken out again
        del sys.modules["onnxruntime"]

    return write


@pytest.mark.parametrize(
    ("missing", "require", "packages"),
    [
        ("onnx onnxruntime", libraries.require_onnx, "onnx onnxruntime"),
        ("onnx", libraries.require_onnx, "onnx"),
        ("onnxruntime", libraries.require_onnxruntime, "onnxruntime"),
        ("ai_edge_litert ai_edge_litert.x", lambda: libraries.require_litert("x"), "ai-edge-litert"),
    ],
)
def test_only_what_is_missing_is_named(monkeypatch, missing, require, packages):
    for name in "onnx", "onnxruntime":
        monkeypatch.setitem(sys.modules, name, SimpleNamespace())
    for name in missing.split():
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModelError, match=f": pip install {packages}$"):
        require()


def test_a_broken_build_is_not_to_be_overwritten(stand_in):
    stand_in("raise ImportError('libcudnn.so:\\nno such file')")
    with pytest.raises(ModelError, match=r"^onnxruntime is installed, but .*: libcudnn.so: no such file$"):
        libraries.require_onnxruntime()


@pytest.mark.parametrize(("chosen", "seen"), [(None, "1"), ("0", "0"), ("1", "1")])
def test_telemetry_is_off_unless_the_application_chose(stand_in, monkeypatch, chosen, seen):
    stand_in(f"import os; seen = os.environ.get({SWITCH!r})")
    monkeypatch.delenv(SWITCH)
    if chosen:
        monkeypatch.setenv(SWITCH, chosen)
    assert libraries.require_onnxruntime().seen == python_environment()[SWITCH] == seen
    assert os.environ.get(SWITCH) == chosen
