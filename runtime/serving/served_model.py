"""The model that a prepared session serves, which may be replaced between two runs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from instrument import Observer
from instrument.core.publisher import Publisher
from instrument.errors import UsageError
from instrument.forking import renew_after_fork
from runtime.errors import PlanError, SessionClosedError
from runtime.formats.loading import load_model
from runtime.graph.package import Package
from runtime.inputs.signature import signatures_of
from runtime.serving.counters import LoadedCounters
from runtime.serving.package import Runner
from runtime.serving.preparation import Prepared
from runtime.serving.telemetry import report_failed_prepare, report_prepared


class ServedModel:
    """Safe for any number of threads. Runs in flight finish on the model that they began with."""

    def __init__(self, publisher: Publisher, prepare: Callable[[Package], Prepared]) -> None:
        self.publisher = publisher
        self.runner: Runner | None = None
        """None whenever `current` has work to do first."""
        self.renewals = 0
        """How often the weights have changed."""
        self._prepare = prepare
        self._prepared: Prepared | None = None
        self._counted: LoadedCounters | None = None
        self._renewal: Callable[[], bytes] | None = None
        self._lock = threading.RLock()
        renew_after_fork(self)

    @property
    def is_closed(self) -> bool:
        return self._prepared is None

    def current(self) -> Prepared:
        with self._lock:
            if self._prepared is None:
                raise SessionClosedError
            if self._renewal:
                renewed = self.prepare(_package_of(self._renewal(), self._prepared.package.models[0].name))
                self._renewal = None
                self.serve(renewed)
            return self._prepared

    def prepare(self, package: Package) -> Prepared:
        """With the session's settings, and without touching what serves."""
        try:
            return self._prepare(package)
        except Exception:
            report_failed_prepare(self.publisher)
            raise

    def serve(self, prepared: Prepared) -> None:
        """From the next run on. Observers stay, and get their plans first."""
        bus = self.publisher.bus
        with self._lock:
            for subscription in bus.subscriptions:
                is_ours = subscription.publisher in (None, self.publisher)
                if is_ours and (error := build_plan_for(prepared.runner, subscription.observer)):
                    subscription.fail(error)
            self._replace(prepared, LoadedCounters(bus.counters, prepared))
            report_prepared(self.publisher, prepared)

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
        package = _package_of(content, name)
        signatures = signatures_of(package)
        for key, old in signatures_of(serving.package).items():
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
            self._replace(None, None)

    def _replace(self, prepared: Prepared | None, counted: LoadedCounters | None) -> None:
        old_prepared, old_counted = self._prepared, self._counted
        self._prepared, self._counted = prepared, counted
        self.runner = prepared.runner if prepared else None
        if old_prepared and old_counted:
            old_counted.unload()
            old_prepared.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def build_plan_for(runner: Runner, observer: Observer) -> PlanError | None:
    try:
        runner.ready_for(int(observer.mask))
    except PlanError as error:
        return error
    return None


def _package_of(content: bytes, name: str) -> Package:
    return Package((replace(load_model(content), name=name),))
