"""`import optap`, and the ways to start the command."""

import subprocess
import sys
from importlib import metadata

import pytest

import instrument
import optap
import runtime
import sinks
from tests.conftest import ROOT

HEAVY = {"ai_edge_litert", "onnxruntime", "pyarrow"}


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import optap; hasattr(optap, '__wrapped__')", {"instrument", "sinks", "runtime", "numpy"}),
        ("from optap import __version__", {"instrument", "sinks", "runtime", "numpy"}),
        ("from optap import Bus", {"sinks", "runtime"}),
        ("from optap import read_ranges", {"runtime"}),
        ("import optap; optap.Session, dir(optap)", set()),
        ("import runtime.cli", {"optap"}),
    ],
)
def test_a_name_loads_only_what_it_needs(code, unloaded):
    result = python("-c", f"{code}; import sys; print(*sys.modules)")
    assert result.returncode == 0, result.stderr
    assert not (HEAVY | unloaded) & set(result.stdout.split())


def test_it_has_every_exported_name_and_no_other():
    exports = [(name, getattr(p, name)) for p in (instrument, sinks, runtime) for name in p.__all__]
    exports.append(("listen", optap.listen))
    starred = {}
    exec("from optap import *", starred)
    assert all(starred[name] is getattr(optap, name) is value for name, value in exports)
    assert set(starred) - {"__builtins__"} == set(dir(optap)) - {"__version__"} == set(dict(exports))
    with pytest.raises(AttributeError, match="'optap' has no attribute 'Sesion'"):
        _ = optap.Sesion


def test_a_type_checker_knows_the_names(tmp_path):
    pytest.importorskip("mypy")
    code = "import optap\noptap.Bus, optap.ArrowSink, optap.Session, optap.__version__\noptap.Sesion"
    said = python(
        "-m", "mypy", "--config-file=", "--follow-imports=silent", "--ignore-missing-imports", "-c", code
    ).stdout
    (error,) = (line for line in said.splitlines() if "error:" in line)
    assert 'no attribute "Sesion"' in error


def test_the_version_of_a_checkout_that_is_not_installed(monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    assert "unknown" in optap.__version__


@pytest.mark.parametrize(
    "start",
    [
        ("-m", "optap"),
        ("-m", "runtime.cli"),
        ("-c", "from optap.cli import main; main()"),
        ("-c", "from runtime.cli import main; main()"),
    ],
)
def test_every_way_to_start_the_command(start):
    result = python(*start, "--version")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"optap {optap.__version__}\n", "")
    result = python(*start, "inspect", "absent.tflite")
    assert (result.returncode, result.stderr) == (2, "optap: absent.tflite: No such file or directory\n")
