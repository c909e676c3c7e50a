import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import load_delegate

from instrument import EventType, Observer, TracingObserver, UsageError
from runtime import Config, ModelError, PlanError, Session
from runtime.engines.litert.clock import why_no_clock
from sinks import ArrowSink, read_events
from tests import models

X = np.array([[1, -2, 3, -4]], np.float32)
MODEL = models.chain("NEG", "NEG", "ABS", "NEG")  # the delegate multiplies in place of each NEG


@pytest.fixture(scope="module")
def scaler(compiled):
    return compiled(Path(__file__).with_name("scaler.c"))


class Listener(Observer):
    def __init__(self, mask):
        self.mask, self.events, self.tensors = mask, [], []

    def on_end(self, event):
        self.events.append(event)

    def on_tensor(self, event):
        self.tensors.append(np.array(event.data))


def test_each_way_to_name_a_delegate_serves_many_threads(scaler):
    options = {"factor": 3}
    for given in ([(scaler, options)], f"{scaler}:factor=3,static=1", load_delegate(str(scaler), options)):
        with Session(MODEL, Config(delegates=given)) as session, ThreadPoolExecutor(3) as pool:
            gc.collect()
            for scale, (y,) in enumerate(pool.map(session.run, [X * scale for scale in range(60)])):
                np.testing.assert_array_equal(y, 27 * scale * abs(X))


@pytest.mark.skipif(why_no_clock(), reason="needs the clock")
@pytest.mark.parametrize(("backends", "rest"), [("xnnpack;litert", "xnnpack"), ("litert", "litert")])
def test_a_partition_is_timed_whole_and_says_so(scaler, backends, rest, caplog, tmp_path):
    listener = Listener(EventType.OPERATOR_INVOKE_EVENT)
    with Session(MODEL, Config(delegates=scaler, backends=backends)) as session:
        with session.attach(listener):
            np.testing.assert_array_equal(session.run(X)[0], 8 * abs(X))
        with ArrowSink(tmp_path) as log, session.attach(TracingObserver(log)):
            session.run(X)
        (description,) = session.describe()
    seen = [(e.tag, e.metadata1, e.operator.backend, len(e.operator.covers)) for e in listener.events]
    assert seen == [("DELEGATE", -2, "scaler", 2), ("ABS", 2, rest, 0), ("NEG", 3, "scaler", 0)]
    assert [operator.backend for operator in description.operators] == ["scaler", "scaler", rest, "scaler"]
    assert caplog.text.count("timed together") == 1
    assert "DELEGATE" in read_events(tmp_path)["tag"].to_pylist()


def test_a_loaded_delegate_answers_while_a_twin_gives_tensors(scaler, caplog):
    listener = Listener(EventType.TENSOR_EVENT)
    with Session(MODEL, Config(delegates=[load_delegate(str(scaler))])) as session, session.attach(listener):
        for _ in range(3):
            np.testing.assert_array_equal(session.run(X)[0], 8 * abs(X))
    np.testing.assert_array_equal(listener.tensors[-1], -abs(X))
    assert "computed without it" in caplog.text


def test_stepping_is_refused_and_serving_goes_on(scaler):
    with Session(MODEL, Config(delegates=scaler, timing="stepwise")) as session:
        session.prepare()
        error = session.attach(Listener(EventType.OPERATOR_INVOKE_EVENT)).error
        assert isinstance(error, PlanError)
        assert "under scaler" in str(error)
        np.testing.assert_array_equal(session.run(X)[0], 8 * abs(X))


def test_bad_delegates_are_named(scaler, tmp_path):
    for given, words in ((tmp_path / "absent.so", "absent.so"), ((scaler, {"speed": 1}), "unknown option")):
        with pytest.raises(ModelError, match=f"cannot load the delegate.*{words}"):
            Session(MODEL, Config(delegates=[given])).prepare()
    with pytest.raises(UsageError, match="leave executor unset"):
        Session(MODEL, Config(delegates=scaler, executor="dataflow")).prepare()


@pytest.mark.parametrize(
    "line",
    ["DELEGATES=a.so", "ONNX_CUSTOM_OPS=a.so", "ONNX_OPTIONS=logid=a", "ONNX_PROVIDERS=Q:backend_path=a.so"],
)
def test_a_package_cannot_load_native_code(tmp_path, line):
    with pytest.raises(ModelError, match="config file cannot set"):
        Session(models.package(tmp_path / "package", MODEL, config=line))


def test_the_command_line_takes_a_delegate(scaler, optap, tmp_path):
    (tmp_path / "m.tflite").write_bytes(MODEL)
    output = optap("inspect", "m.tflite", "--delegate", f"{scaler}:factor=3", "--threads", "auto").stdout
    assert any("NEG" in line and "scaler" in line for line in output.splitlines())
