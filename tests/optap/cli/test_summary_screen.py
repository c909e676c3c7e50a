"""What a summary looks like in a terminal of any width."""

import io
import re

import pytest
from rich.console import Console

from instrument import Bus, OperatorInfo, TracingObserver
from optap.cli.tables import print_summary
from sinks import ArrowSink, summarize
from sinks.analysis.wording import shortened
from tests.recorder import OPERATOR

NAMES = [
    f"model/encoder/layer.{layer}/attention/{part}/a_long_ending_that_all_of_them_have/MatMul"
    for layer in range(40)
    for part in ("query", "key", "value")
]


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    folder, bus = tmp_path_factory.mktemp("log"), Bus()
    model = bus.describe_model("net", "abc")
    with ArrowSink(folder) as log, bus.attach(TracingObserver(log)):
        for _ in range(25):
            with bus.run(model) as frame:
                frame.innermost.start_ns -= 200 * 10**9
                for at, name in enumerate(NAMES):
                    bus.add_event(f"TYPE{at % 9}", OPERATOR, 1_234_567 + at, at, 0, OperatorInfo(name))
    return summarize(folder)


def shown(summary, width, **options):
    console = Console(file=io.StringIO(), width=width, force_terminal=True, color_system=None)
    print_summary(summary, console, **options)
    return console.file.getvalue()


def test_the_default_fits_one_screen_with_findings_first(summary):
    lines = shown(summary, 80).splitlines()
    assert len(lines) <= 30 and lines[0] == summary.findings[0]
    assert shown(summary, 200, show_all=True).count("1,234,") > len(NAMES)
    assert "encoder" in shown(summary, 80, by_layer=True).partition("Layers")[2]


@pytest.mark.parametrize("width", [24, 40, 60, 80, 100, 140])
def test_no_number_is_cut(summary, width):
    text = shown(summary, width)
    assert max(map(len, text.splitlines())) <= width
    whole = set(re.findall(r"\d[\d,]*\.\d+%?", shown(summary, 1000)))
    numbers = set(re.findall(r"\d[\d,]*\.\d+%?", text))
    assert "1,234,686.0" in numbers and numbers <= whole


@pytest.mark.parametrize("width", [24, 32, 50])
def test_shortened_names_stay_apart(width):
    short = shortened(NAMES, width)
    assert len(set(short.values())) == len(NAMES) and max(map(len, short.values())) <= width
    assert "39/" in short[NAMES[-1]] and short[NAMES[-1]].endswith("MatMul")
