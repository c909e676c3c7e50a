"""Two models side by side, on real engines."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import TensorProto, helper, parser

from runtime import InputError, Session, compare, sample
from runtime.comparing import comparison
from runtime.comparing.comparison import time_in_turns
from tests import models

ROWS = [[models.noise(1, 4, seed=seed)] for seed in range(5)]


def onnx_model(nodes, inputs="x", outputs="y", shape=("n", 4)):
    values = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names]
        for names in (inputs, outputs)
    ]
    graph = helper.make_graph([helper.make_node(*node) for node in nodes], "net", *values)
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    ).SerializeToString()


def compared(a, b, inputs, **options):
    with Session(a) as first, Session(b) as second:
        return compare(first, second, inputs, rounds=6, **options)


def test_int8_with_integer_io_against_float(corpus, optap):
    data = corpus / "data/cifar10_test.npz"
    pair = [corpus / f"models/resnet8_{kind}.tflite" for kind in ("int8", "float")]
    result = json.loads(
        optap("compare", *pair, "--inputs", data, "--labels", data, "--json", "--rounds", 6).stdout
    )
    assert 0.95 < result["same_answers"] < 1 and 15 < result["sqnr_db"] < 30
    assert (result["a_accuracy"], result["b_accuracy"]) == pytest.approx((0.89, 0.90), abs=0.01)
    assert result["latency_ratio_low"] <= result["latency_ratio"] <= result["latency_ratio_high"]
    assert result["tensors"][0]["type"] == "CONV_2D" and 25 < result["tensors"][0]["sqnr_db"] < 45
    # On the worst sample two classes nearly tie, which does not make the softmax the culprit.
    assert result["first_difference"] == "model/conv2d"
    assert result["likely_reason"] == "A computes in lower precision"


def test_two_quantized_models_take_real_or_stored_numbers(corpus, tmp_path):
    model, data = corpus / "models/resnet8_int8.tflite", np.load(corpus / "data/cifar10_test.npz")
    np.save(tmp_path / "real.npy", data["x"][:40].astype(np.float32))
    np.save(tmp_path / "stored.npy", (data["x"][:40].astype(int) - 128).astype(np.int8))
    real, stored = (
        compared(model, model, tmp_path / f, labels=data["y"][:40]) for f in ("real.npy", "stored.npy")
    )
    assert real.a_accuracy == stored.b_accuracy > 0.8


def test_inputs_that_one_model_cannot_hold_are_noted(corpus):
    pair = [corpus / f"models/resnet8_{kind}.tflite" for kind in ("float", "int8")]
    notes = [compared(*pair, [[np.full((1, 32, 32, 3), x, np.float32)]]).notes for x in (9.4, -9)]
    assert notes[0] == () and "B's quantized input" in notes[1][0]


def test_across_formats():
    result = compared(onnx_model([("Neg", "x", "y")]), models.chain("NEG"), ROWS)
    assert (result.sqnr_db, result.samples, result.same_answers) == (200, 5, None)


def test_inputs_and_outputs_are_paired_by_name():
    nodes = [("Sub", "ab", "p"), ("Div", "ac", "q"), ("Neg", "c", "r")]
    samples = [[models.noise(1, 4, seed=seed) for seed in range(3)]]
    assert compared(onnx_model(nodes, "abc", "pqr"), onnx_model(nodes, "bca", "qrp"), samples).sqnr_db == 200


def test_the_tensors_show_where_the_error_starts():
    a, b = (onnx_model([("Neg", "x", "s"), (op, "s", "t"), ("Abs", "t", "y")]) for op in ("Tanh", "Sin"))
    result = compared(a, b, [*ROWS, [np.full((1, 4), np.nan, np.float32)]])
    assert [(row.name, row.sqnr_db < 200) for row in result.tensors] == [
        ("s", False),
        ("t", True),
        ("y", True),
    ]
    x = np.array(ROWS)
    assert result.tensors[1].max_error == pytest.approx(np.abs(np.tanh(x) - np.sin(x)).max(), rel=1e-4)
    assert result.samples == 5 and "NaN" in result.notes[0]


def test_a_model_that_answers_nan_is_as_far_as_can_be():
    result = json.loads(
        compared(onnx_model([("Abs", "x", "y")]), onnx_model([("Sqrt", "x", "y")]), ROWS).to_json()
    )
    assert (result["sqnr_db"], result["outputs"][0]["max_error"]) == (-200, None)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, 2], "2 labels for 3"), ([1, 2, 10], "from 0 to 9"), (list("abc"), "class numbers")],
)
def test_labels_that_do_not_fit_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        compared(sample.MODEL, sample.MODEL, [[x[None]] for x in sample.digits()[0][:3]], labels=labels)


def test_a_quantizers_own_node_names_are_not_taken_for_another_branch():
    def model(layer, nodes):
        weights = "<float step = {0.02}, uint8 zero = {0}>"
        graph = f"g (float[N, 4] x) => (float[N, 4] y) {weights} {{ {nodes} }}"
        proto = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
        for node in proto.graph.node:
            node.name = f"{layer}/{node.op_type}"
        return proto.SerializeToString()

    rounded = "s = Sigmoid(x) q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)"
    result = compared(model("/gate", "y = Sigmoid(x)"), model("/gate/quantized", rounded), ROWS)
    assert (result.first_difference, result.likely_reason) == ("gate", "B computes in lower precision")


def test_models_with_other_inputs_are_refused():
    with pytest.raises(InputError, match="need the same inputs"):
        compared(sample.MODEL, models.chain("NEG"), ROWS)


def test_turns_cancel_a_machine_that_slows_down():
    clock = iter(np.geomspace(1, 3, 1000))

    class Timed:
        stored = list

        def __init__(self, run_ns):
            self.time_ns = lambda stored: run_ns * next(clock)

    latencies = time_in_turns(Timed(2e6), Timed(3e6), ROWS, 50).ratio("wall_ns", 1)
    assert 1.48 < latencies.low < 1.5 < latencies.high < 1.52


def test_threads_that_spin_after_a_turn_are_not_billed_to_the_other_model(monkeypatch):
    clock = Mock(own_ns=0, all_ns=0, spin_ns=0)

    def pass_time(duration_ns, is_running=True):
        spun_ns = min(duration_ns, clock.spin_ns)
        clock.spin_ns -= spun_ns
        clock.own_ns += duration_ns * is_running
        clock.all_ns += duration_ns * is_running + spun_ns
        return duration_ns

    def run_on_two_threads(stored):
        clock.spin_ns = 50e6
        return pass_time(1.5e6)

    monkeypatch.setattr(comparison, "process_time_ns", lambda: clock.all_ns)
    monkeypatch.setattr(comparison, "thread_time_ns", lambda: clock.own_ns)
    monkeypatch.setattr(comparison, "sleep", lambda seconds: pass_time(seconds * 1e9, is_running=False))
    a, b = (Mock(stored=list, time_ns=run) for run in (lambda _: pass_time(2e6), run_on_two_threads))
    assert time_in_turns(a, b, ROWS, 6).ratio("cpu_ns", 1).median == 1.5


def test_one_model_under_two_settings(optap):
    text = optap("compare", sample.MODEL, "--set-b", "backends=numpy", "--rounds", 6).stdout
    assert "100.0% of the answers are the same" in text and "digits backends=numpy" in text
    assert "not a setting" in optap("compare", sample.MODEL, "--set-b", "thread=2", status=2).stderr


def test_two_converters_files_part_at_the_first_operator_that_differs():
    nodes = [("Neg", "x", "s"), ("Tanh", "s", "t"), ("Abs", "t", "y")]
    same, other = (
        compared(onnx_model(nodes), models.chain("NEG", op, "ABS"), ROWS) for op in ("TANH", "LOGISTIC")
    )
    assert (same.first_difference, other.first_difference) == (None, "t")
    assert "B applies sigmoid" in other.likely_reason
    assert [(row.name, row.sqnr_db > 100) for row in other.tensors][:2] == [("s", True), ("t", False)]


def test_channels_may_lie_at_the_other_end_and_outputs_in_another_order():
    nodes = [("Neg", "x", "p"), ("Tanh", "x", "q")]
    first = onnx_model(nodes, outputs="pq", shape=(1, 3, 5, 6))
    last = onnx_model([("Tanh", "x", "u"), ("Neg", "x", "v")], outputs="uv", shape=(1, 5, 6, 3))
    result = compare(first, last, [[models.noise(1, 3, 5, 6)]], rounds=6)
    assert result.sqnr_db > 100 and result.first_difference is None and "'p' with 'v'" in result.notes[0]
