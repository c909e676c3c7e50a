"""The import rule, and the wheel."""

import ast
import os
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT


def imported_packages(package):
    names = set()
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names - {package}


def test_imports_run_one_way():
    assert imported_packages("instrument") <= {"blinker", "numpy"}
    assert not imported_packages("sinks") & {"runtime", "ai_edge_litert", "onnxruntime"}


@pytest.mark.parametrize("package", ["instrument", "sinks", "runtime", "runtime.cli"])
def test_importing_loads_no_heavy_library(package):
    code = f"import sys, {package}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"ai_edge_litert", "onnxruntime", "pyarrow"} & set(loaded)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = "import runtime.cli; print(runtime.cli.__file__); runtime.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "demo", "--out", "demo"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))


def test_writing_a_log_leaves_pandas_unloaded(tmp_path):
    code = """
import sys, instrument, sinks, tests.recorder
with sinks.ArrowSink(sys.argv[1]) as log, instrument.Bus().attach(instrument.TracingObserver(log)) as tap:
    tests.recorder.serve(tap.bus)
print(log.statistics().written, "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True) == "1 False\n"
