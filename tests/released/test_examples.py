"""Programs that follow the manual of the last release keep working.

examples/ holds the Python examples of that manual, a file for each page. Never edit them.
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import optap
from tests.conftest import ROOT

EXAMPLES = sorted((Path(__file__).parent / "examples").glob("*.txt"))
NAMES_SHOWN = """ArrowSink Backend BackendRegistry BufferedProfiler Bus Config EngineRegistry EventType
    Every Function Kernel MinMaxRecorder MinMaxSink NonFiniteWatch Observer OpenTelemetrySink PrometheusSink
    Publisher RangeWatch Region ReplaySink Runs Selection Session Step Steps TelemetrySource TracingObserver
    annotate calibrate call_after_fork compare diff export listen read_counters read_ranges report summarize
    tap"""

# Runs each page as a script, in an empty folder of its own, and writes down how it failed.
RUNNER = """
import json, os, pathlib, runpy, sys, traceback
folder, failures = pathlib.Path.cwd(), {}
for page in map(pathlib.Path, sys.argv[1:]):
    (folder / page.stem).mkdir()
    os.chdir(folder / page.stem)
    try:
        runpy.run_path(str(page), run_name="__main__")
        failures[page.stem] = None
    except Exception:
        failures[page.stem] = traceback.format_exc()
(folder / "failures.json").write_text(json.dumps(failures))
"""


def process_of(example):
    """Pages share a process, but for those that need PyTorch, and the one that would tap all the others."""
    text = example.read_text(encoding="utf-8")
    return "torch" if "torch" in text else "listening" if "optap.listen" in text else "shared"


@pytest.fixture(scope="module")
def failures_in(tmp_path_factory):
    @cache
    def run(process):
        folder = tmp_path_factory.mktemp(process)
        pages = [example for example in EXAMPLES if process_of(example) == process]
        result = subprocess.run(
            [sys.executable, "-c", RUNNER, *pages],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return json.loads((folder / "failures.json").read_text())

    return run


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: f"{process_of(path)}-{path.stem}")
def test_a_released_example_runs_unchanged(example, failures_in):
    if process_of(example) == "torch" and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    failure = failures_in(process_of(example))[example.stem]
    assert failure is None, failure


def test_the_names_that_the_released_manual_shows_are_there():
    assert [name for name in NAMES_SHOWN.split() if not hasattr(optap, name)] == []
