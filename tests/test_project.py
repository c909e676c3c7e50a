"""The wheel, and what stays unloaded."""

import json
import os
import re
import subprocess
import sys
import zipfile

from tests.conftest import ROOT


def test_the_wheel_tells_the_demos_story_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = "import optap.cli; print(optap.cli.__file__); optap.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "demo", "--out", "demo"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    _, seen, cause, cure, gain = re.split(r"^\d\. ", result.stdout, flags=re.MULTILINE)
    assert "CONV_2D" in seen and "(delegate)" in cause and "app.py:" in cause and "(delegate)" not in cure
    assert "times as fast" in gain and float(re.search(r"at most (\S+)", gain)[1]) < 1e-3
    assert json.loads((tmp_path / "demo/trace.json").read_text())


def test_writing_a_log_leaves_pandas_unloaded(tmp_path):
    code = """
import sys, instrument, sinks, tests.recorder
with sinks.ArrowSink(sys.argv[1]) as log, instrument.Bus().attach(instrument.TracingObserver(log)) as tap:
    tests.recorder.serve(tap.bus)
print(log.statistics().written, "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True) == "1 False\n"
