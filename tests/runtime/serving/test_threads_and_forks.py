"""Serving under threads, forks, interrupts and time."""

import gc
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from instrument import Bus, EventType, Every, Observer, Runs, TracingObserver
from runtime import Config, Session
from sinks import ArrowSink, summarize
from tests import models
from tests.conftest import ROOT
from tests.recorder import OPERATOR, serve

MODEL, X = models.two_branches(4), models.noise(1, 4)
EXPECTED = models.StockLiteRt(MODEL).run(X)

# Each mask, and the begins and ends that one run holds for it.
MASKS = {OPERATOR: 6, EventType.DEFAULT: 1, Observer.mask: 7}


class Auditor(Observer):
    """Raises on an orphan end, a partial run, or an event from a run that it was not given."""

    def __init__(self, mask):
        self.mask, self.open, self.ended, self.has_left = mask, {}, {}, False

    def on_run_begin(self, run):
        assert not self.has_left
        self.open[run], self.ended[run] = set(), 0

    def on_begin(self, event):
        self.open[event.run].add(event.id)

    def on_end(self, event):
        self.open[event.run].remove(event.id)
        self.ended[event.run] += 1

    def on_run_end(self, run):
        assert (self.open.pop(run), self.ended.pop(run)) == (set(), MASKS[self.mask])

    def on_detach(self, subscription):
        assert not self.open and not self.has_left
        self.has_left = True


@pytest.mark.parametrize("executor", ["linear", "dataflow"])
def test_eight_threads_serve_while_others_attach_and_detach(executor):
    session, is_done = Session(MODEL, Config(executor=executor)), threading.Event()

    def request():
        while not is_done.is_set():
            models.assert_identical(session.run(X), EXPECTED)

    def meddle(seed):
        choose, taps = random.Random(seed), []
        for _ in range(25):
            auditor, sampler = Auditor(choose.choice(list(MASKS))), choose.choice([None, Every(3, burst=2)])
            taps.append(session.attach(auditor, sample=sampler, until=Runs(choose.randint(1, 9))))
            taps[-1].detach() if choose.random() < 0.5 else taps[-1].wait(30)
        return taps

    with ThreadPoolExecutor(10) as pool:
        serving = [pool.submit(request) for _ in range(8)]
        try:
            taps = [tap for some in pool.map(meddle, range(2)) for tap in some]
        finally:
            is_done.set()
    assert [future.exception() for future in serving] == [None] * 8
    assert {(tap.error, tap.observer.has_left) for tap in taps} == {(None, True)}
    assert session.bus.idle and sum(tap.runs for tap in taps) > 50


class Attachments(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.session, self.taps = Session(MODEL, bus=Bus(strict=True)), []

    @rule(mask=st.sampled_from(list(MASKS)), every=st.integers(1, 3), limit=st.integers(1, 4))
    def attach(self, mask, every, limit):
        tap = self.session.attach(Auditor(mask), sample=Every(every), until=Runs(limit))
        self.taps.append({"tap": tap, "every": every, "limit": limit, "offered": 0, "is_on": True})

    @rule(position=st.integers(0, 3))
    def detach(self, position):
        for entry in self.taps[position : position + 1]:
            entry["tap"].detach()
            entry["is_on"] = False

    @rule(is_async=st.booleans())
    def run(self, is_async):
        models.assert_identical(
            self.session.run_async(X).result() if is_async else self.session.run(X), EXPECTED
        )
        for entry in self.taps:
            entry["offered"] += entry["is_on"]

    @invariant()
    def each_saw_its_share(self):
        for entry in self.taps:
            assert entry["tap"].runs == min(entry["limit"], -(-entry["offered"] // entry["every"]))

    def teardown(self):
        self.session.close()


TestAttachments = Attachments.TestCase


def test_ctrl_c_in_a_run_leaves_the_session_usable():
    class Interrupt(Observer):
        def on_begin(self, event):
            self.satisfied = True
            raise KeyboardInterrupt

    session = Session(models.accumulator())
    tap = session.attach(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        session.run(X)
    models.assert_identical(session.run(X), [-(X + 1)])
    assert tap.wait(0) and session.bus.idle


PRE_FORK_SERVER = """
import multiprocessing, sys, threading
from instrument import TracingObserver
from runtime import Config, Session, sample
from sinks import ArrowSink

images = sample.digits()[0]
with ArrowSink(sys.argv[1]) as log, Session(sample.MODEL, Config(threads=2, backends=["litert"])) as session:
    tap = session.attach(TracingObserver(log))
    expected = session.run(images)[0]

    def work():
        assert (session.run(images)[0] == expected).all()

    with session._lock, tap._lock, session.bus._lock:  # as if other threads were in the midst of things
        children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(2)]
        starter = threading.Thread(target=lambda: [child.start() for child in children])
        starter.start()
        starter.join()
    for child in children:
        child.join(60)
        assert child.exitcode == 0
"""


def test_forked_children_serve_with_threaded_engines_and_held_locks(tmp_path):
    subprocess.run([sys.executable, "-c", PRE_FORK_SERVER, tmp_path], cwd=ROOT, check=True)
    assert summarize(tmp_path).runs == 3


FORK_DURING_A_REQUEST = """
import os, threading
from instrument import Observer
from runtime import Session
from tests import models

is_running, is_forking, x = threading.Event(), threading.Event(), models.noise(1, 4)

class Pause(Observer):
    def on_begin(self, event):
        self.satisfied = True
        is_running.set(), is_forking.wait()

session, plain = Session(models.accumulator()), Session(models.accumulator())
session.attach(Pause())
plain.run(x)
threading.Thread(target=session.run, args=[x]).start()
is_running.wait()
os.register_at_fork(before=is_forking.set)
is_child = not os.fork()
models.assert_identical(session.run(x), plain.run(x))
os._exit(0 if is_child else bool(os.wait()[1]))
"""


def test_a_fork_waits_for_the_request_that_is_changing_the_state():
    patient = "from runtime.serving import dispatcher; dispatcher._MAX_FORK_WAIT_S = 60"
    subprocess.run([sys.executable, "-c", patient + FORK_DURING_A_REQUEST], cwd=ROOT, check=True, timeout=120)


def held():
    gc.collect()
    return threading.active_count(), psutil.Process().num_fds(), len(gc.get_objects())


def test_a_thousand_sessions_leave_nothing_behind():
    bus, model, counts = Bus(), models.chain("NEG"), []
    for sessions in (20, 1000):
        for _ in range(sessions):
            with Session(model, bus=bus) as session:
                session.attach(Auditor(EventType.DEFAULT))
                session.run_async(X).result()
        counts.append(held())
    (threads, descriptors, objects), after = counts
    assert after[0] <= threads and after[1] <= descriptors and after[2] < objects + 500


def test_a_long_recording_keeps_nothing(tmp_path):
    bus, counts = Bus(), []
    with ArrowSink(tmp_path, on_full="block") as log, bus.attach(TracingObserver(log)):
        for runs in (100, 2000):
            serve(bus, runs, tags="abcdefghijklmnopqrs")
            log.flush()
            counts.append(held()[2])
    assert counts[1] < counts[0] + 500
