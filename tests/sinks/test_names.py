"""Whatever users call their models, operators and scopes stays text in every output."""

import csv
import json

import pytest

from instrument import Bus, OperatorInfo, Source, TracingObserver
from sinks import ArrowSink, export, report
from tests.recorder import OPERATOR

NAME = '[/b]<img src=x>",\x1b[2J\n:smile:名'


def record(folder, name, slow_us=10):
    """With `name` in every place that takes text."""
    bus = Bus(strict=True)
    bus.source = Source("source", name, bus.source.pid, bus.source.wall_ns, bus.source.clock_ns)
    model, info = bus.describe_model(name, name, {name: name}), OperatorInfo(name, name, name)
    with ArrowSink(folder) as log, bus.attach(TracingObserver(log)):
        for _ in range(25):
            with bus.run(model), bus.scope(name):
                bus.add_event(name, OPERATOR, slow_us, 0, 0, info)
    return folder


@pytest.mark.parametrize(("encoding", "last"), [("utf-8", "名"), ("ascii", "\\u540d")])
def test_in_the_terminal(tmp_path, optap, encoding, last):
    before, after = record(tmp_path / "a", NAME), record(tmp_path / "b", NAME, 100)
    env = {"PYTHONIOENCODING": encoding}
    for result in (
        optap("summary", before, "--by", "host", "--slowest", 1, env=env),
        optap("diff", before, after, status=1, env=env),
        optap("summary", before, "--model", "other", status=2, env=env),
    ):
        text = result.stdout + result.stderr
        assert '[/b]<img src=x>",\\x1b[2J' in text and f":smile:{last}" in text
        assert "\x1b" not in text


def test_in_the_page(tmp_path):
    pytest.importorskip("jinja2")
    report([record(tmp_path / "a", NAME), record(tmp_path / "<img b", NAME, 100)], tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "&lt;img" in page and "<img" not in page and "\x1b" not in page


def test_in_the_trace(tmp_path):
    export(record(tmp_path / "log", NAME), tmp_path / "t.json")
    entries = json.loads((tmp_path / "t.json").read_text())
    assert {entry["name"] for entry in entries if entry["ph"] == "X"} == {NAME, "invoke"}


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", "\r", " ="])
def test_in_the_spreadsheet(tmp_path, start):
    export(record(tmp_path / "log", start + NAME), tmp_path / "e.csv")
    with (tmp_path / "e.csv").open(newline="", encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    texts = {row[column] for column in ("tag", "backend", "phase", "host", "model_name", "name")}
    assert texts == {f"'{start}{NAME}"}
