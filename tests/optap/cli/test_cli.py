"""The command line, end to end."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from instrument import BufferedProfiler
from optap.cli import profile
from optap.cli.models import random_inputs
from runtime import Session, sample
from runtime.model.builder import SubgraphBuilder
from sinks import read_events
from tests import models
from tests.conftest import ROOT


def test_profile_then_summary_then_export(optap, tmp_path):
    assert "CONV_2D" in optap("profile", sample.MODEL, "--runs", 25, "--out", "log").stdout
    summary = json.loads(optap("summary", "log", "--json").stdout)
    assert summary["runs"] == 25
    assert [(o["index"], o["count"]) for o in summary["operators"]] == [(index, 25) for index in range(6)]
    optap("export", "log", "--format", "chrome", "--out", "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert sum(event["ph"] == "X" for event in events) == read_events(tmp_path / "log").num_rows


def test_profile_finds_the_convolutions_of_resnet(optap, corpus):
    model, inputs = corpus / "models/resnet8_float.tflite", corpus / "data/cifar10_test.npz"
    optap("profile", model, "--inputs", inputs, "--runs", 20, "--out", "log")
    operators = json.loads(optap("summary", "log", "--json").stdout)["operators"]
    assert len(operators) == 16
    assert max(operators, key=lambda operator: operator["median_ns"])["type"] == "CONV_2D"


def two_inputs():
    graph = SubgraphBuilder()
    inputs = [graph.input((-1, 4), name=name) for name in ("a", "b=c:0")]
    return models.tflite(graph.build(graph.apply("ADD", inputs, (-1, 4), "AddOptions")))


def onnx_negation():
    helper = pytest.importorskip("onnx.helper")
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", "length"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "net", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def test_profile_says_when_inputs_were_random_and_which_sizes_it_guessed(optap, tmp_path):
    (tmp_path / "net").write_bytes(two_inputs())
    assert optap("profile", "net", "--runs", 1, "--shape", "b=c:0=3,4").stdout.splitlines()[-1] == (
        "Inputs were random: 'a' [3, 4] (a guess for float32 [?, 4]), 'b=c:0' [3, 4]."
        " Give real ones with --inputs, or sizes with --shape."
    )
    np.save(tmp_path / "x.npy", sample.digits()[0][:2])
    printed = optap("profile", sample.MODEL, "--runs", 1, "--inputs", "x.npy").stdout
    assert "random" not in printed and "another observer" not in printed


def test_a_bare_shape_sizes_the_lone_input():
    session = Session(models.chain("NEG", shape=(-1, -1)))
    samples, _ = random_inputs(session, None, ["1,128"])
    assert {x.shape for (x,) in samples} == {(1, 128)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "2,4"], "needs an input's name"),
        (["--shape", "z=2,4"], "no input 'z'; the model takes 'a' (float32 [?, 4])"),
        (["--shape", "a=2,5"], "does not fit input 'a', which is float32 [?, 4]"),
        (["--shape", "a=-1,4"], "whole numbers"),
        (["--shape", f"a={10**18 - 1},4"], "too large"),
        (["--shape", "a=2,4", "--shape", "b=c:0=3,4"], "refuses random inputs: 'a' [2, 4], 'b=c:0' [3, 4]"),
        (["--shape", "a=2,4", "--inputs", "x.npy"], "give only one"),
    ],
)
def test_a_bad_shape_is_explained(optap, tmp_path, arguments, cause):
    (tmp_path / "net").write_bytes(two_inputs())
    (line,) = optap("profile", "net", *arguments, status=2).stderr.splitlines()
    assert cause in line


def test_a_model_without_delegate_kernels_is_said_to_have_none(optap, tmp_path):
    (tmp_path / "net").write_bytes(onnx_negation())
    note = optap("profile", "net", "--kernels", "--runs", 5).stdout.splitlines()
    assert any(line.startswith("--kernels found none") for line in note)


@pytest.mark.parametrize(("model", "name"), [(onnx_negation, "net.tflite"), (two_inputs, "net.onnx")])
def test_the_content_tells_the_format(optap, tmp_path, model, name):
    (tmp_path / name).write_bytes(model())
    assert "Run order" in optap("profile", name, "--runs", 1).stdout


def test_a_long_profile_starts_observing_soon():
    tracer, x = BufferedProfiler(), models.noise(1, 4)

    def samples():
        yield from itertools.repeat([x], 100)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        profile._record(Session(models.chain("NEG")), None, samples(), 10**9, tracer)
    assert tracer.events


def test_inspect_shows_a_model_that_cannot_run_and_then_fails(optap, tmp_path):
    (tmp_path / "net").write_bytes(models.custom())
    result = optap("inspect", "net", status=2)
    rows = [line.split() for line in result.stdout.splitlines()]
    operators = [(row[1], "UNSUPPORTED" in row) for row in rows if row and row[0].isdecimal()]
    assert operators == [("NEG", False), ("Triple", True), ("ABS", False)]
    assert {"input", "output"} <= {row[0] for row in rows if row}
    assert "Triple" in result.stderr


def test_version_and_help(optap):
    assert re.fullmatch(r"optap \d+\.\d+\S*\n", optap("--version").stdout)
    commands = optap("--help", env={"COLUMNS": "80"}).stdout.partition("Commands:")[2]
    assert "..." not in commands and "and measure the gain." in " ".join(commands.split())
    assert "onnx" not in optap("train", "--help").stdout


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("module", ["logging", "typer", "instrument", "runtime"])
def test_ctrl_c_while_the_commands_are_imported_is_quiet(module):
    result = python(f"""
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(2))
from optap.cli import main
main()
""")
    assert (result.returncode, result.stderr) == (130, "")


def test_listing_the_commands_loads_no_heavy_library():
    loaded = python("import sys, optap.cli.app as a; a.build_app(); print(*sys.modules)").stdout.split()
    assert "typer" in loaded and not {"ai_edge_litert", "onnxruntime", "pyarrow"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["profile", "absent.tflite"], "absent.tflite: No such file"),
        (["profile", "x.npy"], "cannot open x.npy"),
        (["profile", "custom.tflite"], "custom operator Triple"),
        (["profile", "random.tflite", "--timing", "stepwise"], "RANDOM_UNIFORM"),
        (["profile", sample.MODEL, "--inputs", "x.npy"], "input 'image' is float32"),
        (["summary", "absent"], "absent"),
    ],
)
def test_a_users_error_is_one_line(optap, tmp_path, arguments, cause):
    np.save(tmp_path / "x.npy", np.zeros(3))
    (tmp_path / "custom.tflite").write_bytes(models.custom())
    (tmp_path / "random.tflite").write_bytes(models.random_generator())
    (line,) = optap(*arguments, status=2).stderr.splitlines()
    assert cause in line
