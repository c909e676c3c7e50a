import gc
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from tests.command import run_forked

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def pytest_collection_finish():
    """A full collection of all that the tests import takes a second, and would stall timed threads."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """`make test-torch` picks tests by name, so one that needs PyTorch and hides it would never run."""
    report = yield
    if report.skipped and "torch" in str(report.longrepr[-1]).lower() and "torch" not in item.nodeid.lower():
        report.outcome, report.longrepr = "failed", "it needs PyTorch, so put 'torch' in its name"
    return report


@pytest.fixture(autouse=True)
def no_agent_in_this_process():
    """The agent taps every later model for good, which would spoil other tests."""
    yield
    if hooks := sys.modules.get("optap.live.hooks"):
        assert not hooks.hooks()._is_patched, "run this in a process of its own"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def corpus():
    if not (SHARED / "corpus").is_dir():
        pytest.skip("needs the public models in ../shared/corpus")
    return SHARED / "corpus"


@pytest.fixture
def optap(tmp_path):
    """Runs the command in a process of its own, in the test's folder, and checks its exit status."""

    def run(*arguments, status=0, env=None):
        arguments = list(map(str, arguments))
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "120", **(env or {})}
        if env is None:
            result = run_forked(arguments, tmp_path, environment)
        else:  # Python reads some variables only as it starts
            command = [sys.executable, "-m", "optap", *arguments]
            result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Compiles a C file into a shared library, and gives its path."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def compile(source):
        library = tmp_path_factory.mktemp("native") / f"lib{source.stem}.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return library

    return compile


@pytest.fixture
def perfetto(shared):
    """Loads a trace in Perfetto's importer. By default it gives the slice count and the import errors."""
    if not (shutil.which("node") and find_spec("perfetto") and find_spec("viztracer")):
        pytest.skip("Perfetto's importer needs node, perfetto and viztracer")

    def query(trace, *statements):
        command = [sys.executable, shared / "tools/perfetto_query.py", trace, *statements]
        return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]

    return query
