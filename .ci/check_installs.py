"""Installs the wheel of `make wheel`, then the sdist, with no compiler, and checks how each times a model.

Each goes into a scratch environment that borrows its dependencies from the one that runs this script.
"""

import os
import shutil
import subprocess
import sys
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


def run(*command: str | Path, folder: Path) -> str:
    """Run a command in `folder`, with no compiler nor any other program on PATH, and return its output."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    environment["PATH"] = str(folder / "absent")
    result = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def wheel_from_sdist(folder: Path) -> Path:
    """Build the sdist, and from it a wheel, which must leave out the clocks of an earlier build."""
    build = sys.executable, "-m", "hatchling", "build", "-d", folder, "-t"
    run(*build, "sdist", folder=ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    shutil.unpack_archive(sdist, folder / "source")
    (source,) = (folder / "source").iterdir()
    assert not list(source.rglob("*.so")), f"{sdist.name} holds a compiled library"
    (source / ".gitignore").unlink()  # as in many an image's build context
    for clock in CLOCKS:
        (source / clock).write_text("stale")
    output = run(*build, "wheel", folder=source)
    assert output.count("optap is built without its clock") == len(CLOCKS), output
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(wheel: Path, folder: Path) -> Path:
    """Install a wheel in a new environment in `folder`, and return that environment's site-packages."""
    venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, folder=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "dependencies.pth").write_text("\n".join(borrowed))
    return packages


def check(wheel: Path, folder: Path, *, has_clocks: bool) -> None:
    assert ("-py3-none-manylinux" if has_clocks else "-py3-none-any.") in wheel.name, wheel.name
    with zipfile.ZipFile(wheel) as archive:
        built = {name for name in archive.namelist() if name.endswith(".so")}
    assert built == (CLOCKS if has_clocks else set()), f"{built} in {wheel.name}"
    packages = install(wheel, folder)
    load = "import ctypes, sys; list(map(ctypes.CDLL, sys.argv[1:]))"
    run(folder / "bin/python", "-c", load, *built, folder=packages)
    model = packages / "runtime/sample/digits.tflite"
    output = run(folder / "bin/optap", "profile", model, "--runs", "10", "--out", "log", folder=folder)
    assert output.count(MESSAGE) == (0 if has_clocks else 1), output
    events = pyarrow.dataset.dataset(folder / "log/events", format="arrow").to_table().to_pylist()
    plans = {event["plan"] for event in events if event["tag"] == "CONV_2D"}
    assert plans == {"timed" if has_clocks else "stepwise"}, plans
    print(f"{wheel.name} times operators with the {plans.pop()} plan")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        check(Path(sys.argv[1]).resolve(), Path(first), has_clocks=True)
        check(wheel_from_sdist(Path(second)), Path(second), has_clocks=False)
