"""Processes that end abruptly with their sinks open. Each is forked from one interpreter, to save time."""

import ctypes
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from instrument import Every, MinMaxRecorder
from sinks import ArrowSink
from sinks.delivery.at_exit import native_handler
from tests.sinks.delivery.test_faults import SINKS, Service, read_back, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")

RUNS = [0, 1, 2]
TERM = signal.SIGTERM


def serve(folder):
    for kind, sink in SINKS.items():
        Service(sink(Path(folder, kind))).serve(RUNS)


def terminated(folder):
    serve(folder)
    assert signal.getsignal(TERM) is signal.SIG_DFL
    signal.raise_signal(TERM)


def terminated_again_while_closing(folder):
    serve(folder)
    service = Service(sink := ArrowSink(folder / "other"))
    service.repeat = lambda: os.kill(os.getpid(), TERM)
    sink._before_close[service] = lambda service: service.repeat()
    signal.raise_signal(TERM)


def terminated_as_uvicorn_does(folder):
    before = signal.signal(TERM, lambda *_: None)
    serve(folder)
    signal.raise_signal(TERM)
    signal.signal(TERM, before)
    signal.raise_signal(TERM)


def terminated_with_sinks_from_a_thread(folder):
    thread = threading.Thread(target=serve, args=[folder])
    thread.start()
    thread.join()
    signal.raise_signal(TERM)


def terminated_inside_a_native_call(folder):
    serve(folder)
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    threading.Timer(0.1, os.kill, [os.getpid(), TERM]).start()
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def exited_by_its_own_handler(folder):
    serve(folder)
    assert signal.signal(TERM, lambda *_: os._exit(3)) is signal.SIG_DFL
    signal.raise_signal(TERM)


def ignoring_the_signal_natively(folder):
    ctypes.CDLL(None).signal(TERM, ctypes.c_void_p(signal.SIG_IGN))
    serve(folder)
    signal.raise_signal(TERM)


def outliving_a_terminated_child(folder):
    serve(folder)
    if not (child := ctypes.PyDLL(None).fork()):  # without Python's fork hooks
        threading.Event().wait(60)
    time.sleep(0.1)
    os.kill(child, TERM)
    time.sleep(1.2)
    os.kill(child, signal.SIGKILL)


STATUSES = {
    terminated: -TERM,
    terminated_again_while_closing: -TERM,
    terminated_as_uvicorn_does: -TERM,
    terminated_with_sinks_from_a_thread: -TERM,
    terminated_inside_a_native_call: -TERM,
    exited_by_its_own_handler: 3,
    ignoring_the_signal_natively: 0,
    outliving_a_terminated_child: 0,
}


def start_worker(folder):
    global services
    services = [Service(SINKS[kind](Path(folder, kind))) for kind in ("log", "ranges")]


def work(number):
    for service in services:
        service.serve([number])


def end_in_every_way(root):
    with ArrowSink(Path(root, "warm")) as sink:  # so that the children find everything imported
        Service(sink).serve(RUNS)
        assert native_handler(TERM)
    assert native_handler(TERM) is None
    forking = multiprocessing.get_context("fork")
    children = {
        end.__name__: forking.Process(target=end, args=[Path(root, end.__name__)]) for end in STATUSES
    }
    for child in children.values():
        child.start()
    for method, workers in ("fork", 2), ("spawn", 1):
        with multiprocessing.get_context(method).Pool(workers, start_worker, [Path(root, method)]) as pool:
            pool.map(work, range(20))
    for child in children.values():
        child.join(60)
        child.kill()
    print(json.dumps({name: child.exitcode for name, child in children.items()}))


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    root = tmp_path_factory.mktemp("endings")
    result = run_python(f"from tests.sinks.delivery.test_at_exit import *; end_in_every_way({str(root)!r})")
    assert not result.stderr
    return root, json.loads(result.stdout)


def is_sealed(log):
    return {file.suffix for file in log.glob("events/*")} == {".arrow"}


@pytest.mark.parametrize("ending", STATUSES)
def test_a_process_keeps_its_runs_and_its_exit_status(ended, ending):
    root, statuses = ended
    folder = root / ending.__name__
    assert statuses[ending.__name__] == STATUSES[ending]
    assert [read_back(kind, folder / kind) for kind in SINKS] == [RUNS] * len(SINKS)
    assert is_sealed(folder / "log")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_workers_of_a_pool_keep_their_runs(ended, method):
    folder = ended[0] / method
    assert read_back("log", folder / "log") == read_back("ranges", folder / "ranges") == [*range(20)]
    assert is_sealed(folder / "log")


def test_closing_drains_the_queue_at_whichever_line_a_handler_interrupts(tmp_path):
    def interrupt(frame, event, argument):
        is_delivery = "delivery" in frame.f_code.co_filename and "tests" not in frame.f_code.co_filename
        if is_delivery and event == "line" and next(lines) == moment:
            closed.append(sink.close(20))
        return interrupt

    for moment in itertools.count():
        lines, closed, previous = itertools.count(), [], sys.gettrace()
        service = Service(sink := ArrowSink(tmp_path / str(moment)))
        service.serve(RUNS)
        sys.settrace(interrupt)
        try:
            service.serve([3])
            sink.close()
        finally:
            sys.settrace(previous)
        if not closed:
            break
        assert closed[0].error is None and closed[0].written >= len(RUNS)
    assert moment > 20


def test_closing_does_not_wait_for_a_twin_that_the_interrupted_thread_holds_up(tmp_path):
    class Twin:
        def wait(self, timeout_s):
            pytest.fail("it waited")

    sink = SINKS["ranges"](tmp_path / "ranges")
    service = Service(sink)
    service.serve(RUNS)
    service.subscription.detach()
    subscription = service.bus.attach(recorder := MinMaxRecorder(sink), sample=Every(1))
    with service.bus.run(service.model), subscription._lock:
        (run,) = recorder._notes
        run.deferred = (Twin(),)
        assert sink.close().written == len(RUNS)
