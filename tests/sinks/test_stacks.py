"""The stack samples of requests, from real threads, tasks and greenlets."""

import asyncio
import gc
import json
import os
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from instrument import Bus, Observer, TracingObserver, carried, request
from runtime import Session
from sinks import ArrowSink, read_requests
from sinks.delivery import stacks, threads
from tests import models

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how a thread spent its time")
STALL_S = 0.2

# A sampler that the system leaves without a core for a whole stall cannot have seen it.
pytestmark = pytest.mark.flaky(reruns=2)


@pytest.fixture
def log(tmp_path):
    with ArrowSink(tmp_path) as sink, Bus().attach(TracingObserver(sink)):
        yield sink


def compute():
    end_s = time.thread_time() + STALL_S
    while time.thread_time() < end_s:
        [[n * n for n in range(100)] for _ in range(100)]  # comprehensions count as their function


def sleep():
    time.sleep(STALL_S)


def backtrack():
    for _ in range(6):  # another thread may get the lock first, and then the sampler misses a call
        re.match("(a+)+$", "a" * 19 + "b")  # a native call, which keeps the lock


def top(served):
    """A busy machine adds waits to anything, for a core or for the lock, and those name no function."""
    entry = next(entry for entry in served.stacks if entry["function"])
    return entry["state"], entry["function"].rpartition(".")[2]


@linux
@pytest.mark.parametrize(("stall", "state"), [(compute, "computing"), (sleep, "waiting")])
def test_the_log_has_the_function_file_and_line(log, tmp_path, stall, state):
    with request("slow") as served:
        stall()
    log.close()
    assert top(served) == (state, stall.__name__)
    (row,) = read_requests(tmp_path).to_pylist()
    entry = next(entry for entry in row["stacks"] if entry["function"])
    assert entry["file"] == __file__ and 0 < entry["line"] - stall.__code__.co_firstlineno <= 3
    assert sum(entry["time_ns"] for entry in row["stacks"]) <= row["duration_ns"]


@linux
def test_a_native_call_that_keeps_the_lock_is_named_with_its_library_function(log):
    with request("slow") as served:
        backtrack()
    assert top(served) == ("computing", "backtrack")
    assert "re.match" in [entry["leaf"] for entry in served.stacks]


@linux
def test_a_wait_for_the_lock_names_its_holder_but_a_sleep_beside_it_is_a_sleep(log):
    is_over = threading.Event()

    def hold():
        while not is_over.is_set():
            sum(range(500_000))

    holder = threading.Thread(target=hold)
    holder.start()
    try:
        with request("starved") as starved:
            for _ in range(8):
                time.sleep(0.001)
        with request("asleep") as asleep:
            time.sleep(3 * STALL_S)
    finally:
        is_over.set()
        holder.join()
    assert top(starved) == ("lock", "hold") and top(asleep)[0] == "waiting"


def test_a_pool_thread_is_sampled_for_the_request(log):
    with ThreadPoolExecutor() as pool, request("slow") as served:
        pool.submit(carried(sleep)).result()
    assert top(served)[1] == "sleep"


def test_tasks_are_named_where_they_await_or_are_held_up(log):
    async def fetch(seconds):
        await asyncio.sleep(seconds)

    async def serve(work):
        with request("task") as served:
            await work()
        return served

    async def block():
        sleep()

    async def in_child():
        await asyncio.create_task(fetch(STALL_S))

    async def main():
        at_once = await asyncio.gather(serve(lambda: fetch(0.001)), serve(block), serve(lambda: fetch(0.7)))
        return [*at_once, await serve(in_child)]

    held_up, blocking, waiting, parent = asyncio.run(main())
    assert top(held_up) == ("loop", "sleep") and top(blocking)[1] == "sleep"
    assert top(waiting) == top(parent) == ("awaiting", "fetch")
    assert sum(entry["time_ns"] for entry in waiting.stacks if entry["state"] == "loop") < 50e6


def test_the_pool_of_anyio_is_found_from_the_task(log):
    to_thread = pytest.importorskip("anyio.to_thread")

    async def main():
        await to_thread.run_sync(int)
        with request("slow") as served:
            await to_thread.run_sync(sleep)
        return served

    assert top(asyncio.run(main()))[1] == "sleep"


def test_no_function_is_blamed_for_the_time_in_a_model(tmp_path):
    x = models.noise(4_000_000, 4)
    with ArrowSink(tmp_path) as sink, Session(models.chain("TANH", "EXP", shape=(-1, 4))) as session:
        session.attach(TracingObserver(sink))
        session.run(x)
        with request("model") as served:
            end_s = time.monotonic() + STALL_S
            while time.monotonic() < end_s:
                session.run(x)
            sleep()
    named = [entry for entry in served.stacks if entry["state"] not in ("core", "lock")]
    assert named[0]["function"] == "sleep"
    assert sum(entry["time_ns"] for entry in named[1:]) < served.model_ns / 2


def test_it_keeps_no_local_alive_and_leaves_the_collector_as_it_was(log):
    class Argument:
        pass

    def hold(argument):
        sleep()

    gc.disable()
    try:
        with request("slow") as served:
            alive = weakref.ref(argument := Argument())
            hold(argument)
            del argument
            assert alive() is None
        assert served.stacks and not gc.isenabled()
    finally:
        gc.enable()


def test_nothing_is_sampled_without_a_log():
    class Listener(Observer):
        def on_request(self, request):
            pass

    with Bus().attach(Listener()), request("slow") as served:
        time.sleep(0.06)
    assert served.stacks is None


def test_an_endless_request_keeps_few_samples_and_all_its_time():
    start_ns = time.perf_counter_ns() + 10**12  # no collection has paused it
    trail, place = stacks._Trail(start_ns), threads.Place("f", "f.py", 1)
    for number in range(1, 5001):
        trail.add(stacks._Sample(start_ns + number, 1, place, "awaiting"))
    assert len(trail.samples) <= 256 and [e["time_ns"] for e in stacks._entries(trail.samples)] == [5000]


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import json, os, sys, time, gevent, optap
from instrument import Bus
from sinks.delivery import stacks

def block():
    monkey.get_original("time", "sleep")(0.2)

def fetch(seconds):
    with optap.request("greenlet") as served:
        time.sleep(seconds)
    print(json.dumps([served.stacks[0]["state"], served.stacks[0]["function"]]), flush=True)

stacks._IDLE_NS = 500_000_000
log = optap.ArrowSink(sys.argv[1])
attached = Bus().attach(optap.TracingObserver(log))
gevent.joinall([gevent.spawn(fetch, 0.001), gevent.spawn(block)])
if not (child := os.fork()):
    gevent.spawn(fetch, 0.2).join()
    os._exit(0)
os.waitpid(child, 0)
while stacks.SAMPLER._is_running:
    time.sleep(0.05)
gevent.spawn(fetch, 0.2).join()
optap.request("open at exit").__enter__()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_greenlets_a_fork_an_idle_time_and_the_exit(tmp_path):
    pytest.importorskip("gevent")
    command = [sys.executable, "-W", "ignore", "-c", UNDER_GEVENT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    found = list(map(json.loads, done.stdout.splitlines()))
    assert found == [["loop", "block"], ["awaiting", "fetch"], ["awaiting", "fetch"]]
