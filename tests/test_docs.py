"""The manual's code runs, its links lead somewhere, and its site is built strictly."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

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


def run(command, folder, status=0):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(folder), "COLUMNS": "100"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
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


def test_the_tutorial_can_be_followed(tmp_path):
    names = re.findall(r"Save\sthis\sas\s`(.+?)`", TUTORIAL.read_text(encoding="utf-8"))
    for name, code in zip(names, blocks(TUTORIAL, "python"), strict=True):
        (tmp_path / name).write_text(code, encoding="utf-8")
    install, *steps = blocks(TUTORIAL, "sh")
    assert "pip install" in install

    printed = {}
    for line in "".join(steps).splitlines():
        words = line.replace("optap ", "python -m optap ", 1).split()
        printed[line] = run([sys.executable if word == "python" else word for word in words], tmp_path)

    plain, observed = (text for line, text in printed.items() if line.endswith("python app.py"))
    assert re.search(r"\d+\.\d% right", plain)[0] in observed
    for explained in "CONV_2D", "Models", "bserving", "unattributed", "cold":
        assert explained in observed
    assert all((tmp_path / name).stat().st_size for name in ("report.html", "trace.json", "int8.tflite"))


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
