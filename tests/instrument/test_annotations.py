"""`annotate`, and the other facts that a run records, on a bus with no engine."""

import asyncio
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from instrument import BufferedProfiler, Bus, EventType, Publisher, annotate, pauses

RUNS = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class Served:
    """A publisher whose runs are heard."""

    def __init__(self):
        self.bus = Bus(strict=True)
        self.publisher, self.heard = Publisher(self.bus), BufferedProfiler(mask=RUNS)
        self.subscription = self.bus.attach(self.heard)

    def serve(self, work=lambda: None, shapes=()):
        probe = self.publisher.admit()
        probe.input_shapes = shapes
        work()
        probe.finish()
        return self.heard.events[-1].data

    def attributes(self):
        return self.serve().attributes


@pytest.fixture
def served():
    served = Served()
    with served.subscription:
        yield served


@pytest.fixture
def no_automatic_collections():
    gc.disable()
    yield
    gc.enable()


def test_blocks_nest_and_end(served):
    with annotate(tenant="eu", tries=1, self="x"):
        with annotate(tries=2, self=None, hot=True):
            assert served.attributes() == {"tenant": "eu", "tries": 2, "hot": True}
        assert served.attributes() == {"tenant": "eu", "tries": 1, "self": "x"}
    assert served.attributes() == {}


def test_generators_may_leave_their_blocks_in_any_order(served):
    def stream(**attributes):
        with annotate(**attributes):
            yield

    first, second = stream(a=1), stream(b=2)
    next(first), next(second)
    first.close()
    assert served.attributes() == {"b": 2}
    second.close()
    assert served.attributes() == {}


def test_each_thread_and_task_has_its_own(served):
    shared, together = annotate(region="eu"), threading.Barrier(4)

    def in_thread(number):
        with shared, annotate(number=number):
            together.wait()
            served.serve(shapes=((number,),))

    async def in_task(number):
        with annotate(number=number):
            await asyncio.sleep(0)
            served.serve(shapes=((number,),))

    async def tasks():
        with shared:
            await asyncio.gather(*map(in_task, range(4, 8)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(in_thread, range(4)))
    asyncio.run(tasks())
    found = {event.data.input_shapes[0][0]: event.data.attributes for event in served.heard.events}
    assert found == {number: {"region": "eu", "number": number} for number in range(8)}


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (float("nan"), "nan"),
        (2**64, str(2**64)),
        (b"\xffid", "\ufffdid"),
        ("\ud800", "?"),
        ([1, 2], "[1, 2]"),
        (Unprintable(), "<Unprintable>"),
        ("x" * 1000, "x" * 255 + "…"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_odd_value_is_made_plain(served, given, kept):
    with annotate(value=given):
        (value,) = served.attributes().values()
    assert (value, type(value)) == (kept, type(kept))


def test_attributes_are_bounded_and_converted_only_for_an_observer(served):
    pytest.importorskip("opentelemetry.trace")  # with it, a call looks further for its context

    class Loud:
        def __str__(self):
            pytest.fail("nobody listens")

    with annotate(loud=Loud()), Bus().run():
        pass
    with annotate(**{"n" * 100: 0}), annotate(**{f"a{number}": number for number in range(100)}):
        assert list(served.attributes()) == ["n" * 63 + "…", *(f"a{number}" for number in range(15))]


def test_a_programs_own_run_learns_from_those_inside(served):
    with annotate(who="outer"), served.bus.run(), served.bus.run(), served.bus.scope("tokenize"):
        with annotate(who="inner", tokens=7):
            served.serve(shapes=((1, 7),))
        served.serve(shapes=((1, 1),))
    with served.bus.run(input_shapes=((9,),)):
        served.serve(shapes=((1, 1),))
    facts = [(event.data.input_shapes, event.data.attributes) for event in served.heard.events]
    assert facts == [
        *[(((1, 7),), {"who": "outer", "tokens": 7})] * 2,
        (((1, 7),), {"who": "inner", "tokens": 7}),
        (((1, 1),), {"who": "outer"}),
        (((9,),), {}),
        (((1, 1),), {}),
    ]


def test_cpu_time_leaves_out_waiting_and_is_unknown_across_threads(served):
    def work():
        time.sleep(0.02)
        until_ns = time.thread_time_ns() + 2_000_000
        while time.thread_time_ns() < until_ns:
            pass

    assert 2_000_000 <= served.serve(work).cpu_ns < served.heard.events[-1].duration_ns - 10_000_000
    with ThreadPoolExecutor(1) as pool:
        pool.submit(served.publisher.admit().finish).result()
    assert served.heard.events[-1].data.cpu_ns == 0


@pytest.mark.usefixtures("no_automatic_collections")
def test_a_collection_counts_in_the_run_that_it_holds_up(served):
    assert 0 < served.serve(gc.collect).gc_ns <= served.heard.events[-1].duration_ns
    assert served.serve().gc_ns == 0
    with ThreadPoolExecutor(1) as pool:
        facts = served.serve(lambda: pool.submit(gc.collect).result())
    assert 0 < facts.gc_ns <= served.heard.events[-1].duration_ns - facts.cpu_ns


def test_the_collector_is_watched_only_while_somebody_listens():
    gc.collect()
    before = list(gc.callbacks)
    first, second = Served(), Served()
    first.subscription.detach()
    assert second.serve(gc.collect).gc_ns > 0
    assert len(gc.callbacks) <= len(before) + 1
    del second  # dropped while attached
    gc.collect()
    assert gc.callbacks == before


def test_timing_a_collection_runs_no_python_that_could_swallow_a_signal(served):
    files = []

    def collect():
        sys.setprofile(lambda frame, event, argument: files.append(frame.f_code.co_filename))
        gc.collect()
        sys.setprofile(None)

    gc.collect()
    assert served.serve(collect).gc_ns > 0
    assert __file__ in files and pauses.__file__ not in files


def test_a_forked_child_records_its_own_pauses(served):
    if not (pid := os.fork()):
        try:
            os._exit(0 if served.serve(lambda: gc.collect(0)).gc_ns else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def test_the_current_span_is_named(served, monkeypatch):
    tracer = pytest.importorskip("opentelemetry.sdk.trace").TracerProvider().get_tracer("test")
    with tracer.start_as_current_span("request") as span:
        facts, context = served.serve(), span.get_span_context()
    assert (facts.trace_id, facts.span_id) == (f"{context.trace_id:032x}", f"{context.span_id:016x}")
    assert facts.trace_flags == context.trace_flags
    assert served.serve().trace_id == ""
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", type(sys)("half imported"))
    assert served.serve().trace_id == ""
