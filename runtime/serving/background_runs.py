"""The threads behind `Session.run_async`."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any

from instrument import Publisher
from runtime.errors import SessionClosedError


class BackgroundRuns:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork takes no threads along
        self._is_closed = False

    def submit(self, serve: Callable[[], Any], *, in_order: bool) -> Future[Any]:
        """Call `serve` on another thread, in the caller's context. The caller's run stays open till then."""
        pool = self._pools.get(pid := os.getpid()) or ThreadPoolExecutor(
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

        future: Future[Any] = Future()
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
