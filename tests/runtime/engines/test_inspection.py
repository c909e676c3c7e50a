"""What an inspected call records, on real engines."""

import json

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from instrument import Bus, TracingObserver
from instrument.core import publisher
from instrument.core.inspection import Inspection
from runtime import Session, Tap, tap
from runtime.engines.inspection import array_facts
from runtime.model.builder import SubgraphBuilder
from sinks import ArrowSink, read_calls
from tests import models
from tests.runtime.engines.onnxruntime.common import opened, parsed

IDS = np.array([[987654, 5, 6, 0, 0, 0], [7, 8, 0, 0, 0, 0]], np.int32)
MASK = (IDS > 0).astype(np.int32)
FILL = {"mask_rows": 2, "mask_length": 6, "mask_longest": 3, "mask_tokens": 5}


@pytest.fixture
def inspected(tmp_path, monkeypatch):
    """Every call is due for an inspection."""
    monkeypatch.setattr(publisher, "FIRST_GAP_NS", 0)

    def run(observed, *calls):
        with ArrowSink(tmp_path) as sink:
            subscription = observed.attach(TracingObserver(sink))
            for call in calls:
                call()
            subscription.detach()
        texts = list(filter(None, read_calls(tmp_path)["inspection"].to_pylist()))
        assert "987654" not in "".join(texts)
        return list(map(json.loads, texts))

    return run


def test_onnxruntime_tells_its_settings_and_inputs(inspected):
    model = parsed(
        "g (int32[N, L] ids, int32[N, L] attention_mask) => (int32[N, L] y) { y = Mul(ids, attention_mask) }"
    )
    level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = opened(model.SerializeToString(), graph_optimization_level=level)
    feeds = {"ids": np.asfortranarray(IDS), "attention_mask": MASK}
    with tap(session) as tapped:
        (found,) = inspected(tapped, lambda: session.run(None, feeds))
    expected = FILL | {"engine": "onnxruntime", "threads": 1, "spinning": True, "optimization": "basic"}
    assert (
        found.items()
        >= (expected | {"strided_input": "ids", "strided_bytes": 48, "is_batch_free": True}).items()
    )
    assert found["callers"][0]["file"] == __file__ and found["callers"][0]["function"].endswith("<lambda>")


def masked_tflite():
    graph = SubgraphBuilder()
    inputs = [graph.input((2, 6), "int32", name) for name in ("ids", "input_mask")]
    return models.tflite(graph.build(graph.apply("MUL", inputs, (2, 6), element_type="int32")))


def test_litert_tells_its_resolver_and_the_copy_before_a_call(inspected):
    named = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF, "num_threads": 2}
    interpreter = Interpreter(model_content=masked_tflite(), **named)

    def call():
        interpreter.set_tensor(0, np.asfortranarray(IDS))
        interpreter.set_tensor(1, MASK)
        interpreter.invoke()

    with Tap.on_instance(interpreter, Bus(), ((), named)) as tapped:
        interpreter.allocate_tensors()
        first, second, third = inspected(tapped, *[call] * 4)
    expected = FILL | {
        "resolver": "BUILTIN_REF",
        "threads": 2,
        "delegated_operators": 0,
        "is_batch_free": False,
    }
    assert first.items() >= expected.items() and "copy_ns" not in first
    assert second["strided_input"] == third["strided_input"] == "ids" and third["copy_ns"] > 0


def test_a_fault_in_an_inspection_costs_only_its_facts(inspected, monkeypatch, caplog):
    monkeypatch.setattr("runtime.serving.dispatcher.array_facts", lambda _: 1 / 0)
    with Session(masked_tflite()) as session:
        found = inspected(session, *[lambda: session.run(IDS, MASK)] * 2)
    assert [list(each) for each in found] == [["callers", "loop"]] * 2 and not caplog.records


def test_a_session_is_inspected_too(inspected):
    with Session(masked_tflite()) as session:
        (found,) = inspected(session, lambda: session.run(IDS, MASK))
    assert found.items() >= (FILL | {"engine": "litert", "session": True}).items()


def test_torch_tells_its_modes_and_whether_it_trains(inspected):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Linear):
        def forward(self, features):
            return super().forward(features["ids"].to(self.weight.dtype))

    model = Model(6, 2).to(torch.bfloat16)
    features = {"ids": torch.from_numpy(np.asfortranarray(IDS)), "attention_mask": torch.tensor(MASK)}

    def train():
        model(features).sum().backward()
        with torch.no_grad():
            model.bias += 1

    with tap(model) as tapped:
        first, second = inspected(tapped, train, torch.inference_mode()(lambda: model.eval()(features)))
    expected = FILL | {"dtype": "bfloat16", "strided_input": "features:ids", "has_gradients": False}
    assert first.items() >= (expected | {"grad": True, "training": True, "differentiates": True}).items()
    assert (second["grad"], second["training"], second["has_gradients"]) == (False, False, True)
    assert features["attention_mask"].resize_(4, 6).numel() == 24
    assert second["weights_version"] == first["weights_version"] + 1


@pytest.mark.parametrize(
    ("name", "values", "tokens"),
    [
        ("input_1", MASK, 5),
        ("attention_mask", MASK[:, ::-1], 5),
        ("src_key_padding_mask", MASK == 0, 5),
        ("token_type_ids", MASK[:, ::-1], None),
        ("token_type_ids", 0 * MASK, None),
        ("masked_positions", np.roll(MASK, 1, 1), None),
        ("mask", MASK[:, :4], None),
    ],
)
def test_only_an_attention_mask_is_taken_for_one(name, values, tokens):
    assert array_facts({"ids": IDS, name: values}).get("mask_tokens") == tokens


@pytest.mark.parametrize(
    ("body", "function", "is_carried"),
    [
        ("return [model(x) for x in xs]", "handle", False),
        ("for x in xs: y = model(x); out.append(y)", "handle", False),
        ("for x in xs: out.append(model(x))", "handle", False),
        ("for x in xs: state += model(x)", "handle", False),
        ("while state < 1: model(xs[state]); state += 1", "handle", False),
        ("for x in xs: state = model(x + state)", "handle", True),
        ("for x in xs: y = model(state); state += y", "handle", True),
        ("for x in xs: y = model(out); out.append(y)", "handle", True),
        ("for x in xs: step(x)", "handle", True),
        ("return model(xs)", "<module>", False),
    ],
)
def test_a_loop_is_found_with_what_it_carries(body, function, is_carried):
    found = []
    program = f"def step(x):\n step.state = model(step.state)\ndef handle(xs, state, out):\n {body}\n"
    program += "step.state = 0\nfor _ in range(1): handle([1], 0, [])"
    namespace = {"found": found, "Inspection": Inspection}
    exec(
        compile("def model(x): found.append(Inspection({})); return 1\n" + program, "app.py", "exec"),
        namespace,
    )
    loop = found[0].as_dict()["loop"]
    assert (loop["function"], loop["is_carried"], loop["is_repeated"]) == (
        function,
        is_carried,
        function == "handle",
    )
