"""The threads behind `Session.run_async`."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

from instrument.core.publisher import Publisher
from instrument.places import current_place, holding_run, resumed_at
from runtime.errors import SessionClosedError
from runtime.graph.model import Array
from runtime.serving.package import Runner


class BackgroundRuns:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork takes no threads along
        self._is_closed = False

    def submit(
        self, runner: Runner, subgraph: int, inputs: Sequence[Array], *, in_order: bool
    ) -> Future[list[Array]]:
        """A run that the caller is in stays open until this one has joined it and ended."""
        if self._is_closed:
            raise SessionClosedError
        bus, release = self._publisher.bus, ExitStack()
        place = current_place(bus)
        release.enter_context(holding_run(place))
        once = threading.Lock()

        def let_go(*_: object) -> None:
            if once.acquire(blocking=False):
                release.close()

        def run() -> list[Array]:
            self._publisher.count_inference()
            try:
                with resumed_at(place):
                    return self._publisher.serve(runner.info, runner.run, subgraph, inputs)
            finally:
                let_go()  # before the result is out, so that whoever waits for it finds the run complete

        workers = 1 if in_order else os.cpu_count()
        pool = self._pools.setdefault(os.getpid(), ThreadPoolExecutor(workers, "optap run"))
        try:
            future = pool.submit(run)
        except BaseException:
            let_go()
            raise
        future.add_done_callback(let_go)  # if it is cancelled
        return future

    def close(self) -> None:
        self._is_closed = True
        if pool := self._pools.get(os.getpid()):
            with suppress(RuntimeError):  # closed from one of these threads, which cannot wait for itself
                pool.shutdown()
