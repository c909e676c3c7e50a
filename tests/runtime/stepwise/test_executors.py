"""The three executors, function sequences and `run_async`."""

import threading

import numpy as np
import pytest

from instrument import BufferedProfiler, Bus, Status
from runtime import BackendRegistry, Config, FunctionSequence, Session
from runtime.engines.litert.backend import RegionKernel
from runtime.model.builder import SubgraphBuilder
from runtime.stepwise.function_sequence import DynamicTensorContext, Function
from tests import models
from tests.backends import toy_backend
from tests.recorder import OPERATOR, Recorder

EXECUTORS = ["linear", "dataflow", "parallel"]


class Note(Function):
    def __init__(self, notes, name):
        self.notes, self.name = notes, name

    def run(self):
        self.notes.append(self.name)

    def prepare(self):
        self.notes.append(f"prepare {self.name}")


def test_a_sequence_nests_appends_and_wraps():
    notes = []
    sequence = FunctionSequence(Note(notes, "a"), FunctionSequence(Note(notes, "b")))
    sequence.append(Note(notes, "c"))
    sequence.prepare()
    sequence.wrap(lambda function: FunctionSequence(function, Note(notes, "sync")))
    sequence.run()
    assert notes == ["prepare a", "prepare b", "prepare c", "a", "sync", "b", "sync", "c", "sync"]


def test_shape_inference_is_sticky_until_init_running():
    notes = []
    sequence = FunctionSequence(Note(notes, "run"), context=DynamicTensorContext("infer", notes.append))
    sequence.enable_dynamic_shape_inferer(True)
    sequence.enable_dynamic_shape_inferer(False)
    sequence.run()
    sequence.init_running()
    sequence.run()
    assert notes == ["infer", "run", "run"]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_only_a_change_of_shape_infers_shapes(executor, monkeypatch):
    content, resized, resize = models.branching(), [], RegionKernel.resize
    session, stock = Session(content, Config(executor=executor)), models.StockLiteRt(content)
    session.attach(Recorder())
    session.prepare()
    monkeypatch.setattr(RegionKernel, "resize", lambda *arguments: resized.append(resize(*arguments)))
    inferred = []
    for batch in (1, 1, 1, 1, 3, 3, 1, 1):
        inputs = models.noise(batch, 8), models.noise(batch, 4)
        models.assert_identical(session.run(*inputs), stock.run(*inputs))
        inferred.append(bool(resized))
        resized.clear()
    assert inferred[3:] == [False, True, False, True, False]


def test_dataflow_starts_with_the_longer_branch():
    session = Session(models.two_branches(), Config(executor="dataflow"))
    heard = session.attach(Recorder(OPERATOR)).observer
    session.run(models.noise(1, 8))
    assert [event.metadata1 for event in heard.events] == [2, 0, 3, 1, 4, 5]


def test_parallel_runs_branches_at_once_on_their_own_threads():
    graph, both_running, registry = SubgraphBuilder(), threading.Barrier(2, timeout=30), BackendRegistry()
    x = graph.input((1, 4))
    ends = [graph.apply(operator_type, [x], (1, 4)) for operator_type in ("NEG", "ABS")]
    registry.register(toy_backend("toy", on_run=lambda *_: both_running.wait()))
    config = Config(executor="parallel", backends=["toy"])
    with Session(models.tflite(graph.build(*ends)), config, registry=registry) as session:
        session.run(models.noise(1, 4))
        heard = session.attach(Recorder()).observer
        session.run(models.noise(1, 4))
    first, second, subgraph = heard.events
    assert first.thread != second.thread
    assert first.parent_id == second.parent_id == subgraph.id


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_failing_operator_ends_with_an_error_and_the_session_goes_on(executor):
    session = Session(models.lookup(), Config(executor=executor))
    heard = session.attach(Recorder(OPERATOR)).observer
    with pytest.raises(RuntimeError):
        session.run(models.ints(9))
    session.run(models.ints(1))
    assert [(e.tag, e.status) for e in heard.events] == [("GATHER", Status.ERROR), ("GATHER", 0), ("TANH", 0)]


def test_run_async_copies_its_inputs_and_keeps_the_order_of_state():
    x = np.ones((1, 4), np.float32)
    with Session(models.accumulator()) as session:
        futures = [session.run_async(x) for _ in range(20)]
        x[:] = 0
    assert [future.result()[0][0, 0] for future in futures] == [-2.0 - run for run in range(20)]


def test_run_async_belongs_to_the_run_that_started_it():
    bus = Bus(strict=True)
    tap = bus.attach(BufferedProfiler(mask=OPERATOR))
    with Session(models.lookup(), bus=bus) as session:
        with bus.run():
            futures = [session.run_async(models.ints(index)) for index in (1, 9)]
        assert [type(future.exception()).__name__ for future in futures] == ["NoneType", "InferenceError"]
    assert (tap.runs, [event.run.id for event in tap.observer.events]) == (1, [0, 0, 0])
