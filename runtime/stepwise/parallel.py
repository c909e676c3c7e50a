"""The parallel executor."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import nullcontext, suppress
from contextvars import copy_context

from runtime.model.graph import Subgraph
from runtime.stepwise.executor import Channel, Executor
from runtime.stepwise.job import Job, Values
from runtime.stepwise.job_graph import JobGraph, ReadyJobs


class ParallelExecutor(Executor):
    """Runs independent jobs side by side, by rank.

    The caller's thread works too, and workers only help it. So a run finishes even if they are all busy or,
    after a fork, gone.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        jobs: Sequence[Job],
        values: Values,
        channel: Channel,
        graph: JobGraph,
        workers: futures.ThreadPoolExecutor,
    ) -> None:
        super().__init__(subgraph, jobs, values, channel)
        self._graph = graph
        self._workers = workers

    def _run_jobs(self) -> None:
        probe = self._channel.probe
        resume = probe.resumer() if probe else nullcontext

        def run_job(position: int) -> None:
            with resume():
                self._run_job(self.jobs[position])

        _Round(ReadyJobs(self._graph), run_job, self._workers).run()


class _Round:
    def __init__(
        self, ready: ReadyJobs, run_job: Callable[[int], None], workers: futures.ThreadPoolExecutor
    ) -> None:
        self._ready = ready
        self._run_job = run_job
        self._workers = workers
        self._changed = threading.Condition()
        self._running: set[int] = set()  # thread ids
        self._helpers_called = 0
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._work(waits=True)
        except BaseException as error:  # Ctrl-C between two jobs
            self._error = error
        with self._changed:  # no kernel may still be running when the plan is handed on
            self._running.discard(threading.get_ident())
            self._changed.wait_for(lambda: not self._running)
        if self._error:
            raise self._error

    def _work(self, *, waits: bool) -> None:
        thread, position = threading.get_ident(), None
        while True:
            with self._changed:
                if position is not None:
                    self._running.remove(thread)
                    self._ready.finish(position)
                    self._changed.notify()
                elif not waits:
                    self._helpers_called -= 1
                while waits and self._running and not self._ready:
                    self._changed.wait()
                if self._error or not self._ready:
                    return
                position = self._ready.take()
                self._running.add(thread)
                self._call_helpers()
            try:
                self._run_job(position)
            except BaseException as error:
                self._error = self._error or error

    def _call_helpers(self) -> None:
        with suppress(RuntimeError):  # the session has closed, or no thread can be started
            while self._helpers_called < len(self._ready):
                self._workers.submit(copy_context().run, self._work, waits=False)
                self._helpers_called += 1
