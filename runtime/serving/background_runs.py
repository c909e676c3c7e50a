"""The threads behind `Session.run_async`."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any

from instrument import Publisher
from runtime.errors import SessionClosedError


class BackgroundRuns:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._pools: dict[int, futures.ThreadPoolExecutor] = {}  # by process: a fork has no threads
        self._is_closed = False

    def submit(self, serve: Callable[[], Any], *, in_order: bool) -> futures.Future[Any]:
        """Call `serve` on another thread, in the caller's context. The caller's run stays open till then."""
        pool = self._pools.get(pid := os.getpid()) or futures.ThreadPoolExecutor(
            1 if in_order else os.cpu_count(), "optap run"
        )
        pool = self._pools.setdefault(pid, pool)
        if self._is_closed:
            raise SessionClosedError
        hold = self._publisher.keep_run_open()

        def run() -> Any:
            with (
                hold or nullcontext()
            ):  # it ends before the result is out, so a waiter finds the run complete
                return serve()

        future: futures.Future[Any] = futures.Future()
        try:
            future = pool.submit(copy_context().run, run)
        except RuntimeError as error:
            future.cancel()
            raise SessionClosedError if self._is_closed else error from None
        finally:
            if hold:
                future.add_done_callback(lambda _: hold.finish())  # in case it is cancelled
        return future

    def close(self) -> None:
        self._is_closed = True
        if pool := self._pools.get(os.getpid()):
            with suppress(RuntimeError):  # closed from one of these threads, which cannot wait for itself
                pool.shutdown()
