"""`import optap`, and the ways to start the command."""

import re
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
    ],
)
def test_a_name_loads_only_what_it_needs(code, unloaded):
    result = python("-c", f"{code}; import sys; print(*sys.modules)")
    assert result.returncode == 0, result.stderr
    assert not (HEAVY | unloaded) & set(result.stdout.split())


def test_it_has_the_listed_names_and_no_plumbing():
    exports = {name: getattr(p, name) for p in (instrument, sinks, runtime) for name in p.__all__}
    exports |= {"listen": optap.listen, "profile": optap.profile, "Profile": optap.Profile}
    starred = {}
    exec("from optap import *", starred)
    assert all(starred[name] is getattr(optap, name) is exports[name] for name in optap.__all__)
    assert set(starred) - {"__builtins__"} == set(dir(optap)) - {"__version__"} == set(optap.__all__)
    for name in "Sesion", "RUN_TAG", "FloatBlock", "raise_if_interruption":
        with pytest.raises(AttributeError, match=f"'optap' has no attribute '{name}'"):
            getattr(optap, name)


def test_the_manual_explains_every_name():
    """A name counts if a hand-written page has it as code in a sentence, or uses it in an example."""
    manual = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    sentences = re.sub(r"```.*?```", "", manual, flags=re.DOTALL)
    shown = re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", sentences)))
    shown += re.findall(r"\boptap\.(\w+)", manual)
    assert sorted(set(optap.__all__) - set(shown)) == []


def test_a_type_checker_knows_the_names(tmp_path):
    pytest.importorskip("mypy")
    names = ", ".join(f"optap.{name}" for name in [*optap.__all__, "__version__"])
    code = f"import optap\n{names}\noptap.Sesion\noptap.RUN_TAG"
    options = (
        "--config-file=",
        "--follow-imports=silent",
        "--no-site-packages",
        "--ignore-missing-imports",
        "--no-implicit-reexport",
    )
    errors = [
        line for line in python("-m", "mypy", *options, "-c", code).stdout.splitlines() if "error:" in line
    ]
    assert [re.findall(r'no attribute "(\w+)"', error) for error in errors] == [["Sesion"], ["RUN_TAG"]]


def test_the_version_of_a_checkout_that_is_not_installed(monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    assert "unknown" in optap.__version__


@pytest.mark.parametrize("start", [("-m", "optap"), ("-c", "from optap.cli import main; main()")])
def test_every_way_to_start_the_command(start):
    result = python(*start, "--version")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"optap {optap.__version__}\n", "")
    result = python(*start, "inspect", "absent.tflite")
    assert (result.returncode, result.stderr) == (2, "optap: absent.tflite: No such file or directory\n")
