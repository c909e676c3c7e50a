"""Serves a tap's tensor observers from a copy of the model, off the request's thread."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import suppress
from typing import Any

from instrument import EventType, OptapError, Probe, Publisher, call_after_fork
from runtime.errors import PlanError
from runtime.plans import TAPPED, Plan


def return_freed_memory() -> None:
    """Call this after freeing a copy of a model. It takes milliseconds, so never call it inside a request.

    glibc keeps freed pages for the thread that used them, so each recording would leave the process larger.
    With any other C library this does nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


TENSORS = int(EventType.TENSOR_EVENT)
MAX_WAITING_RUNS = 16
SWEEP_PERIOD_S = 10.0


class BackgroundTwin:
    """Repeats observed requests on a plan that publishes tensors. Its outputs go to nobody.

    For a run that wants tensors, call `has_room`. If that is true, copy the inputs, serve the request, and if
    that succeeds call `submit` inside `with probe:`. The run ends once the twin has done its part.
    """

    _sweeper: threading.Timer | None

    def __init__(self, publisher: Publisher, build: Callable[[], Plan]) -> None:
        self.skipped_runs = 0
        self._publisher, self._build = publisher, build
        self._plan: Plan | None = None
        self._is_closed = False
        self._start()
        call_after_fork(self._after_fork)

    def ready(self) -> Plan:
        """Build the twin if there is none. Raises PlanError."""
        with self._building:
            try:
                plan = self._plan = self._plan or self._build()
            except (OptapError, OSError, RuntimeError, ValueError) as error:
                raise PlanError(f"cannot build a twin to read tensors from: {error}") from error
            self._sweep_later()
            return plan

    def has_room(self, probe: Probe) -> bool:
        """If the twin is behind, count a skip, and take the run away from those who want its tensors."""
        if self._waiting < MAX_WAITING_RUNS:
            return True
        self.skip(probe)
        return False

    def skip(self, probe: Probe) -> None:
        """Count a run that the twin will not repeat, and take it away from those who want its tensors."""
        self.skipped_runs += 1
        probe.skip(TENSORS)

    def submit(self, request: Any) -> None:
        """Queue a request whose arrays nobody else will change."""
        if not (probe := self._publisher.keep_run_open()):
            return
        run, done = probe.run, threading.Event()
        self._waiting += 1
        try:
            self._worker.submit(self._run, request, probe, done)
            run.deferred += (done,)  # only now, or a signal handler might wait for work that was never queued
        except RuntimeError:  # it has closed, or Python is shutting down
            self._waiting -= 1
            self.skipped_runs += 1
            probe.finish()

    def drain(self) -> None:
        """Finish the requests that are waiting."""
        if self._waiting and threading.get_ident() != self._worker_id:
            with suppress(RuntimeError):  # it has closed, or Python is shutting down
                self._worker.submit(int).result()

    def close(self) -> None:
        """Finish the requests that are waiting, and free the twin."""
        self._is_closed = True
        self._worker.shutdown(wait=threading.get_ident() != self._worker_id)
        if self._sweeper:
            self._sweeper.cancel()
        self._free_if_unwanted()

    def _run(self, request: Any, probe: Probe, done: threading.Event) -> None:
        self._worker_id = threading.get_ident()
        try:
            with probe:
                probe.wants, probe.wants_live = TENSORS, 0
                probe.set_plan(TAPPED)
                try:
                    (self._plan or self.ready()).run(request, probe)
                except Exception as error:
                    probe.refuse(
                        TENSORS, PlanError(f"the twin fails where the application's model runs: {error}")
                    )
        finally:
            self._waiting -= 1
            self._free_if_unwanted()
            done.set()

    def _free_if_unwanted(self) -> None:
        listeners = () if self._is_closed else self._publisher.bus.routing.listeners(self._publisher)
        if not (self._waiting or any(s.hooks.mask & TENSORS for s in listeners)):
            self._plan = None

    def _sweep_later(self) -> None:
        """An observer may leave between two runs, and nobody is told of that."""
        if self._plan and not (self._sweeper or self._is_closed):
            sweep = weakref.WeakMethod(self._sweep)
            self._sweeper = threading.Timer(SWEEP_PERIOD_S, lambda: (method := sweep()) and method())
            self._sweeper.daemon = True
            with suppress(RuntimeError):  # Python is shutting down
                self._sweeper.start()

    def _sweep(self) -> None:
        self._sweeper = None
        self._free_if_unwanted()
        if self._plan is None:
            return_freed_memory()
        self._sweep_later()

    def _start(self) -> None:
        self._waiting, self._worker_id, self._building = 0, 0, threading.RLock()
        self._worker = futures.ThreadPoolExecutor(1, "optap twin")
        self._sweeper = None

    def _after_fork(self) -> None:
        if self._waiting:  # a thread that is gone may hold its locks, so it can be neither used nor freed
            self._inherited, self._plan = (getattr(self, "_inherited", None), self._plan), None
        self._start()
