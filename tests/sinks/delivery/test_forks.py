"""A fork waits for a writer at work, and not for one that is stuck."""

import os
import threading

import pytest

from sinks.delivery import forks

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def is_set_in_a_child(event):
    if not (pid := os.fork()):
        os._exit(event.is_set())
    return os.waitpid(pid, 0)[1] != 0


def test_a_child_sees_the_writers_work_finished(monkeypatch):
    monkeypatch.setattr(forks, "_MAX_WAIT_S", 60)
    working, is_done = forks.lock_against_forks(), threading.Event()
    working.acquire()
    threading.Timer(0.1, lambda: (is_done.set(), working.release())).start()
    assert is_set_in_a_child(is_done)
    assert not working.locked()


def test_a_stuck_writer_does_not_stop_a_fork():
    with forks.lock_against_forks():
        assert not is_set_in_a_child(threading.Event())
