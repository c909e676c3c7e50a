"""Gives each run the cheapest plan that serves its audience, and sees that the answer stays the same."""

from __future__ import annotations

import os
import threading
from functools import partial
from time import perf_counter_ns
from typing import Any

from instrument import (
    EventType,
    ModelInfo,
    OptapError,
    Probe,
    UsageError,
    call_after_fork,
    raise_if_interruption,
)
from runtime.backends.base import Meter
from runtime.engines.base import Engine
from runtime.errors import InferenceError, ModelError, PlanError
from runtime.planning.plans import Plan
from runtime.serving.pool import PlanPool

_OPERATORS, _TENSORS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.TENSOR_EVENT)
_REFUSABLE = _OPERATORS, _TENSORS, int(EventType.TRIAL_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)

_COLD_AFTER_NS = 1_000_000_000


class Dispatcher:
    """Serves a model without state to any number of threads.

    A *twin* is any plan but the serving one. It runs for observers, and its outputs reach the caller only if
    they are sure to be the serving plan's.
    """

    max_instances = max(8, os.cpu_count() or 1)

    def __init__(self, engine: Engine, info: ModelInfo) -> None:
        self.engine, self.info = engine, info
        self.meter: Meter | None = None
        """Counts whole runs, for a model that lies on one backend."""
        self._serving = PlanPool(partial(_build, engine, engine.serving_plans[0]), self.max_instances)
        self._twins: dict[str, PlanPool] = {}
        self._building = threading.RLock()
        self._last = self._before_last = self._serving
        call_after_fork(self._after_fork)

    def ready_for(self, wants: int, wants_live: int) -> None:
        """Build the plan for an audience that wants these event types, if it is new. Raises PlanError."""
        self._pool_named(self.engine.plan_for(wants, wants_live))

    def run(self, request: Any, probe: Probe | None = None) -> Any:
        """Return the request's outputs. With a `probe`, also publish what it wants."""
        pool, label = self._serving, ""
        if probe is not None:
            name, label = self._choose(probe)
            if name not in self.engine.serving_plans:
                return self._run_beside(name, label, request, probe)
        start_ns = perf_counter_ns() if self.meter and self.meter.is_on else 0
        instance = pool.take()
        try:
            if probe is not None:
                was_displaced = pool is not self._last and pool is not self._before_last
                probe.set_plan(label, cold=was_displaced or not instance.last_run_ns)
            self._before_last, self._last, instance.last_run_ns = self._last, pool, 1
            return instance.plan.run(request, probe)
        except InferenceError as error:
            raise_if_interruption(error)
            raise
        finally:
            pool.give_back(instance)
            if start_ns and self.meter:
                self.meter.count(perf_counter_ns() - start_ns)

    def reset_state(self) -> None:
        """Do nothing, since there is no state."""

    def _choose(self, probe: Probe) -> tuple[str, str]:
        """Return the name of the plan for this run, and the name to log it under."""
        try:
            name = self.engine.plan_for(probe.wants, probe.wants_live)
        except PlanError as error:
            self._refuse(probe, error)
            name = self.engine.serving_plans[0]
        # Hooks between operators, and reading tensors, change the operators' times.
        label = name + "-live" if probe.wants_live & _OPERATORS else name
        is_mixed = probe.wants & _OPERATORS and probe.wants & _TENSORS and "tapped" not in name
        return name, label + "-tapped" if is_mixed else label

    def _run_beside(self, name: str, label: str, request: Any, probe: Probe) -> Any:
        """Run a twin for the observers and, unless that gives the answer, the serving plan for the caller."""
        start_ns = perf_counter_ns()
        try:
            outputs, is_answer = self._run_twin(self._pool_named(name), request, probe, label)
        except (InferenceError, PlanError) as error:
            raise_if_interruption(error)
            if isinstance(error, InferenceError) and not self.engine.is_repeatable:
                raise
            answer = Dispatcher.run(self, request)  # this raises if the request itself is at fault
            self._twins.pop(name, None)
            broken = PlanError(f"the {name} plan fails where the serving plan runs: {error}")
            self._refuse(probe, error if isinstance(error, PlanError) else broken)
            return answer
        if is_answer and self.meter and self.meter.is_on:
            self.meter.count(perf_counter_ns() - start_ns)
        return outputs if is_answer else Dispatcher.run(self, request)

    def _run_twin(self, pool: PlanPool, request: Any, probe: Probe, label: str) -> tuple[Any, bool]:
        """Return the twin's outputs, and whether they are the answer."""
        instance = pool.take()
        try:
            has_rested = perf_counter_ns() - instance.last_run_ns > _COLD_AFTER_NS
            probe.set_plan(label, cold=has_rested or pool not in (self._last, self._before_last))
            self._before_last, self._last = self._last, pool
            return self._run_on(instance.plan, request, probe)
        finally:
            instance.last_run_ns = perf_counter_ns()
            pool.give_back(instance)

    def _run_on(self, twin: Plan, request: Any, probe: Probe) -> tuple[Any, bool]:
        return twin.run(request, probe), twin.gives_answer or not self.engine.is_repeatable

    def _pool_named(self, name: str) -> PlanPool:
        if name in self.engine.serving_plans:
            return self._serving
        if (pool := self._twins.get(name)) is None:
            with self._building:
                build = partial(_build, self.engine, name)
                pool = self._twins.get(name) or PlanPool(build, self.max_instances, grows_aside=True)
                self._twins[name] = pool
        return pool

    def _refuse(self, probe: Probe, error: PlanError) -> None:
        """End the subscriptions in this run that want what the serving plan cannot give."""
        raise_if_interruption(error)
        probe.refuse(sum(wants for wants in _REFUSABLE if not self._serves(wants, probe.wants_live)), error)

    def _serves(self, wants: int, wants_live: int) -> bool:
        try:
            return self.engine.plan_for(wants, wants & wants_live) in self.engine.serving_plans
        except PlanError:
            return False

    def _after_fork(self) -> None:
        self._building = threading.RLock()
        for pool in (self._serving, *self._twins.values()):
            pool.after_fork(drops_instances=self.engine.has_threads)


class StatefulDispatcher(Dispatcher):
    """Serves one request at a time. The state lives in the serving instance, and a twin gets a copy."""

    max_instances = 1

    def __init__(self, engine: Engine, info: ModelInfo) -> None:
        super().__init__(engine, info)
        self._holder = self._serving.take().plan
        self._initial = self._holder.read_state()
        self._turn = threading.RLock()
        self._is_running = False

    def run(self, request: Any, probe: Probe | None = None) -> Any:
        with self._turn:
            self._take_turn()
            try:
                self._is_running = True
                return super().run(request, probe)
            finally:
                self._is_running = False

    def reset_state(self) -> None:
        """Return the model to the state that it was built with."""
        with self._turn:
            self._take_turn()
            if self.engine.state == "movable":
                self._holder.write_state(self._initial)
            else:
                self._serving = PlanPool(partial(_build, self.engine, self.engine.serving_plans[0]), 1)
                self._holder = self._serving.take().plan

    def _take_turn(self) -> None:
        if self._is_running:
            raise UsageError(
                "a model with state cannot be run or reset from inside its own run; use on_run_end"
            )
        instance = self._serving.take()
        if instance.plan is not self._holder:  # a forked child has built its own
            instance.plan.write_state(self._holder.read_state())
            self._holder = instance.plan
            self._serving.give_back(instance)

    def _run_on(self, twin: Plan, request: Any, probe: Probe) -> tuple[Any, bool]:
        twin.write_state(self._holder.read_state())
        outputs, is_answer = super()._run_on(twin, request, probe)
        if is_answer:
            self._holder.write_state(twin.read_state())
        return outputs, is_answer

    def _after_fork(self) -> None:
        super()._after_fork()
        self._turn, self._is_running = threading.RLock(), False


def _build(engine: Engine, name: str) -> Plan:
    """Failing to build the serving plan is a ModelError, and failing to build any other a PlanError."""
    try:
        return engine.build(name)
    except Exception as error:
        raise_if_interruption(error)
        kind = ModelError if name in engine.serving_plans else PlanError
        cause = error if isinstance(error, OptapError | RuntimeError | ValueError) else repr(error)
        raise kind(f"cannot build the {name} plan of {engine.describe().name}: {cause}") from error
