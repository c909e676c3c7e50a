"""Programs that load their model again for each request."""

import gc
import os
import shutil
import subprocess
import sys
import weakref
from collections import Counter

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import optap
from instrument import EventType
from runtime import Tap
from runtime.engines.litert import adoption
from runtime.sample import MODEL
from runtime.serving import tap_state as hold
from tests import models
from tests.recorder import Recorder

WHOLE = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


def loaded(bus, *arguments, **named):
    interpreter = Interpreter(*arguments, **named)
    Tap.on_instance(interpreter, bus, (arguments, named))
    interpreter.allocate_tensors()
    return interpreter


def listening():
    bus, recorder = optap.Bus(strict=True), Recorder(WHOLE | EventType.OPERATOR_INVOKE_EVENT)
    bus.attach(recorder)
    return bus, recorder


def runs_by_model(recorder):
    return Counter(event.frame.model for event in recorder.events if event.tag == "invoke")


@pytest.mark.parametrize("source", ["path", "bytes"])
def test_a_reloaded_file_is_one_model_and_is_not_parsed_each_time(source, monkeypatch):
    (bus, recorder), parses, read = listening(), [], adoption.read_litert_model
    monkeypatch.setattr(adoption, "read_litert_model", lambda file: parses.append(1) or read(file))
    for _ in range(10):
        named = {"model_path": str(MODEL)} if source == "path" else {"model_content": MODEL.read_bytes()}
        loaded(bus, **named).invoke()
    assert list(runs_by_model(recorder).values()) == [10]
    assert sum(event.tag == "SOFTMAX" for event in recorder.events) == 10
    assert len(parses) == 2  # what is loaded only once is not kept


def test_other_files_and_settings_stay_apart(tmp_path):
    (bus, recorder), path = listening(), str(shutil.copy(MODEL, tmp_path / "a.tflite"))
    for _ in range(2):
        loaded(bus, path).invoke()
        loaded(bus, path, num_threads=2).invoke()
        loaded(bus, str(MODEL)).invoke()
    (tmp_path / "a.tflite").write_bytes(models.branching())
    loaded(bus, path).invoke()
    found = runs_by_model(recorder)
    described = [(model.name, model.properties["threads"], runs) for model, runs in found.items()]
    assert described == [("a", "1", 2), ("a", "2", 2), (MODEL.stem, "1", 2), ("a", "1", 1)]
    assert len({model.hash for model in found}) == 2


@pytest.mark.parametrize("is_first", [True, False])
def test_a_programs_own_tap_hears_no_other_instance(is_first):
    bus, own = optap.Bus(), Recorder(WHOLE)
    mine = loaded(bus, str(MODEL))
    others = [] if is_first else [loaded(bus, str(MODEL))]
    subscription = optap.tap(mine).attach(own)
    for interpreter in (mine, *others, loaded(bus, str(MODEL))):
        interpreter.invoke()
    assert runs_by_model(own).total() == 1
    del mine
    assert not subscription.active


def test_endless_different_models_are_all_counted_but_not_all_described(monkeypatch, caplog):
    monkeypatch.setattr(hold, "MANY_UNUSED_MODELS", 3)
    bus, recorder = listening()
    for number in range(10):
        loaded(bus, model_content=MODEL.read_bytes() + bytes(number)).invoke()
    found = [(model.name, runs) for model, runs in runs_by_model(recorder).items()]
    assert found == [("model", 1)] * 3 + [("(other models)", 7)]
    assert len(bus.publishers) == 4 and len(caplog.messages) == 1


def test_the_parsed_model_is_freed_when_reloading_stops(monkeypatch):
    monkeypatch.setattr(hold, "UNUSED_PARSED_S", 0)
    parsed, read = [], adoption.Mapper
    monkeypatch.setattr(adoption, "Mapper", lambda model: parsed.append(weakref.ref(model)) or read(model))
    bus, _ = listening()
    for _ in range(3):
        loaded(bus, str(MODEL))
    gc.collect()
    assert parsed and not any(model() for model in parsed)


def test_a_reloaded_model_that_cannot_be_timed_says_so_once(tmp_path, caplog):
    onnxruntime = pytest.importorskip("onnxruntime")
    from tests.runtime.engines.onnxruntime.common import dense

    (bus, _), options = listening(), onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    (tmp_path / "dense.onnx").write_bytes(dense().SerializeToString())
    for _ in range(3):
        interpreter = Interpreter(str(MODEL))
        interpreter.allocate_tensors()  # too early for a clock
        Tap.on_instance(interpreter, bus)
        Tap.on_instance(session := onnxruntime.InferenceSession(tmp_path / "dense.onnx", options), bus)
        del interpreter, session
        gc.collect()
    assert sum("are not timed" in message for message in caplog.messages) == 2


def test_sessions_that_follow_one_another_on_a_bus_are_one_model():
    bus, recorder = listening()
    for threads in (1, 2, 1, 1):
        session = optap.Session(MODEL, optap.Config(threads=threads), bus=bus)
        session.run(np.zeros(session.inputs[0].shape, np.float32))
    del session
    assert list(runs_by_model(recorder).values()) == [3, 1]
    assert not bus.counters.contexts["xnnpack"].weights_bytes


PROGRAM = """
import sys, numpy as np, onnx, onnxruntime, torch, optap
from ai_edge_litert.interpreter import Interpreter
text = '<ir_version: 8, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) { y = Exp(x) }'
onnx.save(onnx.parser.parse_model(text), "exp.onnx")
class Net(torch.nn.Sequential):
    pass
class Pair(torch.nn.Sequential):
    pass
pair = [Pair(torch.nn.Linear(4, 4)) for _ in range(2)]
for _ in range(40):
    interpreter = Interpreter("interpreted.tflite")
    interpreter.allocate_tensors()
    interpreter.invoke()
    onnxruntime.InferenceSession("exp.onnx").run(None, {"x": np.ones(4, np.float32)})
    for module in (Net(torch.nn.Linear(4, 4)), *pair):
        module(torch.ones(4))
    session = optap.Session("served.tflite")
    session.run(np.zeros(session.inputs[0].shape, np.float32))
"""


def test_under_optap_run_each_reloaded_model_even_of_torch_has_one_section_and_one_sampler(tmp_path):
    pytest.importorskip("torch")
    shutil.copy(MODEL, tmp_path / "interpreted.tflite")
    (tmp_path / "served.tflite").write_bytes(MODEL.read_bytes() + bytes(4))
    command = [sys.executable, "-m", "optap", "run", "--out", "log", "--every", "10", "--"]
    environment = {**os.environ, "OPTAP_CONTROL_DIR": str(tmp_path / "control")}
    subprocess.run(
        [*command, sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True, timeout=300
    )
    sections = optap.summarize(tmp_path / "log").sections.to_pylist()
    found = sorted(
        (row["name"], row["warm_runs"] + row["cold_runs"], row["unobserved_count"]) for row in sections
    )
    names = "Net", "Pair #4", "Pair #5", "exp", "interpreted", "served"
    assert found == [(name, 4, 36) for name in names]
    assert len(set(optap.read_events(tmp_path / "log")["source"].to_pylist())) <= 3


SERVICE = """
import sys, numpy as np, optap
from ai_edge_litert.interpreter import Interpreter
print("ready", flush=True)
followed, later_bus = 0, None
while True:
    interpreter = Interpreter("interpreted.tflite")
    interpreter.allocate_tensors()
    interpreter.invoke()
    if followed > 5:
        later_bus = later_bus or optap.Bus()
    for name, bus in [("served", None), ("later", later_bus)][: 2 if later_bus else 1]:
        with optap.Session(f"{name}.tflite", bus=bus) as session:
            session.run(np.zeros(session.inputs[0].shape, np.float32))
            followed += not session.bus.idle
"""


def test_record_finds_models_that_live_for_one_request_also_on_a_later_bus(tmp_path):
    (tmp_path / "later.tflite").write_bytes(MODEL.read_bytes() + bytes(8))
    shutil.copy(MODEL, tmp_path / "interpreted.tflite")
    (tmp_path / "served.tflite").write_bytes(MODEL.read_bytes() + bytes(4))
    command = [sys.executable, "-m", "optap"]
    place = {"cwd": tmp_path, "env": {**os.environ, "OPTAP_CONTROL_DIR": str(tmp_path / "control")}}
    start = [*command, "run", "--", sys.executable, "-c", SERVICE]
    with subprocess.Popen(start, stdout=subprocess.PIPE, **place) as service:
        try:
            service.stdout.readline()
            record = [*command, "record", str(service.pid), "--out", "log", "--every", "1", "--runs", "200"]
            subprocess.run(record, check=True, timeout=120, **place)
        finally:
            service.kill()
    sections = optap.summarize(tmp_path / "log").sections.to_pylist()
    assert sorted(row["name"] for row in sections) == ["interpreted", "later", "served"]
    assert min(row["warm_runs"] + row["cold_runs"] for row in sections) > 20
