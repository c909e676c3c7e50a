"""A run's life: scopes that are left badly, interrupts at every moment, and forks."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import os
import sys
import threading

import pytest

import optap
from instrument.core.probe import MAX_CALLS
from tests import models
from tests.recorder import Recorder

X = models.noise(1, 4)


@pytest.fixture(autouse=True)
def no_inspections(monkeypatch):
    """They go by the clock, and would make a request's steps differ from one time to the next."""
    monkeypatch.setattr(optap.Publisher, "_inspect", lambda *_: None)


@pytest.fixture
def session():
    with optap.Session(models.chain("NEG")) as session:
        session.prepare()
        yield session


def test_a_scope_may_end_in_another_context_and_twice(session):
    def stream():
        with session.bus.run():
            yield session.run(X)

    tap, generator, scope = session.attach(Recorder()), stream(), session.bus.run()
    asyncio.run(asyncio.to_thread(next, generator))
    assert next(generator, None) is None
    scope.__enter__()
    leaver = threading.Thread(target=scope.__exit__, args=[None])
    leaver.start()
    leaver.join()
    scope.__exit__(None)
    session.run(X)
    assert (tap.runs, tap.observer.calls.count("-NEG")) == (3, 2)


def test_a_scope_that_is_dropped_ends_its_run(session):
    tap = session.attach(Recorder())
    session.bus.run().__enter__()
    session.run(X)
    tap.detach()
    assert (tap.runs, tap.wait(0)) == (2, True)


@pytest.mark.parametrize("runs", [3, MAX_CALLS + 50])
def test_a_scope_that_is_never_left_loses_no_later_run(session, tmp_path, runs):
    def leak():
        scope.__enter__()
        for _ in range(runs):
            session.run(X)

    scope = session.bus.run()
    with optap.ArrowSink(tmp_path) as log:
        tap = session.attach(optap.TracingObserver(log))
        contextvars.Context().run(leak)
    assert optap.read_events(tmp_path)["tag"].to_pylist().count("NEG") == runs
    assert tap.runs == (0 if runs == 3 else 52)


def test_other_sessions_runs_in_a_scope_use_up_neither_a_limit_nor_a_sampler(session):
    other = optap.Session(models.chain("ABS"), bus=session.bus)
    tap = session.attach(Recorder(), sample=optap.Every(2), until=optap.Runs(5))
    for _, each in itertools.product(range(9), (other, session)):
        assert tap.active
        with session.bus.run():
            each.run(X)
    assert (tap.runs, tap.reason, tap.observer.calls.count("-NEG")) == (5, "runs", 5)


def test_a_scope_around_the_first_run_is_cold():
    session = optap.Session(models.chain("NEG"))
    runs = optap.BufferedProfiler(mask=optap.EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
    session.attach(runs)
    for _ in range(2):
        with session.bus.run():
            session.run(X)
    assert [event.cold for event in runs.events] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_elapsed_fires_in_a_forked_child():
    tap = optap.Bus().attach(Recorder(), until=optap.Elapsed(0.3))
    if not (child := os.fork()):
        os._exit(0 if tap.wait(20) and tap.reason == "elapsed" else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_run_async_racing_close_raises_the_sessions_own_error(session, monkeypatch):
    session.run_async(X).result()
    monkeypatch.setattr(optap.Publisher, "keep_run_open", lambda self: session.close())
    with pytest.raises(optap.SessionClosedError):
        session.run_async(X)


class Deadline(Exception):
    """What a service's SIGALRM handler raises."""


def at_every_moment(request, handler):
    """Run `request` again and again, calling `handler` at each point where Python runs signal handlers."""
    for moment in itertools.count():
        steps, fired = itertools.count(), []

        def hook(frame, what, argument, moment=moment, steps=steps, fired=fired):
            if (
                what in ("call", "c_return")
                and frame.f_code.co_filename != __file__
                and next(steps) == moment
            ):
                fired.append(frame)
                handler()

        error = None
        gc.disable()  # Python ignores an exception in a finalizer, which other tests' garbage may have
        sys.setprofile(hook)
        try:
            request()
        except BaseException as raised:
            error = type(raised)
        finally:
            sys.setprofile(None)
            gc.enable()
        if not fired:
            assert moment > 20
            return
        fired.clear()
        yield error


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, Deadline])
@pytest.mark.parametrize(
    "build", [models.accumulator, lambda: models.chain("NEG")], ids=["state", "no state"]
)
@pytest.mark.parametrize("observer", [optap.BufferedProfiler, Recorder])
def test_an_interruption_at_any_moment_reaches_the_caller_and_breaks_nothing(build, observer, interruption):
    def interrupt():
        raise interruption

    session = optap.Session(build())
    tap = session.attach(observer(), sample=optap.Every(1))
    for _ in range(3):
        session.run(X)
    for error in at_every_moment(lambda: session.run(X), interrupt):
        before = tap.runs
        session.run(X)
        assert (error, tap.runs, tap.error) == (interruption, before + 1, None)
    tap.detach()
    assert tap.wait(0)


def test_an_interruption_of_a_direct_run_leaves_the_log_sound(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with optap.Session(models.chain("NEG")) as session, optap.ArrowSink(tmp_path) as log:
        tap = session.attach(optap.TracingObserver(log), sample=optap.Every(1))
        for _ in range(3):
            session.run(X)
            log.flush()
        for error in at_every_moment(lambda: session.run(X), interrupt):
            before = tap.runs
            session.run(X)
            assert (error, tap.runs, tap.error) == (KeyboardInterrupt, before + 1, None)
        tap.detach()
        assert tap.wait(0)
    ids = optap.read_events(tmp_path)["event_id"].to_pylist()
    assert len(set(ids)) == len(ids) > 20 and log.statistics().error is None


def test_direct_runs_are_logged_like_any_other(tmp_path):
    def logged(folder, *others):
        with optap.Session(models.lookup()) as session, optap.ArrowSink(folder) as log:
            tap = session.attach(optap.TracingObserver(log), sample=optap.Every(2), until=optap.Runs(6))
            for other in others:
                session.attach(other)
            for number in range(20):
                with contextlib.suppress(optap.InferenceError):
                    session.run(models.ints(9 if number == 6 else 0))
                log.flush()
        assert tap.wait(0) and tap.runs == 6
        rows = optap.read_events(folder).to_pylist()
        tags = {row["event_id"]: row["tag"] for row in rows}
        columns = (
            "tag",
            "event_type",
            "metadata1",
            "metadata2",
            "status",
            "backend",
            "plan",
            "weight",
            "thread",
        )
        return [
            (tags.get(row["parent_id"]), *map(row.get, columns)) for row in rows if row["run"] is not None
        ]

    direct = logged(tmp_path / "direct")
    assert direct == logged(tmp_path / "general", optap.Observer())
    assert sum(row[1] == "invoke" for row in direct) == 6


def test_a_signal_handler_may_attach_detach_and_read_at_any_moment(session):
    def request():
        profilers.append(profiler := optap.BufferedProfiler())
        with session.attach(profiler, until=optap.Runs(1)), session.bus.run(), session.bus.scope("a"):
            pass

    def handler():
        session.attach(Recorder()).detach()
        lengths.append(len(profilers[-1].events))

    profilers, lengths = [optap.BufferedProfiler()], []
    assert set(at_every_moment(request, handler)) == {None}
    assert session.bus.idle and lengths[-1] and all(profiler.events for profiler in profilers[1:])
