"""Ordinary programs print the same alone, under an idle `optap run`, and under one that records every run."""

from importlib.util import find_spec

import pytest

from sinks import summarize
from tests.optap.live.conftest import PROGRAMS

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
