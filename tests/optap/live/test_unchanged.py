"""Ordinary programs print the same alone, under an idle `optap run`, and under one that records every run."""

from collections import Counter
from importlib.util import find_spec

import pytest

import optap
from sinks import summarize
from tests.optap.live.conftest import PROGRAMS, requests_of, same_output

WAYS = {"alone": None, "idle": [], "recording": ["--out", "log", "--every", "1"]}


@pytest.mark.parametrize(
    ("program", "engine", "last_word"),
    [
        ("ordinary.py", "litert", "at exit"),
        ("ordinary.py", "onnxruntime", "at exit"),
        pytest.param(
            "torch_idioms.py",
            "torch",
            "random",
            marks=pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
        ),
    ],
)
def test_a_program_prints_the_same_and_ends_the_same(start, tmp_path, program, engine, last_word):
    processes = [
        start(PROGRAMS / program, engine, engine=engine, options=options, folder=tmp_path / way)
        for way, options in WAYS.items()
    ]
    (out, err), *observed = (process.communicate(timeout=240) for process in processes)
    assert out.splitlines()[-1].startswith(last_word), err
    for other_out, other_err in observed:
        assert other_err == err
        assert other_out == out
    assert [process.returncode for process in processes] == [7] * len(WAYS)
    assert summarize(tmp_path / "recording/log").runs > 10


def test_each_framework_and_server_answers_the_same_and_gives_each_request_once(start, tmp_path):
    for library in "django", "fastapi", "flask", "httpx", "hypercorn", "waitress":
        if not find_spec(library):
            pytest.skip(f"needs {library}")
    program = PROGRAMS / "websites.py"
    processes = [start(program, options=options, folder=tmp_path / way) for way, options in WAYS.items()]
    out, err = same_output(processes)
    first, *ways, last = out.splitlines()
    assert first == "early 404 False" and last.startswith("end open"), err

    early, *rows, later = requests_of(tmp_path / "recording/log")
    assert (early["name"], early["calls"], len(rows)) == ("GET", 0, 4 * len(ways))
    templates = {"fastapi": "{id}", "starlette": "{id}", "flask": "<id>", "django": "<id>"}
    for index, way in enumerate(ways):
        own, template = rows[4 * index : 4 * index + 4], templates.get(way.split()[0])
        routes = [f" /shop/items/{template}", " /stream", " /broken"] if template else [""] * 3
        names = [*map("".join, zip(["GET", "GET", "POST"], routes, strict=True)), "HTTP"]
        found = [(row["name"], row["calls"], row["status"], row["outer"]) for row in own]
        assert found == list(zip(names, [2, 1, 0, 0], [0, 0, 1, 0], [None] * 4, strict=True)), way
        assert own[1]["duration_ns"] > 20e6, way

    calls = sorted(optap.read_calls(tmp_path / "recording/log").to_pylist(), key=lambda row: row["start_ns"])
    *inside, background = calls
    assert Counter(call["request"] for call in inside) == {
        row["request"]: row["calls"] for row in [*rows, later] if row["calls"]
    }
    assert background["request"] is None
    assert later["start_ns"] + later["duration_ns"] < background["start_ns"]
