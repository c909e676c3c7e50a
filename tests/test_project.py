"""The import rule, and the wheel."""

import ast
import importlib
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


PUBLIC = {
    "instrument": """Budget BufferedProfiler Bus Elapsed Event EventType Every FlightRecorder Interval
        MinMaxRecorder NonFiniteWatch Observer OperatorInfo OptapError Probability ProfileObserver Run Runs
        Sampler ScopedDelegateOperatorProfile ScopedOperatorProfile ScopedProfile
        ScopedRuntimeInstrumentationProfile Status Subscription TracingObserver
        add_runtime_instrumentation_event""",
    "instrument.counters": """BackendProfilingContext BuiltinCounter Counter CounterClass CounterDirectory
        CounterRegistrar CounterService Interpolation""",
    "sinks": """ArrowSink ChromeTraceSink ExecTimeSink MinMaxSink ReplaySink Selection diff export
        read_counters read_event_batches read_events read_ranges report summarize""",
    "runtime": """Backend BackendRegistry Config FunctionSequence Kernel PrepareConfig RunConfig Session
        calibrate""",
    "runtime.quantization": """OnDeviceQuantization QuantizationError Report State quantize
        quantize_on_device verify""",
    "runtime.training": "Trainer",
}


@pytest.mark.parametrize("package", PUBLIC)
def test_the_public_names(package):
    """A name that is released stays for good, so adding one is a decision."""
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    assert all(callable(getattr(module, name)) for name in module.__all__)
