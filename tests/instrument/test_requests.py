"""Requests: what they hold, how they end, and who hears of them."""

import ast
import asyncio
import contextvars
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

import instrument
from instrument import (
    Bus,
    Every,
    Observer,
    Publisher,
    Recorder,
    Status,
    UsageError,
    annotate,
    are_requests_followed,
    carried,
    current_request,
    request,
)


class Listener(Observer):
    def __init__(self):
        self.requests, self.calls = [], []

    def on_record(self, record):
        self.calls.append(record)

    def on_request(self, request):
        self.requests.append(request)

    def heard(self):
        return [(each.name, each.calls, each.status) for each in self.requests]


@pytest.fixture
def listener():
    return Listener()


@pytest.fixture
def infer(listener):
    """Calls two models, on two buses, in turn. One is sampled, so both paths of a call are taken."""
    publishers = [Publisher(bus, bus.describe_model("model")) for bus in (Bus(strict=True), Bus(strict=True))]
    first, second = (publisher.bus for publisher in publishers)

    def infer(work=int):
        publishers.reverse()
        publishers[0].observe(Recorder(), (), work)

    with first.attach(listener), second.attach(listener, sample=Every(100)):
        yield infer
    assert current_request() is None


def test_a_request_holds_the_calls_of_every_bus_and_is_heard_once(infer, listener):
    with request("outer", tenant="eu") as outer:
        infer(), infer()
        with annotate(step=1), request("inner", tenant=None) as inner:
            infer(), infer()
    infer()
    assert listener.heard() == [("inner", 2, Status.OK), ("outer", 4, Status.OK)]
    assert (inner.outer, inner.attributes, outer.attributes) == (outer, {"step": 1}, {"tenant": "eu"})
    assert [call.context[5] for call in listener.calls] == [outer, outer, inner, inner, None]
    assert 0 < inner.model_ns < outer.model_ns <= outer.duration_ns


def test_overlapping_calls_count_once_and_only_optaps_context_is_carried(infer):
    own, together = contextvars.ContextVar("own", default="unset"), threading.Barrier(3)

    def work():
        infer(lambda: (together.wait(30), time.sleep(0.02)))
        return own.get()

    own.set("set")
    with ThreadPoolExecutor(3) as pool:
        with request("fan out") as opened:
            assert {job.result() for job in [pool.submit(carried(work)) for _ in range(3)]} == {"unset"}
            time.sleep(0.03)
        assert pool.submit(current_request).result() is None
    assert opened.calls == 3 and 20e6 < opened.model_ns < opened.duration_ns - 29e6


@pytest.mark.parametrize("calls", [3, 511, 512, 513, 5000])
@pytest.mark.parametrize("spanned_calls", [0, 1, 40, None])
def test_overlaps_count_once_however_many_calls_a_request_has(calls, spanned_calls):
    """Short calls take every other nanosecond. The call that ends last spans the latest of them, or all."""
    first = 0 if spanned_calls is None else max(0, calls - spanned_calls)
    with request("loop") as opened:
        for number in range(calls):
            opened.add_call(2 * number, 2 * number + 1)
        opened.add_call(2 * first, 2 * calls)
        time.sleep(0.001)  # the time in models is held within the request's own
    assert opened.model_ns == first + 2 * (calls - first)


def test_decorated_functions_run_at_once_and_may_fail_or_be_cancelled(infer, listener):
    @request("task")
    async def task(calls):
        for _ in range(calls):
            await asyncio.to_thread(infer)
        await asyncio.sleep(0 if calls else 60)

    @request("plain")
    def plain():
        raise KeyError

    async def serve():
        stuck = asyncio.create_task(task(0))
        await asyncio.gather(task(2), task(3))
        stuck.cancel()

    asyncio.run(serve())
    with pytest.raises(KeyError):
        plain()
    assert sorted(listener.heard()) == [("plain", 0, 1), ("task", 0, 1), ("task", 2, 0), ("task", 3, 0)]
    assert not any(each.outer for each in listener.requests)


def test_a_task_that_outlives_its_request_is_no_part_of_it(infer, listener):
    with request("short"):
        infer()
        later = contextvars.copy_context()
    later.run(infer)
    assert listener.heard() == [("short", 1, 0)] and listener.calls[-1].context[5] is None


def test_generators_may_leave_in_any_order(infer, listener):
    def stream(name):
        with request(name):
            yield

    first, second = stream("first"), stream("second")
    next(first), next(second)
    first.close()
    infer()
    second.close()
    infer()
    assert listener.heard() == [("first", 0, 0), ("second", 1, 0)] and listener.calls[-1].context[5] is None


def test_a_forked_child_is_in_no_request_and_has_ids_of_its_own(infer, listener):
    with request("parent", tenant="eu") as parent:
        if not (child := os.fork()):
            with request("child") as own:
                infer()
            is_apart = own.outer is None and own.source != parent.source and abs(own.id - parent.id) > 1
            os._exit(not (is_apart and own.attributes == {"tenant": "eu"} and own.calls == 1))
    assert os.waitpid(child, 0)[1] == 0 and listener.heard() == [("parent", 0, 0)]


def test_a_signals_exception_reaches_the_caller_and_leaves_no_request_open(infer, listener):
    class Interrupting:
        def __str__(self):
            signal.raise_signal(signal.SIGUSR1)

    def time_out(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError), request("entering", value=Interrupting()):
            pass
        with pytest.raises(TimeoutError), request("inside"):
            infer(Interrupting().__str__)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert listener.heard() == [("inside", 1, 1)]


def test_an_observer_that_raises_leaves_and_the_request_goes_on(infer, listener):
    class Broken(Observer):
        def on_request(self, request):
            raise KeyError

    bus = Bus()
    subscription = bus.attach(Broken())
    with request("fine"):
        assert are_requests_followed()
    assert isinstance(subscription.error, KeyError) and listener.heard() == [("fine", 0, 0)]


def test_what_cannot_be_a_request_is_refused():
    with pytest.raises(UsageError, match="needs a name"):
        request(print)
    with pytest.raises(UsageError, match="generator"):
        request("stream")(lambda: (yield))


def test_each_name_is_loaded_from_where_type_checkers_take_it():
    nodes = ast.walk(ast.parse(Path(instrument.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module != "typing"]
    homes = {alias.name: import_module(node.module) for node in imports for alias in node.names}
    assert all(getattr(instrument, name) is getattr(homes[name], name) for name in instrument.__all__)
