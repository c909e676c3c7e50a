"""Serves a tap's tensor observers from a copy of the model, off the request's thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from instrument import EventType, OptapError, Probe, Publisher, call_after_fork
from runtime.errors import PlanError
from runtime.planning.plans import TAPPED, Plan

TENSORS = int(EventType.TENSOR_EVENT)
MAX_WAITING_RUNS = 16


class BackgroundTwin:
    """Repeats observed requests on a plan that publishes tensors. Its outputs go to nobody.

    For a run that wants tensors, call `has_room`. If that is true, copy the inputs, serve the request, and if
    that succeeds call `submit` inside `with probe:`. The run ends once the twin has done its part.
    """

    def __init__(self, publisher: Publisher, build: Callable[[], Plan]) -> None:
        self.skipped_runs = 0
        self._publisher, self._build = publisher, build
        self._plan: Plan | None = None
        self._start()
        call_after_fork(self._after_fork)

    def ready(self) -> Plan:
        """Build the twin if there is none. Raises PlanError."""
        with self._building:
            try:
                self._plan = self._plan or self._build()
            except (OptapError, OSError, RuntimeError, ValueError) as error:
                raise PlanError(f"cannot build a twin to read tensors from: {error}") from error
            return self._plan

    def has_room(self, probe: Probe) -> bool:
        """If the twin is behind, count a skip, and take the run away from those who want its tensors."""
        if self._waiting < MAX_WAITING_RUNS:
            return True
        self.skipped_runs += 1
        probe.skip(TENSORS)
        return False

    def submit(self, request: Any) -> None:
        """Queue a request whose arrays nobody else will change."""
        if probe := self._publisher.keep_run_open():
            self._waiting += 1
            try:
                self._worker.submit(self._run, request, probe)
            except RuntimeError:  # it has closed, or Python is shutting down
                self._waiting -= 1
                probe.finish()

    def close(self) -> None:
        """Finish the requests that are waiting, and free the twin."""
        self._worker.shutdown(wait=not threading.current_thread().name.startswith("optap twin"))
        self._plan = None

    def _run(self, request: Any, probe: Probe) -> None:
        try:
            with probe:
                probe.wants, probe.wants_live = TENSORS, 0
                probe.set_plan(TAPPED)
                try:
                    self.ready().run(request, probe)
                except Exception as error:
                    probe.refuse(
                        TENSORS, PlanError(f"the twin fails where the application's model runs: {error}")
                    )
        finally:
            self._waiting -= 1
            if not any(
                s.hooks.mask & TENSORS for s in self._publisher.bus.routing.listeners(self._publisher)
            ):
                self._plan = None if not self._waiting else self._plan

    def _start(self) -> None:
        self._waiting, self._building = 0, threading.RLock()
        self._worker = ThreadPoolExecutor(1, "optap twin")

    def _after_fork(self) -> None:
        self._start()
