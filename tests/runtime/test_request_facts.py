"""A request's facts, from every way in to the log and the traces."""

import json
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from instrument import BufferedProfiler, Bus, EventType, Observer, Publisher, TracingObserver, annotate
from runtime import InferenceError, Session, tap
from runtime.sample import MODEL
from sinks import ArrowSink, ChromeTraceSink, export, read_events

RUNS = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
IMAGE = np.zeros((1, 8, 8, 1), np.float32)


@contextmanager
def logged(host, folder, mask=None):
    """Gives a list, which afterwards has the facts of each `invoke` in the log."""
    found = []
    with ArrowSink(folder) as log, host.attach(TracingObserver(log, mask=mask)), annotate(tenant="é\n"):
        yield found
    for row in read_events(folder).to_pylist():
        assert row["tag"] == "invoke" or "gc_ns" not in (row["detail"] or "")
        if row["tag"] == "invoke":
            found.append(json.loads(row["detail"]))
            assert found[-1]["attributes"]["tenant"] == "é\n"
            assert 0 <= found[-1].get("cpu_ns", 0) <= row["duration_ns"]


def shapes(found):
    return [facts.get("input_shapes") for facts in found]


class Stepping(Observer):
    def on_begin(self, event):
        pass


@pytest.mark.parametrize("mask", [None, RUNS], ids=["operators", "runs"])
@pytest.mark.parametrize("other", [None, BufferedProfiler, Stepping])
def test_a_session_logs_them_whoever_else_listens(tmp_path, mask, other):
    with Session(MODEL) as session, logged(session, tmp_path, mask) as found:
        if other:
            session.attach(other())
        for size in (1, 3, 1, 1):
            with annotate(size=size):
                session.run(IMAGE.repeat(size, 0))
        with annotate(size=2):
            session.run_async(IMAGE.repeat(2, 0)).result()
    assert shapes(found) == [[[size, 8, 8, 1]] for size in (1, 3, 1, 1, 2)]
    assert [facts["attributes"]["size"] for facts in found] == [1, 3, 1, 1, 2]
    assert {tuple(facts) for facts in found} == {("input_shapes", "cpu_ns", "gc_ns", "attributes")}
    assert mask is None or set(read_events(tmp_path)["tag"].to_pylist()) == {"invoke"}


def test_a_run_with_data_of_its_own_and_odd_shapes(tmp_path):
    bus = Bus(strict=True)
    publisher = Publisher(bus)
    with logged(bus, tmp_path) as found:
        for given in ([[np.int64(2), 3]], [(None, 3)], 7):
            probe = publisher.admit()
            probe.input_shapes = given
            probe.finish()
        with bus.run(input_shapes=((5,),)):
            bus.add_event_with_data("settings", EventType.DEFAULT, {"a": 1})
    assert shapes(found) == [[[2, 3]], None, None, [[5]]]


def test_both_chrome_traces_show_them(tmp_path):
    live, log = ChromeTraceSink(tmp_path / "live.json"), ArrowSink(tmp_path / "log")
    with (
        Session(MODEL) as session,
        live,
        log,
        session.attach(TracingObserver(live, log)),
        annotate(run="a17"),
    ):
        session.run(IMAGE)
    export(tmp_path / "log", tmp_path / "exported.json")
    for name in ("live.json", "exported.json"):
        (args,) = [e["args"] for e in json.loads((tmp_path / name).read_text()) if e["name"] == "invoke"]
        assert (args["input_shapes"], args["attributes"], args["run"]) == (
            "[[1, 8, 8, 1]]",
            {"run": "a17"},
            0,
        )
        assert args["cpu_ns"] > 0


def test_a_tapped_interpreter_follows_resizing_and_failure(tmp_path):
    interpreter = Interpreter(model_path=str(MODEL))
    with tap(interpreter) as tapped, logged(tapped, tmp_path) as found:
        for size in (1, 4):
            interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [size, 8, 8, 1])
            if size == 4:
                with pytest.raises(RuntimeError):
                    interpreter.invoke()
            interpreter.allocate_tensors()
            interpreter.invoke()
    assert shapes(found) == [[[size, 8, 8, 1]] for size in (1, 4, 4)]


def test_a_signature_on_any_subgraph(tmp_path, corpus):
    interpreter = Interpreter(model_path=str(corpus / "models/toy_transformer_two_signatures.tflite"))
    expected = []
    with tap(interpreter) as tapped, logged(tapped, tmp_path, RUNS) as found:
        for key in interpreter.get_signature_list():
            runner = interpreter.get_signature_runner(key)
            feeds = {name: np.zeros(d["shape"], d["dtype"]) for name, d in runner.get_input_details().items()}
            runner(**feeds)
            expected.append(sorted(list(array.shape) for array in feeds.values()))
    assert list(map(sorted, shapes(found))) == expected and len(expected) == 2


def test_a_tapped_compiled_model(tmp_path):
    from ai_edge_litert.compiled_model import CompiledModel

    model = CompiledModel.from_file(str(MODEL))
    with tap(model) as tapped, logged(tapped, tmp_path) as found:
        model.run_by_index(0, model.create_input_buffers(0), model.create_output_buffers(0))
        model.resize_input_tensor(0, [2, 8, 8, 1])
        model.run_by_index(0, model.create_input_buffers(0), model.create_output_buffers(0))
    assert shapes(found) == [[[1, 8, 8, 1]], [[2, 8, 8, 1]]]


@pytest.fixture
def onnx_sum(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[N] a, float[M] b) => (float[K] c) {c = Add(a, b)}'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "sum.onnx")
    return tmp_path / "sum.onnx"


def test_a_tapped_inference_session_by_every_call(tmp_path, onnx_sum):
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session, is_done = ort.InferenceSession(onnx_sum, options), threading.Event()
    feeds = {"b": np.ones(1, np.float32), "a": np.ones(3, np.float32)}
    with tap(session) as tapped, logged(tapped, tmp_path / "log") as found:
        session.run(None, feeds)
        session.run(None, {name: array.tolist() for name, array in feeds.items()})
        session.run_with_ort_values(None, {n: ort.OrtValue.ortvalue_from_numpy(x) for n, x in feeds.items()})
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("c")
        session.run_with_iobinding(binding)
        session.run_async(None, feeds, lambda *results: is_done.set(), None)
        assert is_done.wait(30)
    assert shapes(found) == [[[3], [1]]] * 5
    assert ["cpu_ns" in facts for facts in found] == [True] * 4 + [False]


def test_a_failed_run_has_them_too(tmp_path, onnx_sum):
    with Session(onnx_sum) as session, logged(session, tmp_path / "log") as found:
        session.run(np.ones(2, np.float32), np.ones(2, np.float32))
        with pytest.raises(InferenceError):
            session.run(np.ones(2, np.float32), np.ones(3, np.float32))
    assert shapes(found) == [[[2], [2]], [[2], [3]]]


@pytest.mark.parametrize("mask", [None, RUNS], ids=["operators", "runs"])
def test_a_tapped_torch_module(tmp_path, mask):
    torch = pytest.importorskip("torch")
    module = torch.nn.Bilinear(2, 3, 1)
    with tap(module) as tapped, logged(tapped, tmp_path, mask) as found:
        module(torch.ones(5, 2), input2=torch.ones(5, 3))
    assert shapes(found) == [[[5, 2], [5, 3]]]
