"""Installs optap with a compiler and without one, and checks how each install times a model.

Each goes into a scratch environment that borrows its dependencies from the one that runs this script.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import pyarrow.dataset

ROOT = Path(__file__).resolve().parent.parent
CLOCKS = {
    source.relative_to(ROOT).with_name("libclock.so").as_posix() for source in ROOT.glob("runtime/**/clock.c")
}
MESSAGE = "stepwise: optap was installed without a C compiler"


def run(*command: str | Path, folder: Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def install(folder: Path, **variables: str) -> Path:
    """Build a wheel, install it in a new environment in `folder`, and return the wheel."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, folder=ROOT, **variables)
    (wheel,) = folder.glob("*.whl")
    venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, folder=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return wheel


def check(folder: Path, *, has_compiler: bool) -> None:
    wheel = install(folder) if has_compiler else install(folder, CC="false")
    with zipfile.ZipFile(wheel) as archive:
        built = {name for name in archive.namelist() if name.endswith(".so")}
    assert built == (CLOCKS if has_compiler else set()), f"{built} in {wheel.name}"
    assert wheel.name.endswith("-any.whl") != has_compiler, wheel.name
    model = ROOT / "runtime/sample/digits.tflite"
    output = run(folder / "bin/optap", "profile", model, "--runs", "10", "--out", "log", folder=folder)
    assert output.count(MESSAGE) == (0 if has_compiler else 1), output
    events = pyarrow.dataset.dataset(folder / "log/events", format="arrow").to_table().to_pylist()
    plans = {event["plan"] for event in events if event["tag"] == "CONV_2D"}
    assert plans == {"timed" if has_compiler else "stepwise"}, plans
    print(f"{wheel.name} times operators with the {plans.pop()} plan")


if __name__ == "__main__":
    for has_compiler in (True, False):
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch), has_compiler=has_compiler)
