"""Sinks, observers, samplers and receivers written with public names get what the built-in ones get."""

import itertools
import time

import numpy as np
import pytest

import optap
from tests import models
from tests.recorder import OPERATOR, Recorder, serve

X = models.noise(1, 4)


class ListSink:
    closed = False

    def __init__(self):
        self.runs, self.unobserved = [], 0

    def write_run(self, record):
        if record.run is not None:
            self.runs.append(record)

    def write_latencies(self, record):
        self.unobserved += sum(record.counts.values())


class BatchObserver(optap.Observer):
    def __init__(self):
        self.tags, self.bounds, self.batches = [], [], []

    def on_spans(self, spans):
        self.tags.append([step.tag for step in spans.steps if step.type == OPERATOR])


class TensorBatches(optap.Observer):
    def on_tensors(self, tensors):
        self.kept, self.bounds, self.last = tensors, tensors.extremes(), tensors.array(-1)


@pytest.fixture
def session():
    with optap.Session(models.chain("NEG", "ABS"), bus=optap.Bus(strict=True)) as session:
        yield session


def test_a_sink_of_ones_own_gets_runs_batches_and_latencies(session):
    sink = ListSink()
    with session.attach(optap.TracingObserver(sink), sample=optap.Every(5)):
        for _ in range(10):
            session.run(X)
    assert (len(sink.runs), sink.unobserved, sink.runs[0].weight) == (2, 8, 5)
    assert [event.tag for event in sink.runs[1].events if event.type == OPERATOR] == ["NEG", "ABS"]
    assert any(isinstance(entry, optap.Spans) for entry in sink.runs[1].entries)


def test_a_batch_observer_gets_one_batch_for_a_run_and_single_events_as_batches(session):
    observer = session.attach(BatchObserver()).observer
    session.run(X)
    serve(session.bus)
    assert list(filter(None, observer.tags)) == [["NEG", "ABS"], ["CONV"], ["ADD"]]


def test_a_tensor_hook_needs_no_mask_and_a_kept_batch_gives_an_error(session):
    observer = session.attach(TensorBatches()).observer
    session.run(X)
    assert observer.bounds[-2:] == [abs(X).min(), abs(X).max()]
    with pytest.raises(optap.OptapError, match="inside on_tensors"):
        observer.kept.extremes()
    session.close()
    np.testing.assert_array_equal(observer.last, abs(X))


def test_kept_tensor_events_keep_their_values():
    class Keeper(optap.Observer):
        def on_tensor(self, event):
            kept.append(event)

    kept, session = [], optap.Session(models.branching())
    session.attach(Keeper())
    scores = session.run(models.noise(20_000, 8), models.noise(20_000, 4))[0]
    last = next(event for event in kept if event.tag == session.outputs[0].tensor_name)
    session.run(models.noise(90_000, 8), models.noise(90_000, 4))
    np.testing.assert_array_equal(last.data, scores)


def test_an_observer_of_whole_runs_leaves_the_model_fused():
    class Counting(optap.Observer):
        def on_run_end(self, run):
            pass

    session = optap.Session(models.random_generator())
    runs = optap.BufferedProfiler(mask=optap.EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
    taps = session.attach(Counting()), session.attach(runs)
    session.run(models.noise(4))
    assert (taps[0].error, taps[0].runs, runs.events[0].plan) == (None, 1, "fused")


def test_no_end_hook_runs_inside_the_times_that_a_tracer_records(session):
    class Stamping(optap.Observer):
        def on_end(self, event):
            called_ns.append(time.perf_counter_ns())

    called_ns, sink = [], ListSink()
    session.attach(Stamping())
    session.attach(optap.TracingObserver(sink))
    session.run(X)
    assert len(called_ns) == 3
    assert max(event.start_ns + event.duration_ns for event in sink.runs[0].events) <= min(called_ns)


def test_a_begin_hook_changes_the_plans_name(session):
    profiler = session.attach(optap.BufferedProfiler(mask=OPERATOR)).observer
    session.run(X)
    live = session.attach(Recorder(OPERATOR)).observer
    session.run(X)
    assert profiler.events[0].plan != profiler.events[-1].plan == "stepwise-live"
    assert live.calls == ["run", "+NEG", "-NEG", "+ABS", "-ABS", "done"]


def test_a_subclass_that_overrides_on_end_still_gets_every_event(session):
    class Counting(optap.TracingObserver):
        def on_end(self, event):
            tags.append(event.tag)
            super().on_end(event)

    tags, sink = [], ListSink()
    session.attach(Counting(sink))
    session.run(X)
    assert tags == ["NEG", "ABS", "Invoke", "invoke"]
    assert {event.tag for event in sink.runs[0].events} == set(tags)


def test_a_sampler_is_not_asked_about_the_runs_that_it_says_to_skip():
    class Tenth:
        asked = itertools.count()

        def decide(self):
            next(self.asked)
            return 10

        def skip(self):
            return 9

        def record(self, observed, duration_ns):
            assert observed

    bus = optap.Bus(strict=True)
    tap = bus.attach(Recorder(), sample=Tenth())
    serve(bus, 50)
    assert (tap.runs, next(Tenth.asked)) == (5, 5)


def test_a_plain_receiver_takes_a_mask_and_a_sampler(session):
    names = []
    session.bus.added.connect(
        lambda bus, *, event: names.append(event.metric),
        mask=optap.EventType.TENSOR_EVENT,
        sample=optap.Every(3),
    )
    for _ in range(6):
        session.run(X)
    assert names == [-1, 0, 0] * 2


def test_sending_on_a_signal_reaches_observers():
    bus, heard = optap.Bus(), Recorder()
    with bus.attach(heard):
        serve(bus, tags=["A"])
        bus.ended.send(bus, event=heard.events[0])
    assert (heard.calls.count("-A"), bus.ended.receivers) == (2, {})


def test_a_publisher_of_ones_own():
    bus, sink = optap.Bus(strict=True), ListSink()
    publisher = optap.Publisher(bus, bus.describe_model("mine"))
    steps = optap.Steps([optap.Step("LOOP", 0), optap.Step("ADD", 0, subgraph=1, parent=0)])
    tracer, tensors = (
        bus.attach(optap.TracingObserver(sink), sample=optap.Every(2)),
        bus.attach(TensorBatches()),
    )
    bus.strict = False
    for _ in range(2):
        if probe := publisher.admit():
            with probe:
                probe.set_plan("mine")
                probe.refuse(optap.EventType.TENSOR_EVENT, optap.PlanError("no tensors"))
                probe.spans(steps, [10, 50, 20, 30])
        else:
            publisher.unobserved(1000)
    tracer.detach()
    add, loop, _status, invoke = sink.runs[0].events
    assert (add.parent, loop.parent, add.duration_ns, add.plan) == (loop, invoke, 10, "mine")
    assert (sink.unobserved, str(tensors.error)) == (1, "no tensors")
