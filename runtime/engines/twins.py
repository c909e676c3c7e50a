"""The life of a twin: it is built when an observer needs it, and freed some time after the last one left.

A *twin* is any plan but the one that serves. A session runs its twins on the request's thread, and a tap runs
its one twin on a thread of its own.
"""

from __future__ import annotations

import ctypes
import logging
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from instrument import (
    ONLY_SCANS,
    SCANS,
    EventType,
    OptapError,
    Probe,
    Publisher,
    call_after_fork,
    raise_if_interruption,
)
from runtime.engines.answers import FINE, Answer, are_finite
from runtime.errors import PlanError
from runtime.model.graph import Array
from runtime.plans import TAPPED, Plan

_log = logging.getLogger("optap")

HandOver = Callable[[Answer], None]
"""Gives a twin a run that has succeeded, with the outputs that the application got."""

MAX_WAITING_RUNS = 16
MAX_BAD_RUNS_BYTES, _RUN_BYTES = 2**28, 2**14
"""Runs with bad outputs may wait beyond that, up to this size. Each takes the second and its arrays."""
SESSION_SWEEP_S, TAP_SWEEP_S = 15.0, 5.0

_TENSORS = int(EventType.TENSOR_EVENT)
_MAX_DIFFERENCES_IN_A_ROW = 3
_DIFFERS = (
    "the twin answers differently from the application's model, which seems to have other weights than its"
    " file; save those in a file and load that"
)
_Built = TypeVar("_Built")


class Twins(Generic[_Built]):
    """The twins of one model, by name. Any thread may use it.

    While it has any, a timer frees those that neither a run nor an observer has needed for a whole period.
    """

    def __init__(self, publisher: Publisher, build: Callable[[str], _Built], period_s: float) -> None:
        self.built: dict[str, _Built] = {}
        self._publisher, self._build, self._period_s = publisher, build, period_s
        self._needed: set[str] = set()
        self._is_closed = False
        self._building = threading.RLock()
        self._sweeper: threading.Timer | None = None
        call_after_fork(self._after_fork)

    def get(self, name: str) -> _Built:
        """Return the twin with this name, which is built now if there is none."""
        self._needed.add(name)
        if (twin := self.built.get(name)) is None or not self._sweeper:
            with self._building:
                twin = self.built[name] = self.built.get(name) or self._build(name)
                self._sweep_later()
        return twin

    def close(self) -> None:
        """Stop the timer. The twins stay, for the runs that are in flight."""
        self._is_closed = True
        if self._sweeper:
            self._sweeper.cancel()

    def _sweep_later(self) -> None:
        """An observer may leave between two runs, and nobody is told of that."""
        if self.built and not (self._sweeper or self._is_closed):
            sweep = weakref.WeakMethod(self._sweep)
            timer = threading.Timer(self._period_s, lambda: (method := sweep()) and method())
            timer.daemon = True
            with suppress(RuntimeError):  # Python is shutting down
                timer.start()
                self._sweeper = timer

    def _sweep(self) -> None:
        for subscription in self._publisher.bus.routing.listeners(self._publisher):
            self._publisher.prepare_for(subscription)  # which gets each twin that it needs
        with self._building:
            needed, self._needed, self._sweeper = self._needed, set(), None
            self.built = {name: twin for name, twin in self.built.copy().items() if name in needed}
            self._sweep_later()
        if not self.built:
            _return_freed_memory()

    def _after_fork(self) -> None:
        self._building, self._sweeper = threading.RLock(), None


class Twin:
    """Repeats a tap's observed requests on a plan that publishes tensors.

    It publishes a run only if its outputs agree with the application's, as they do with the same weights.
    """

    def __init__(self, publisher: Publisher, build: Callable[[], Plan]) -> None:
        self._publisher, self._twins = publisher, Twins(publisher, lambda _: build(), TAP_SWEEP_S)
        self._is_closed = False
        self._inherited: list[Plan] = []
        self._has_agreed, self._has_warned, self._differences_in_a_row = False, False, 0
        self.skipped_runs = 0
        """How many runs the tensor observers missed because it was behind, had no inputs, or disagreed."""
        self._start()
        call_after_fork(self._after_fork)

    def ready(self) -> Plan:
        """Build its plan if it has none. Raises PlanError."""
        try:
            return self._twins.get(TAPPED)
        except (OptapError, OSError, RuntimeError, ValueError) as error:
            raise PlanError(f"cannot build a twin to read tensors from: {error}") from error

    def reserve(
        self, probe: Probe, copy_inputs: Callable[[], Any], *, is_scanned: bool = False
    ) -> HandOver | None:
        """Call this before a run that wants tensors, and call the result once that run has succeeded.

        `copy_inputs` returns a request for the plan, whose arrays nobody else will change. If it raises or
        returns None, or if the twin is behind, those observers skip the run. But those who look for NaN still
        get a run whose outputs are bad and, if it `is_scanned` by the engine, do not depend on the twin.
        """
        has_room, request = len(self._waiting) < MAX_WAITING_RUNS, None
        try:
            if has_room or (probe.wants & SCANS and not is_scanned):
                request = copy_inputs()
        except Exception as error:  # the engine itself tells the caller what is wrong with such inputs
            raise_if_interruption(error)
        if has_room and request is not None:
            return partial(self._submit, probe, request, is_scanned)
        spares_scans = is_scanned or request is not None
        if not (spares_scans and probe.wants & ONLY_SCANS):
            self.skipped_runs += 1
            probe.skip(_TENSORS, spares_scans=spares_scans)
        return None if request is None else partial(self._submit_if_bad, probe, request)

    def drain(self) -> None:
        """Finish the requests that are waiting."""
        if self._waiting and threading.get_ident() != self._worker_id:
            with suppress(RuntimeError):  # it has closed, or Python is shutting down
                self._worker.submit(int).result()

    def close(self) -> None:
        """Finish the requests that are waiting, and free the plan."""
        self._is_closed = True
        self._worker.shutdown(wait=threading.get_ident() != self._worker_id)
        self._twins.close()
        self._free_if_unwanted()

    def _submit_if_bad(self, caller: Probe, request: Any, answer: Answer) -> None:
        """Outputs may hold -inf in every run on purpose, so those must leave room for the others."""
        if not are_finite(answer.outputs):
            is_mask_like = all((each < math.inf).all() for each in answer.outputs if each.dtype.kind == "f")
            if sum(self._waiting.copy().values()) < MAX_BAD_RUNS_BYTES / (16 if is_mask_like else 1):
                self._submit(caller, request, False, answer)
                return
        caller.skip(_TENSORS)
        self.skipped_runs += bool(caller.wants & ONLY_SCANS)  # or else it has been counted

    def _submit(self, caller: Probe, request: Any, is_scanned: bool, answer: Answer) -> None:
        probe, done = None, threading.Event()
        try:
            with caller.resumer()():
                probe = self._publisher.keep_run_open()
            if probe:
                self._waiting[probe] = _RUN_BYTES + _size_bytes([request, answer.outputs])
                self._worker.submit(self._run, request, answer, probe, is_scanned, done)
                # Only now, or a signal handler might wait for work that was never queued.
                run: Any = probe.run
                run.deferred += (done,)
        except BaseException as error:
            if probe:
                self._waiting.pop(probe, None)
                probe.finish()
            if not isinstance(error, RuntimeError):  # that one says it has closed, or Python is shutting down
                raise
            raise_if_interruption(error)
            self.skipped_runs += 1

    def _run(
        self, request: Any, answer: Answer, probe: Probe, is_scanned: bool, done: threading.Event
    ) -> None:
        self._worker_id = threading.get_ident()
        try:
            with probe:
                is_needed = not (is_scanned and probe.wants & ONLY_SCANS)
                probe.wants, probe.wants_live = _TENSORS, 0
                probe.set_plan(TAPPED)
                try:
                    if probe in self._waiting:
                        agrees = partial(self._agrees, answer) if is_needed else answer.is_matched_by
                        self.ready().run_if_accepted(request, probe, agrees)
                except PlanError as error:
                    probe.refuse(_TENSORS, error, spares_scans=is_scanned)
                except Exception as error:
                    problem = f"the twin fails where the application's model runs: {error}"
                    probe.refuse(_TENSORS, PlanError(problem), spares_scans=is_scanned)
        finally:
            self._waiting.pop(probe, None)
            self._free_if_unwanted()
            done.set()

    def _agrees(self, answer: Answer, outputs: Sequence[Array]) -> bool:
        """A near tie may tip a run now and then, which is left out. Raises PlanError if it is more."""
        if answer.is_matched_by(outputs):
            self._has_agreed, self._differences_in_a_row = True, 0
            return True
        self.skipped_runs += 1
        self._differences_in_a_row += 1
        is_plain = (answer.tolerance == FINE and not self._has_agreed) or not are_finite(answer.outputs)
        if is_plain or self._differences_in_a_row >= _MAX_DIFFERENCES_IN_A_ROW:
            raise PlanError(_DIFFERS)
        if not self._has_warned:
            self._has_warned = True
            _log.warning("tensor observers miss the runs in which the twin answers differently")
        return False

    def _free_if_unwanted(self) -> None:
        listeners = () if self._is_closed else self._publisher.bus.routing.listeners(self._publisher)
        if not (self._waiting or any(s.hooks.mask & _TENSORS for s in listeners)):
            self._twins.built.clear()

    def _start(self) -> None:
        self._waiting: dict[Probe, int] = {}
        """The runs that it has yet to finish, each with its size in bytes."""
        self._worker_id = 0
        self._worker = futures.ThreadPoolExecutor(1, "optap twin")

    def _after_fork(self) -> None:
        if self._waiting:  # a thread that is gone may hold its locks, so it can be neither used nor freed
            self._inherited += self._twins.built.values()
            self._twins.built.clear()
        self._start()


def _size_bytes(value: Any) -> int:
    return sum(map(_size_bytes, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)


def _return_freed_memory() -> None:
    """Give it back to the operating system. That takes milliseconds, so never do it inside a request.

    glibc keeps freed pages for the thread that used them, so each recording would leave the process larger.
    With any other C library this does nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
