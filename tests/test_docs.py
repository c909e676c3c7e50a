"""The manual's code runs, its links lead somewhere, and its site is built strictly."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

import optap
from tests.conftest import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLE_OUTPUTS = {
    "find_nan.py": r"request_id\W+7\b.*\n.*replay\.npz",
    "own_observer.py": r"left after 50 runs\.\nCONV_2D",
    "slow_request.py": r"request_id\W+41\b.*\n.*in look_up_customer",
    "tap_onnx.py": r"MatMul .* of a run\nSoftmax ",
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def needs_torch(page):
    return any("torch" in block for block in blocks(page, "python"))


def environment(folder):
    return {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(folder),
        "COLUMNS": "100",
        "no_proxy": "127.0.0.1",
    }


def run(command, folder, status=0):
    result = subprocess.run(command, cwd=folder, env=environment(folder), capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page != TUTORIAL],
    ids=lambda page: page.name + "-torch" * needs_torch(page),
)
def test_a_pages_python_runs_in_order_in_an_empty_folder(page, tmp_path):
    if needs_torch(page) and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def as_command(line):
    words = shlex.split(re.sub(r"^optap ", "python -m optap ", line), comments=True)
    return [sys.executable if word == "python" else word for word in words]


def serve(step, folder, port):
    """Runs a step's service until its client has ended, presses Ctrl-C, and returns what both printed."""
    service, client = map(as_command, step.splitlines())
    errors = folder / "service.txt"
    with (
        errors.open("w") as stderr,
        subprocess.Popen(
            service,
            cwd=folder,
            env=environment(folder),
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"Serving\n", errors.read_text()
            answers = run(client, folder)
            # wsgiref swallows a Ctrl-C while it finishes a request. It is past that once it drops this one.
            with socket.create_connection(("127.0.0.1", port)) as empty:
                empty.shutdown(socket.SHUT_WR)
                empty.recv(1)
            os.killpg(process.pid, signal.SIGINT)
            process.wait(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return answers + errors.read_text(encoding="utf-8")


def test_the_tutorial_can_be_followed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    text = TUTORIAL.read_text(encoding="utf-8")
    for name, code in zip(re.findall(r"Save this as `(.+?)`", text), blocks(TUTORIAL, "python"), strict=True):
        (tmp_path / name).write_text(code.replace("8000", str(port)), encoding="utf-8")
    install, copy_model, record_before, record_after, questions = blocks(TUTORIAL, "sh")
    assert "pip install" in install
    run(as_command(copy_model), tmp_path)

    before = serve(record_before, tmp_path, port)
    added, below = re.search(r"Put the line `(.+?)` above `(.+?)`", text).groups()
    app = tmp_path / "app.py"
    app.write_text(app.read_text(encoding="utf-8").replace(below, f"{added}\n{below}"), encoding="utf-8")
    after = serve(record_after, tmp_path, port)
    slowest, _ = (run(as_command(line), tmp_path) for line in questions.splitlines())

    # Which advice is given, and which request is the slowest, depend on the machine's load.
    for printed in before, after:
        assert "396 of 400 right" in printed and re.search(r"^POST +400 ", printed, re.MULTILINE)
    for log, requests_that_load in ("before", 400), ("after", 1):
        assert len(optap.read_loads(tmp_path / log)["request"].unique()) == requests_that_load
    assert max(optap.read_requests(tmp_path / "after")["duration_ns"].to_pylist()) >= 100e6
    assert re.search(r"^1\. .*: POST at ", slowest, re.MULTILINE)
    assert "Slowest requests" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_prints_its_answer(example, tmp_path):
    assert re.search(EXAMPLE_OUTPUTS[example.name], run([sys.executable, example], tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []


@pytest.mark.skipif(not find_spec("mkdocs"), reason="needs mkdocs")
def test_a_site_with_the_projects_settings_is_filled_in_and_fails_on_broken_links_alone(tmp_path):
    """`make docs` builds the real site. A strict build writes its pages before it fails."""
    shutil.copytree(ROOT / "docs/hooks", tmp_path / "docs/hooks")
    settings, _ = (ROOT / "mkdocs.yml").read_text(encoding="utf-8").split("\nnav:")
    (tmp_path / "mkdocs.yml").write_text(
        settings.replace("paths: [.]", f"paths: ['{ROOT}']"), encoding="utf-8"
    )
    (tmp_path / "NOTES.md").write_text("[back](docs/index.md#optap-run), [on](app.py)")
    (tmp_path / "app.py").write_text("planted_name = 1")
    links = "[notes](../NOTES.md), [a](lost.md), [b](../lost.py), [c](#lost)"
    (tmp_path / "docs/index.md").write_text(f"{links}\n\n<!-- commands -->\n\n<!-- api: runtime tap -->\n")

    printed = run([sys.executable, "-m", "mkdocs", "build", "--strict"], tmp_path, status=1)

    assert re.findall(r"WARNING.*? link '(.*?)'", printed) == ["lost.md", "../lost.py", "#lost"]
    page = (tmp_path / "site/index.html").read_text(encoding="utf-8")
    assert "--prometheus" in page and "--max-slowdown" in page
    assert "doc-function" in page and "doc-module" not in page
    assert not re.search(r'<(script|link|img)[^>]*="(https?:)?//', page)
    assert "planted_name" in (tmp_path / "site/repository/app.py.html").read_text(encoding="utf-8")
