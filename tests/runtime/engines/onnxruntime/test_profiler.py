"""Getting a run's profile: safely, from many threads and processes, and without leaving files."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from runtime import Config, Session
from runtime.engines.onnxruntime import profiler, switch
from runtime.engines.onnxruntime.captures import FolderCapture
from tests.runtime.engines.onnxruntime.common import OPERATORS, Listener, X, dense, parsed

resource = pytest.importorskip("resource")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """An empty temporary folder, and a self-test that has not run yet."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    profiler.self_test.cache_clear()
    yield folder
    profiler.self_test.cache_clear()


@pytest.fixture(params=["memory", "folder"])
def observed(request, temporary, monkeypatch):
    if request.param == "folder":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    elif sys.platform != "linux":
        pytest.skip("files in memory need Linux")
    with Session(dense().SerializeToString()) as session:
        session.prepare()
        tap = session.attach(listener := Listener(OPERATORS))
        assert (profiler.self_test()[1] is FolderCapture) == (request.param == "folder")
        yield session, listener.operators
        assert tap.active
    assert not list(temporary.iterdir())


def test_each_thread_gets_its_own_profile(observed):
    session, events = observed
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: session.run(np.ones((rows, 32), np.float32)), range(1, 101)))
    assert sorted(e.operator.output_shapes[0][0] for e in events if e.metadata1 == 0) == list(range(1, 101))


def test_a_forked_child_and_its_parent_do_not_share_profiles(observed):
    session, events = observed
    pid, is_right = os.fork(), False
    try:
        rows = 3 if pid else 1
        for _ in range(200):
            session.run(X[:rows])
        is_right = [e.operator.output_shapes for e in events[::3]] == [((rows, 16),)] * 200
    finally:
        if not pid:
            os._exit(not is_right)
    assert os.waitpid(pid, 0)[1] == 0
    assert is_right


def test_a_lack_of_room_costs_only_that_profile(observed):
    session, events = observed
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        (answer,) = session.run(X)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not events
    np.testing.assert_array_equal(session.run(X)[0], answer)
    assert len(events) == 3


def test_a_missing_temporary_folder_does_not_fail_the_run(observed, temporary):
    session, _ = observed
    temporary.rmdir()
    assert session.run(X)[0].shape == (3, 16)
    temporary.mkdir()


def test_only_the_folders_of_dead_processes_are_swept(temporary):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    for pid in (dead.pid, os.getpid()):
        (temporary / f"optap-profile-{pid}-x").mkdir()
        (temporary / f"optap-profile-{pid}-x" / "run.json").touch()
    profiler.RunProfiler()
    assert [path.name for path in temporary.iterdir()] == [f"optap-profile-{os.getpid()}-x"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a later process sweeps")
def test_a_kill_during_a_run_leaves_nothing(temporary):
    model = parsed("""g (float[3, 32] x, int64 n) => (float[3, 32] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[3, 32] s) => (bool on, float[3, 32] t) {
            on = Identity(go) t = Neg(s) }> }""")
    with Session(model.SerializeToString()) as session, session.attach(Listener(OPERATORS)):
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                session.run(X, np.array(2**40))
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == signal.SIGALRM
    assert not list(temporary.iterdir())


def test_any_address_can_be_read_safely():
    assert [switch.read_safely(address, 64) for address in (0, 8, 2**64 - 4096)] == [b""] * 3
    assert b"a known text" in switch.read_safely(id(text := b"a known text"), sys.getsizeof(text))


def test_an_unknown_layout_falls_back_with_one_warning(temporary, monkeypatch, caplog):
    monkeypatch.setattr(switch, "read_safely", lambda address, size_bytes: bytes(size_bytes))
    with Session(dense().SerializeToString()) as session:
        for _ in range(2):
            with session.attach(listener := Listener(OPERATORS)):
                session.run(X)
            assert [event.plan for event in listener.operators] == ["stepwise"] * 3
        assert "not laid out" in session.describe()[0].notes[-1]
    assert [(record.name, "stepwise" in record.message) for record in caplog.records] == [("optap", True)]


@pytest.mark.parametrize("timing", ["auto", "stepwise"])
def test_no_plan_takes_threads_for_each_kernel(timing):
    chain = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(20))
    model = parsed(f"g (float[3, 32] t0) => (float[3, 32] t20) {{ {chain} }}").SerializeToString()
    with Session(model, Config(threads=4, timing=timing)) as session:
        session.run(X)
        before = psutil.Process().num_threads()
        with session.attach(Listener(OPERATORS)):
            session.run(X)
            assert psutil.Process().num_threads() < before + 10
