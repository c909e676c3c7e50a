"""`tap` on LiteRT's own objects."""

import gc
import hashlib
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from instrument import EventType, MinMaxRecorder, NonFiniteWatch, Observer, TracingObserver
from runtime import PlanError, Session, tap
from runtime.engines.twins import MAX_WAITING_RUNS, Twin
from runtime.model.builder import SubgraphBuilder
from runtime.sample import MODEL
from sinks import ArrowSink, MinMaxSink, read_ranges, summarize
from tests import models
from tests.conftest import ROOT
from tests.recorder import OPERATOR, Recorder

WHOLE = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


def ask(interpreter, seed=0):
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], models.noise(*detail["shape"], seed=seed))
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def allocated(**source):
    interpreter = Interpreter(**(source or {"model_path": str(MODEL)}))
    interpreter.allocate_tensors()
    return interpreter


def listening(tapped):
    recorder = Recorder(OPERATOR | WHOLE)
    assert tapped.attach(recorder).error is None
    return recorder


def operators(recorder):
    return [event for event in recorder.events if event.type == OPERATOR]


def runs(recorder):
    return recorder.calls.count("done")


def feeds(runner):
    return {name: models.noise(*detail["shape"]) for name, detail in runner.get_input_details().items()}


@pytest.mark.parametrize(
    "source", [{"model_path": str(MODEL)}, {"model_content": MODEL.read_bytes()}], ids=len
)
def test_operators_are_timed_and_the_object_is_left_as_it_was(source, tmp_path):
    interpreter = Interpreter(**source)
    names, native = list(vars(interpreter)), id(interpreter._interpreter)
    with tap(interpreter) as tapped, ArrowSink(tmp_path / "log") as log:
        interpreter.allocate_tensors()
        description = tapped.describe()
        tapped.attach(TracingObserver(log))
        for seed in range(3):
            models.assert_identical(ask(interpreter, seed), ask(allocated(), seed))
    assert description.hash == hashlib.sha256(MODEL.read_bytes()).hexdigest()
    rows = summarize(tmp_path / "log").operators.to_pylist()
    assert sorted(row["index"] for row in rows) == [row.index for row in description.operators]
    assert (list(vars(interpreter)), id(interpreter._interpreter)) == (names, native)
    del tapped
    gc.collect()
    models.assert_identical(ask(interpreter), ask(allocated()))
    recorder = listening(tap(interpreter))  # the clock is still on it
    ask(interpreter)
    assert len(operators(recorder)) == len(rows)


def test_a_late_tap_gives_whole_runs_and_one_message(caplog):
    interpreter = allocated()
    tapped = tap(interpreter)
    recorder, _ = listening(tapped), listening(tapped)
    ask(interpreter)
    assert (runs(recorder), operators(recorder)) == (1, [])
    (message,) = caplog.messages
    assert "before allocate_tensors" in message


def test_a_subclass_resizes_and_writes_through_views():
    class Own(Interpreter):
        def predict(self, x):
            index = self.get_input_details()[0]["index"]
            self.resize_tensor_input(index, x.shape)
            super().allocate_tensors()
            self.tensor(index)()[...] = x
            super().invoke()
            return self.get_tensor(self.get_output_details()[0]["index"])

    interpreter, plain = Own(str(MODEL)), Own(str(MODEL))
    recorder = listening(tap(interpreter))
    for rows in (1, 3, 2, 3):
        recorder.events.clear()
        x = models.noise(rows, *plain.get_input_details()[0]["shape"][1:])
        assert np.array_equal(interpreter.predict(x), plain.predict(x))
        assert operators(recorder)[-1].operator.output_shapes[0][0] == rows


@pytest.mark.parametrize("taken", ["before", "during"])
def test_a_held_view_still_stops_a_run(taken):
    interpreter = allocated()
    view_of = interpreter.tensor(interpreter.get_input_details()[0]["index"])
    for closes in (False, True):
        views = [view_of()] if taken == "before" else []
        tapped = tap(interpreter)
        views = views or [view_of()]
        if closes:
            tapped.close()
        with pytest.raises(RuntimeError, match="reference to internal data"):
            interpreter.invoke()
        views.clear()
        interpreter.invoke()
        tapped.close()


def test_runners_made_before_and_after_are_heard_and_restored():
    interpreter = Interpreter(model_content=models.two_signatures())
    first_key, second_key = interpreter.get_signature_list()
    first = interpreter.get_signature_runner(first_key)
    with tap(interpreter) as tapped:
        second, recorder = interpreter.get_signature_runner(second_key), listening(tapped)
        for runner in (first, second, first):
            recorder.events.clear()
            runner(**feeds(runner))
            assert {event.metadata2 for event in operators(recorder)} == {runner._subgraph_index}
        with tap(second) as own:
            alone = listening(own)
            first(**feeds(first)), second(**feeds(second))
            assert runs(alone) == 1 and operators(alone)
    assert first._interpreter_wrapper is second._interpreter_wrapper is interpreter._interpreter
    assert type(interpreter._interpreter).__name__ == "InterpreterWrapper"


def test_the_engines_error_passes_and_the_interpreter_is_freed_without_a_collection(tmp_path, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    interpreter = Interpreter(str(MODEL))
    tapped, invoke, native = (
        tap(interpreter),
        interpreter.invoke,
        weakref.ref(interpreter._interpreter._inner),
    )
    recorder = listening(tapped)
    with (
        MinMaxSink(tmp_path / "ranges") as sink,
        tapped.attach(MinMaxRecorder(sink)),
        pytest.raises(RuntimeError, match="not ready"),
    ):
        invoke()
    interpreter.allocate_tensors()
    del interpreter
    invoke()
    assert runs(recorder) == 2
    del invoke
    assert native() is None and tapped.closed


def test_a_kept_exception_does_not_count_as_a_view():
    interpreter = Interpreter(str(MODEL))
    with tap(interpreter) as tapped, pytest.raises(RuntimeError) as kept:
        listening(tapped)
        interpreter.invoke()
    interpreter.allocate_tensors()
    assert kept.value.__traceback__ and ask(interpreter)


def test_taps_come_and_go_while_another_thread_serves():
    interpreter, is_done, errors = Interpreter(str(MODEL)), threading.Event(), []
    with tap(interpreter):
        interpreter.allocate_tensors()

    def serve():
        try:
            while not is_done.is_set():
                ask(interpreter)
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=serve)).start()
    try:
        for _ in range(20):
            with tap(interpreter) as tapped:
                listening(tapped)
    finally:
        is_done.set()
        thread.join()
    assert errors == []


@pytest.mark.parametrize("make", [models.conditional, models.loop])
def test_control_flow_gives_times_and_tensors(make, tmp_path):
    interpreter = Interpreter(model_content=make())
    with MinMaxSink(tmp_path / "ranges") as sink, tap(interpreter) as tapped:
        interpreter.allocate_tensors()
        recorder, subscription = listening(tapped), tapped.attach(MinMaxRecorder(sink))
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], np.ones(detail["shape"], detail["dtype"]))
        interpreter.invoke()
    assert subscription.error is None and read_ranges(tmp_path / "ranges").ranges()
    assert len({event.metadata2 for event in operators(recorder)}) > 1


def test_a_deleted_file_is_read_from_memory(tmp_path):
    other, path = allocated(), tmp_path / "my model.tflite"
    path.write_bytes(models.branching())
    interpreter = Interpreter(str(path))
    path.unlink()
    tapped = tap(interpreter)
    interpreter.allocate_tensors()
    recorder = listening(tapped)
    ask(interpreter)
    assert tapped.describe().name == "my model" != tap(other).describe().name
    assert len(operators(recorder)) == len(tapped.describe().operators)


def test_ranges_are_a_sessions_and_feed_quantize(tmp_path, optap):
    interpreter, session = allocated(), Session(MODEL)
    with MinMaxSink(tmp_path / "tap") as sink, tap(interpreter) as tapped:
        tapped.attach(MinMaxRecorder(sink))
        for seed in range(8):
            ask(interpreter, seed)
    with MinMaxSink(tmp_path / "session") as sink, session.attach(MinMaxRecorder(sink)):
        for seed in range(8):
            session.run(models.noise(*interpreter.get_input_details()[0]["shape"], seed=seed))
    assert read_ranges(tmp_path / "tap").ranges() == read_ranges(tmp_path / "session").ranges()
    optap("quantize", MODEL, "--ranges", "tap", "--out", "int8.tflite")
    quantized = allocated(model_path=str(tmp_path / "int8.tflite"))
    assert np.int8 in [detail["dtype"] for detail in quantized.get_tensor_details()]


def test_a_model_with_state_refuses_tensors_and_keeps_its_answers(tmp_path):
    interpreter, plain = (
        Interpreter(model_content=models.recurrent()),
        allocated(model_content=models.recurrent()),
    )
    with MinMaxSink(tmp_path / "ranges") as sink, tap(interpreter) as tapped:
        interpreter.allocate_tensors()
        error, recorder = tapped.attach(MinMaxRecorder(sink)).error, listening(tapped)
        for seed in range(3):
            models.assert_identical(ask(interpreter, seed), ask(plain, seed))
    assert isinstance(error, PlanError) and "keeps state" in str(error) and operators(recorder)


def test_a_forked_child_is_heard():
    interpreter = Interpreter(str(MODEL))
    tapped = tap(interpreter)
    interpreter.allocate_tensors()
    if not (child := os.fork()):
        try:
            recorder = listening(tapped)
            ask(interpreter)
            os._exit(not operators(recorder))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


COLLECTING = """
import gc, sys, threading
from ai_edge_litert.interpreter import Interpreter
from runtime.engines.litert.interception import unchecked

interpreter = Interpreter(sys.argv[1])
for threshold in range(1, 40):
    gc.collect(0)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + threshold)
    with unchecked(interpreter):
        gc.set_threshold(700)
"""


def test_a_collection_while_a_tap_looks_at_the_threads_is_no_deadlock():
    """Python 3.11 holds a lock while it lists threads, which freeing a `threading.local` needs too."""
    done = subprocess.run([sys.executable, "-c", COLLECTING, MODEL], cwd=ROOT, timeout=60)
    assert done.returncode == 0


def test_a_compiled_model_gives_whole_runs():
    from ai_edge_litert.compiled_model import CompiledModel

    model = CompiledModel.from_file(str(MODEL))
    before = dict(vars(model))
    with tap(model) as tapped:
        recorder = listening(tapped)
        model.run_by_index(0, model.create_input_buffers(0), model.create_output_buffers(0))
    assert runs(recorder) == 1 and vars(model) == before


def test_a_watch_gets_a_run_with_bad_outputs_while_the_twin_is_behind(monkeypatch):
    gate, run = threading.Event(), Twin._run
    monkeypatch.setattr(Twin, "_run", lambda *arguments: gate.wait(30) and run(*arguments))
    graph = SubgraphBuilder()
    root = graph.apply("LOG", [graph.input((1, 4), name="x")], (1, 4), name="root")
    stock = models.StockLiteRt(models.tflite(graph.build(graph.apply("NEG", [root], (1, 4)))), xnnpack=False)
    with tap(stock.interpreter) as tapped:
        tapped.attach(watch := NonFiniteWatch())
        for turn in range(MAX_WAITING_RUNS + 5):
            stock.run(np.full((1, 4), turn != MAX_WAITING_RUNS + 2, np.float32))
        gate.set()
    assert (watch.finding.tensor.name, watch.finding.inputs["x"].max(), tapped.skipped_runs) == ("root", 0, 4)


def test_the_twin_refuses_once_a_constant_has_been_set():
    graph, ones = SubgraphBuilder(), np.ones((1, 4), np.float32)
    y = graph.apply("FULLY_CONNECTED", [graph.input((1, 4)), ones, -1], (1, 1), "FullyConnectedOptions")
    stock = models.StockLiteRt(models.tflite(graph.build(y)), xnnpack=False)
    seen, interpreter = [], stock.interpreter

    class Outputs(Observer):
        def on_tensor(self, event):
            seen.extend(event.data.ravel().tolist() * (event.metric == 0))

    with tap(interpreter) as tapped:
        subscription = tapped.attach(Outputs())
        stock.run(ones)
        subscription.await_twins()
        interpreter.set_tensor(interpreter._get_op_details(0)["inputs"][1], 100 * ones)
        assert [stock.run(ones)[0].item() for _ in range(3)] == [400] * 3
    assert seen == [4] and "other weights" in str(subscription.error)
