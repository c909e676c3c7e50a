"""The tree of layers and the operators' facts, from logs with exact times."""

import io
import json
import shutil

import pytest
from rich.console import Console

import sinks
from instrument import Bus, OperatorInfo, Publisher, Step, Steps, TracingObserver
from optap.cli.tables import print_summary
from sinks.analysis.display.breakdown import LAYER_ROWS
from sinks.layer_names import NO_LAYER, layer_of_module, layer_of_name

ENCODER = [
    (OperatorInfo(f"/net/encoder/layer.{block}/{part}/MatMul_output_0"), us)
    for block in range(3)
    for part, us in (("attention/query", 10), ("attention/key", 20), ("output/dense", 50 + block))
]


def new_publisher():
    bus = Bus()
    return Publisher(bus, bus.describe_model("net", "hash"))


def write(path, *runs, publisher=None):
    """Each run is a list of operators with their times in microseconds."""
    publisher = publisher or new_publisher()
    with sinks.ArrowSink(path) as log, publisher.bus.attach(TracingObserver(log)):
        for operators in runs:
            with publisher.admit() as probe:
                steps = Steps(Step("MatMul", index, info) for index, (info, _) in enumerate(operators))
                probe.spans(steps, [ns for _, us in operators for ns in (0, 1000 * us)])
    return path


def tree(path, *, together=False):
    rows = sinks.summarize(path).layers.to_pylist()
    return {row["name"]: row for row in rows if (row["repeats"] > 1) == together}


def printed(path, width=100, **options):
    console = Console(file=io.StringIO(), width=width)
    print_summary(sinks.summarize(path), console, by_layer=True, **options)
    return console.file.getvalue().partition("\nLayers")[2].partition("By operator type")[0]


@pytest.mark.parametrize(
    ("name", "type", "layer"),
    [
        ("/encoder/layer.0/Add_output_0", "Add", "encoder layer.0"),
        ("val_115", "MatMul", ""),
        ("StatefulPartitionedCall/net/dense/Relu", "RELU", "net dense"),
        ("jit(wrapper)/jit(main)/Toy/attn/mul4", "MUL", "Toy attn"),
        (
            "m/activation/Relu;m/conv2d/BiasAdd/ReadVariableOp/r;m/conv2d/BiasAdd;m/conv2d_4/Conv2D",
            "CONV_2D",
            "m conv2d",
        ),
        (
            "m/block_2_relu/Relu6;m/block_2_dw/depthwise;m/block_3_dw/depthwise",
            "DEPTHWISE_CONV_2D",
            "m block_2_dw",
        ),
        (
            "my.nets.Net/torch.nn.modules.container.Sequential_stem/torch.nn.modules.conv.Conv2d_0;1",
            "CONV_2D",
            "Net stem 0",
        ),
    ],
)
def test_names_tell_the_layer(name, type, layer):
    assert layer_of_name(name, type) == tuple(layer.split())


def test_a_number_stays_with_its_list():
    assert layer_of_module("encoder.layer.10.0.fc1") == ("encoder", "layer.10", "0", "fc1")


def test_names_alone_give_a_tree_that_adds_up(tmp_path):
    rows = tree(write(tmp_path, [*ENCODER, (OperatorInfo("logits"), 7)]))
    assert not (tmp_path / "operator_facts").exists()
    assert {name: row["per_run_ns"] for name, row in rows.items() if not row["depth"]} == {
        "net/encoder": 243_000,
        NO_LAYER: 7000,
    }
    dense = rows["net/encoder/layer.2/output/dense"]
    assert (dense["parent"], dense["label"], dense["per_run_ns"]) == (
        "net/encoder/layer.2",
        "output/dense",
        52_000,
    )
    for name, row in rows.items():
        inside = sum(child["share"] for child in rows.values() if child["parent"] == name)
        assert row["share"] == pytest.approx(row["own_share"] + inside)


def test_repeated_blocks_are_also_added_together(tmp_path):
    rows = tree(write(tmp_path, ENCODER), together=True)
    assert {
        name.removeprefix("net/encoder/"): (r["repeats"], r["per_run_ns"]) for name, r in rows.items()
    } == {
        "layer.*": (3, 243_000),
        "layer.*/attention": (3, 90_000),
        "layer.*/attention/query": (3, 30_000),
        "layer.*/attention/key": (3, 60_000),
        "layer.*/output/dense": (3, 153_000),
    }


def test_flat_keras_names_are_put_into_blocks(tmp_path):
    names = [f"block_{i}_{part}" for i in (1, 2) for part in ("expand", "project")]
    names += "dense", "dense_1", "conv2d", "conv3d"
    log = write(tmp_path, [(OperatorInfo(f"m/{name}/Op"), 5) for name in names])
    assert tree(log)["m/block_2_expand"]["parent"] == "m/block_2"
    assert list(tree(log, together=True)) == [
        "m/block_*",
        "m/block_*_expand",
        "m/block_*_project",
        "m/dense_*",
    ]


def test_a_large_tree_fits_a_screen_and_shows_the_costly_layer(tmp_path):
    operators = [
        (
            OperatorInfo(f"/stage.{i}/{'unit' * 30}.{j}/{part}/Op"),
            9000 if (i, j, part) == (7, 3, "slow") else 9,
        )
        for i in range(30)
        for j in range(10)
        for part in ("quick", "slow")
    ]
    log = write(tmp_path, operators)
    lines = printed(log, width=60).splitlines()
    assert len(lines) <= LAYER_ROWS + 6 and max(map(len, lines)) <= 60
    assert any(line.split()[:3] == ["slow", "1", "9,000.0"] for line in lines)
    assert any("unit.3 " in line for line in lines) and any("stage.* (x30)" in line for line in lines)
    assert len(printed(log, show_all=True).splitlines()) > len(operators)


def test_names_stay_text_and_useless_ones_are_said_to_be(tmp_path):
    text = printed(write(tmp_path / "odd", [(OperatorInfo("/[bold]a\x1b[2J\n/Op"), 5)]))
    assert r"[bold]a\x1b[2J\n" in text and "tell no layer" not in text
    assert "tell no layer" in printed(write(tmp_path / "numbers", [(OperatorInfo("245"), 5)]))


def product(rows):
    info = OperatorInfo(
        "/fc/MatMul", input_shapes=((rows, 100),), dtype="float32", multiply_adds=rows * 10_000
    )
    return [(info, 10 * rows)]


def test_an_operator_has_its_rate(tmp_path):
    summary = sinks.summarize(write(tmp_path, product(3), product(3)))
    (row,), (layer,) = summary.operators.to_pylist(), summary.layers.to_pylist()
    assert (row["layer"], row["dtype"], row["multiply_adds"], row["gflops"]) == ("fc", "float32", 30_000, 2.0)
    assert (layer["multiply_adds"], layer["gflops"], row["memory_bytes"]) == (30_000, 2.0, None)


@pytest.mark.parametrize("change", ["within a log", "between processes", "between two logs of one bus"])
def test_a_change_of_shapes_never_gives_a_wrong_rate(tmp_path, change):
    publisher = new_publisher() if "one bus" in change else None
    for runs in [[product(1), product(9)]] if "within" in change else [[product(1)], [product(9)]]:
        write(tmp_path, *runs, publisher=publisher)
    summary = sinks.summarize(tmp_path)
    for (row,) in summary.operators.to_pylist(), summary.layers.to_pylist():
        assert (row["multiply_adds"], row["gflops"]) == ((None, None) if publisher else (50_000, 2.0))


def test_the_command_gives_layers_with_or_without_logged_facts(optap, corpus, tmp_path):
    optap("profile", corpus / "models/mobilenet_v2_224_uint8.tflite", "--runs", 3, "--out", "log")
    assert "expanded_conv_* (x17)" in optap("summary", "log", "--by", "layer").stdout
    shutil.rmtree(tmp_path / "log/operator_facts")
    layers = json.loads(optap("summary", "log", "--by", "layer", "--json").stdout)["layers"]
    assert {row["name"]: row["share"] for row in layers}["MobilenetV2/expanded_conv_3/depthwise"] > 0
