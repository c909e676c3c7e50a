"""onert's own names for operators, as keys and in exec_time.json."""

import json

import pytest

from instrument import UsageError
from runtime import Config, Session
from runtime.config.operator_names import onert_name
from runtime.model.builder import SubgraphBuilder
from tests import models

SHAPE = (1, 2, 2, 1)


def mixed_model():
    graph = SubgraphBuilder()
    x = y = graph.input(SHAPE)
    for type, options in (("ADD", "AddOptions"), ("MUL", "MulOptions"), ("MAXIMUM", ""), ("MINIMUM", "")):
        y = graph.apply(type, [x, y], SHAPE, options)
    for type in ("RSQRT", "RELU", "RELU6"):
        y = graph.apply(type, [y], SHAPE)
    window = dict.fromkeys(("stride_w", "stride_h", "filter_width", "filter_height"), 1)
    y = graph.apply("MAX_POOL_2D", [y], SHAPE, "Pool2DOptions", **window)
    return models.tflite(graph.build(graph.apply("MEAN", [y, models.ints(1, 2)], (1, 1), "ReducerOptions")))


def types_on_numpy(config):
    with Session(mixed_model(), config) as session:
        session.prepare()
        return [operator.type for operator in session.describe()[0].operators if operator.backend == "numpy"]


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({"BinaryArithmetic": "numpy"}, ["ADD", "MUL"]),
        ({"BinaryArithmetic": "numpy", "Add": "cpu"}, ["MUL"]),
        ({"Pool2D": "numpy", "Reduce": "numpy"}, ["MAX_POOL_2D", "MEAN"]),
        ({"Max": "numpy", "RSqrt": "numpy"}, ["MAXIMUM", "RSQRT"]),
        ({"Minimum": "numpy", "Relu": "numpy"}, ["MINIMUM", "RELU"]),
        ({"ElementwiseActivation": "numpy"}, ["RELU", "RELU6"]),
        ({"Permute": "numpy", "Custom": "numpy", "Comparison": "numpy"}, []),
    ],
)
def test_a_key_pins_the_types_that_onert_means(pins, expected):
    assert types_on_numpy(Config.from_env({f"OPTAP_OP_BACKEND_{k}": v for k, v in pins.items()})) == expected


def test_a_key_like_none_lists_only_the_types_of_the_model():
    with pytest.raises(UsageError, match=r"model has ADD, MUL, .*, MEAN$"):
        types_on_numpy(Config(op_backend_types={"qqqqq": "numpy"}))


def test_times_go_by_onerts_names():
    types = ["MAXIMUM", "MINIMUM", "RSQRT", "RELU6", "UNIDIRECTIONAL_SEQUENCE_LSTM", "LESS", "CONV_2D"]
    assert list(map(onert_name, types)) == ["Max", "Min", "RSqrt", "ReLU", "LSTM", "Comparison", "Conv2D"]


@pytest.mark.parametrize("name", ["Max", "Maximum"])
def test_the_scheduler_reads_onerts_name_and_the_released_one(tmp_path, name):
    times = {backend: {name: {"0": [[48, us]]}} for backend, us in (("xnnpack", 9000), ("numpy", 1))}
    (tmp_path / "exec_time.json").write_text(json.dumps(times))
    assert types_on_numpy(Config(workspace=tmp_path, use_scheduler=True)) == ["MAXIMUM"]


def test_a_package_that_onert_opens_is_opened_with_warnings(tmp_path):
    models.package(tmp_path, models.chain("NEG"), config="BACKENDS=cpu;train\n EXCUTOR=Linear # a comment\n")
    with pytest.warns(UserWarning, match="no train backend|did you mean EXECUTOR") as caught:
        session = Session(tmp_path)
    assert (len(caught), session.config.backends) == (2, ("litert", "numpy"))
