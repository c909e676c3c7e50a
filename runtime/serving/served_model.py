"""The model that a prepared session serves, which may be replaced between two runs."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import nullcontext, suppress
from contextvars import copy_context
from typing import Any

from instrument import Bus, EventType, Publisher, Status, TelemetrySource, UsageError, call_after_fork
from runtime.engines.base import Setup
from runtime.engines.registry import EngineRegistry
from runtime.errors import SessionClosedError
from runtime.model.loading import ModelFile
from runtime.serving.counters import count_load
from runtime.serving.dispatcher import Runner
from runtime.serving.package import Package, Prepared

_INTERPRETER = TelemetrySource.INTERPRETER


class ServedModel:
    """Safe for any number of threads. Runs in flight finish on the model that they began with."""

    def __init__(self, bus: Bus, engines: EngineRegistry) -> None:
        # A subscription holds its publisher, which therefore must not keep the model alive.
        ready_for = weakref.WeakMethod(self._ready_for)
        self.publisher = Publisher(bus, prepare=lambda *wants: (method := ready_for()) and method(*wants))
        self.setup: Setup
        """The session sets it before the first `prepare`."""
        self._bus, self._engines = bus, engines
        self._next_runner: Runner | None = None
        self.runner: Runner | None = None
        """None whenever `current` has work to do first."""
        self.renewals = 0
        """How often the weights have changed."""
        self._prepared: Prepared | None = None
        self._count_unload: Callable[[], object] | None = None
        self._renewal: Callable[[], bytes] | None = None
        self._lock = threading.RLock()
        call_after_fork(self._after_fork)

    @property
    def is_closed(self) -> bool:
        return self._prepared is None

    def current(self) -> Prepared:
        with self._lock:
            if self._prepared is None:
                raise SessionClosedError
            if self._renewal:
                renewed = self.prepare(self._package_of(self._renewal(), self._prepared.descriptions[0].name))
                self._renewal = None
                self.serve(renewed)
            return self._prepared

    def prepare(self, package: Package) -> Prepared:
        """Prepare a package with the session's settings, without touching what serves."""
        try:
            return Prepared(package, self.setup, self.publisher)
        except Exception:
            with self.publisher.announcing():
                metric = _INTERPRETER.metric(Status.ERROR)
                self._bus.add_event("Prepare", EventType.TELEMETRY_EVENT, metric, -1)
            raise

    def serve(self, prepared: Prepared) -> None:
        """Serve it from the next run on. Observers stay, and their plans are built first."""
        with self._lock:
            self._next_runner = prepared.runner
            for subscription in self._bus.routing.listeners(self.publisher):
                self.publisher.prepare_for(subscription)
            self._replace(prepared)
            self.publisher.model = prepared.runner.info
            self._report(prepared)

    def renew_from(self, content: Callable[[], bytes]) -> None:
        """The model has new weights. They are compiled only when a run needs them."""
        with self._lock:
            self._renewal, self.runner = content, None
            self.renewals += 1

    def refuse_renewed_since(self, renewals: int) -> None:
        if self.renewals != renewals:
            raise UsageError("the session was trained meanwhile; start again, from its new weights")

    def swap_in(self, content: bytes, name: str, *, renewals: int | None = None) -> None:
        """Serve another model that has the same inputs and outputs.

        It is refused if it was made at a count of `renewals` that has since passed.
        """
        serving = self.current()
        if serving.is_stateful:
            raise UsageError(
                "a model with state cannot be swapped while it serves, since the state would be lost"
            )
        package = self._package_of(content, name)
        signatures = package.signatures
        for key, old in serving.package.signatures.items():
            if key not in signatures or not old.matches(signatures[key]):
                raise UsageError(f"{name} does not have the inputs and outputs of the model that is serving")
        prepared = self.prepare(package)
        with self._lock:
            try:
                self.current()  # it may have closed meanwhile
                if renewals is not None:
                    self.refuse_renewed_since(renewals)
            except BaseException:
                prepared.close()
                raise
            self.serve(prepared)

    def close(self) -> None:
        with self._lock:
            self._replace(None)

    def _replace(self, prepared: Prepared | None) -> None:
        old, count_unload = self._prepared, self._count_unload
        self._count_unload = count_load(self._bus.counters, prepared) if prepared else None
        self._prepared = prepared
        self.runner = self._next_runner = prepared.runner if prepared else None
        if old and count_unload:
            count_unload()
            old.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def _ready_for(self, wants: int, wants_live: int) -> None:
        if runner := self._next_runner:
            runner.ready_for(wants, wants_live)

    def _report(self, prepared: Prepared) -> None:
        """Publish the settings of the model and of each backend, and that preparing went well."""
        descriptions, add_event = prepared.descriptions, self._bus.add_event
        models = [{"name": model.name, "hash": model.hash, **model.facts} for model in descriptions]
        data: dict[str, Any] = {"source": _INTERPRETER, **prepared.runner.info.properties, "models": models}
        settings = [("Prepare", EventType.TELEMETRY_REPORT_SETTINGS, data)]
        with self.publisher.announcing():
            for name, properties, _, source, _ in prepared.backends:
                operators = sum(op.backend == name for model in descriptions for op in model.operators)
                data = {"source": source, "backend": name, "operators": operators, **properties}
                settings.append((name, EventType.TELEMETRY_DELEGATE_REPORT_SETTINGS, data))
                metric = source.metric(Status.OK)
                add_event("ModifyGraphWithDelegate", EventType.TELEMETRY_DELEGATE_EVENT, metric, -1)
            add_event("Prepare", EventType.TELEMETRY_EVENT, _INTERPRETER.metric(Status.OK), -1)
        self.publisher.announce(settings)

    def _package_of(self, content: bytes, name: str) -> Package:
        return Package([self._engines.open(ModelFile(name, content))])


class BackgroundRuns:
    """The threads behind `Session.run_async`."""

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
        kept = self._publisher.keep_run_open()

        def run() -> Any:
            with kept or nullcontext():  # it ends before the result is out, so a waiter finds the run whole
                return serve()

        future: futures.Future[Any] = futures.Future()
        try:
            future = pool.submit(copy_context().run, run)
        except RuntimeError as error:
            future.cancel()
            raise SessionClosedError if self._is_closed else error from None
        finally:
            if kept:
                future.add_done_callback(lambda _: kept.finish())  # in case it is cancelled
        return future

    def close(self) -> None:
        self._is_closed = True
        if pool := self._pools.get(os.getpid()):
            with suppress(RuntimeError):  # closed from one of these threads, which cannot wait for itself
                pool.shutdown()
