"""A command's streams hold its result and real errors, and nothing else."""

import json
import os
import resource
import subprocess
import sys

import pytest

from instrument import Bus, TracingObserver
from sinks import ArrowSink
from tests.conftest import ROOT
from tests.recorder import serve

NOISY_COMMAND = r"""
import os, sys
from optap.cli.app import without_engine_logs

def command():
    print("INFO: ours", file=sys.stderr)
    os.write(2, b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n")
    os.write(2, b"\x1b[0;93m2026-01-01 10:00:00.123456789 [W:onnxruntime:Default, a.cc:1 f] no GPU\x1b[m\n")
    os.write(2, b"ERROR: the last words")
    os._exit(3)

without_engine_logs(command)()
"""


def test_only_chatter_is_dropped_even_if_the_process_dies():
    result = subprocess.run([sys.executable, "-c", NOISY_COMMAND], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (3, "INFO: ours\nERROR: the last words")


@pytest.fixture
def log(tmp_path):
    bus = Bus()
    with ArrowSink(tmp_path / "log") as sink, bus.attach(TracingObserver(sink)):
        serve(bus)
    return tmp_path / "log"


def test_a_piped_export_is_only_the_export(optap, log):
    result = optap("export", log, "--format", "chrome", "--out", "/dev/stdout")
    assert json.loads(result.stdout)
    assert result.stderr.startswith("Wrote")


def test_a_folder_name_that_is_not_utf8_is_refused_in_a_line(optap, log):
    renamed = log.rename(log.with_name(os.fsdecode(b"l\xf6g")))
    (line,) = optap("summary", renamed, status=2).stderr.splitlines()
    assert "not UTF-8; rename it" in line


def test_a_file_larger_than_memory_is_refused_in_a_line(tmp_path):
    with (tmp_path / "huge.tflite").open("wb") as file:
        file.truncate(64 << 30)  # it takes no room
    result = subprocess.run(
        [sys.executable, "-m", "optap", "inspect", tmp_path / "huge.tflite"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (32 << 30,) * 2),
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "68,719,476,736 bytes do not fit in memory" in line) == (2, True)
