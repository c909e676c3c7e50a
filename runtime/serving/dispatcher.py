"""Gives each run the cheapest plan that serves its audience, and sees that the answer stays the same."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple
from weakref import WeakSet

from instrument import (
    WAITING_COUNTER,
    EventType,
    ModelInfo,
    OptapError,
    Probe,
    Reading,
    UsageError,
    call_after_fork,
    raise_if_interruption,
)
from runtime.engines.base import Engine
from runtime.errors import InferenceError, ModelError, PlanError, engine_message
from runtime.plans import TAPPED, Plan
from runtime.stepwise.backend import Meter

_log = logging.getLogger("optap")

_RECHECK_S = 0.05


class Instance:
    """A place in a pool. If an interrupt makes a caller drop it, it is freed and the place opens again."""

    plan: Plan
    last_run_ns = 0
    """Zero until it has run."""


class PlanPool:
    """Grows on demand up to `limit` instances. Beyond that, callers wait their turn.

    With a limit of 1, or a plan that is thread-safe, all callers get the same instance. With `grows_aside`,
    new instances are built on another thread, and the caller takes whichever is free first.
    """

    def __init__(self, build: Callable[[], Plan], limit: int, *, grows_aside: bool = False) -> None:
        self._build, self._limit, self._grows_aside = build, limit, grows_aside
        first = Instance()
        first.plan = build()
        self._instances = WeakSet([first])
        self._is_shared = limit == 1 or first.plan.is_thread_safe
        self._shared = first if self._is_shared else None
        self._idle = [] if self._is_shared else [first]
        self._waiting = 0
        self._wakings: SimpleQueue[None] = SimpleQueue()

    def take(self) -> Instance:
        """Return the most recently used idle instance, whose memory is the likeliest to be in cache."""
        try:
            return self._shared or self._idle.pop()
        except IndexError:
            return self._grow_or_wait()

    def give_back(self, instance: Instance) -> None:
        if self._is_shared:
            self._shared = instance
        else:
            self._idle.append(instance)
        if self._waiting:
            self._wakings.put(None)

    def after_fork(self, *, drops_instances: bool) -> None:
        """Free the places of instances that other threads were running, or with `drops_instances` of all."""
        if drops_instances:
            for instance in self._instances:  # freeing one would wait for threads that the child lacks
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance.plan))
            self._idle, self._shared = [], None
        self._instances = WeakSet(filter(None, [*self._idle, self._shared]))
        self._waiting, self._wakings = 0, SimpleQueue()

    def _grow_or_wait(self) -> Instance:
        has_asked = False
        try:
            self._waiting += 1
            while True:
                with suppress(IndexError):
                    return self._shared or self._idle.pop()
                if not has_asked and len(self._instances) < (1 if self._is_shared else self._limit):
                    instance, has_asked = Instance(), True
                    self._instances.add(instance)
                    if not self._grows_aside or len(self._instances) == 1:
                        instance.plan = self._build()
                        return instance
                    threading.Thread(
                        target=self._grow, args=[instance], name="optap plan", daemon=True
                    ).start()
                    del instance
                with suppress(Empty):
                    self._wakings.get(timeout=_RECHECK_S)
                has_asked = has_asked and bool(self._instances)
        finally:
            self._waiting -= 1

    def _grow(self, instance: Instance) -> None:
        try:
            instance.plan = self._build()
        except Exception as error:
            self._limit = max(1, len(self._instances) - 1)
            _log.warning("observed requests will take turns: %s", error)
        else:
            self.give_back(instance)


_OPERATORS, _TENSORS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.TENSOR_EVENT)
_REFUSABLE = _OPERATORS, _TENSORS, int(EventType.TRIAL_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)

_TIMES = _OPERATORS | int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)

_NOTABLE_WAIT_NS = 4_000_000  # a busy thread keeps the interpreter lock for 5 ms
_COLD_AFTER_NS = 1_000_000_000


Witness = Callable[[Plan, Any], Any] | None


class _Outcome(NamedTuple):
    """What a twin said after a run, read before another thread can take it."""

    is_answer: bool
    publishes: int
    witness: Witness


class Dispatcher:
    """Serves a model without state to any number of threads.

    A *twin* is any plan but the serving one. It runs for observers, and its outputs reach the caller only if
    they are sure to be the serving plan's.
    """

    max_instances = max(8, os.cpu_count() or 1)

    def __init__(self, engine: Engine, info: ModelInfo) -> None:
        self.engine, self.info, self.is_sealed = engine, info, engine.is_sealed
        self.meter: Meter | None = None
        """Counts whole runs, for a model that lies on one backend."""
        self._serving = PlanPool(partial(_build, engine, engine.serving_plans[0]), self.max_instances)
        self._twins: dict[str, PlanPool] = {}
        self._needed_ns: dict[str, int] = {}
        """When each twin was last asked for."""
        self._choices: dict[tuple[int, int], tuple[str, str]] = {}
        """By what an audience wants: the name of its twin, if it needs one, and the name to log."""
        self._building = threading.RLock()
        self._last = self._before_last = self._serving
        call_after_fork(self._after_fork)

    def ready_for(self, wants: int, wants_live: int) -> None:
        """Build the plan for an audience that wants these event types, if it is new. Raises PlanError."""
        self._pool_named(self.engine.plan_for(wants, wants_live))

    def free_twins(self, unused_since_ns: int) -> bool:
        """Free the twins that nobody has asked for since that time. Return whether any is left."""
        for name in list(self._twins):
            if self._needed_ns.get(name, 0) < unused_since_ns:
                self._twins.pop(name, None)
                self._last = self._before_last = self._serving  # they would keep it alive
        return bool(self._twins)

    def run(self, request: Any, probe: Probe | None = None, twin: _Outcome | None = None) -> Any:
        """Return the request's outputs. With a `probe`, also publish what it wants, unless a `twin` has."""
        pool, meter = self._serving, self.meter
        if probe is not None and twin is None:
            name, label = self._choices.get((probe.wants, probe.wants_live)) or self._choose(probe)
            if name:
                return self._run_beside(name, label, request, probe)
        start_ns = perf_counter_ns() if meter and meter.is_on else 0
        instance = pool.take()
        try:
            if probe is not None and twin is None:
                was_displaced = pool is not self._last and pool is not self._before_last
                probe.set_plan(label, cold=was_displaced or not instance.last_run_ns)
            self._before_last, self._last, instance.last_run_ns = self._last, pool, 1
            if twin and twin.witness and not probe:
                return twin.witness(instance.plan, request)
            return instance.plan.run(request, probe)
        except InferenceError as error:
            raise_if_interruption(error)
            raise
        finally:
            pool.give_back(instance)
            if start_ns and meter:
                meter.count(perf_counter_ns() - start_ns)

    def reset_state(self) -> None:
        """Do nothing, since there is no state."""

    def _choose(self, probe: Probe) -> tuple[str, str]:
        """Return the name of the twin for this run, which is empty if it needs none, and the name to log."""
        try:
            name = self.engine.plan_for(probe.wants, probe.wants_live)
        except PlanError as error:
            self._refuse(probe, error)
            return "", self.engine.serving_plans[0]
        # Hooks between operators, and reading tensors, change the operators' times.
        label = name + "-live" if probe.wants_live & _OPERATORS else name
        if probe.wants & _OPERATORS and probe.wants & _TENSORS and TAPPED not in name:
            label += f"-{TAPPED}"
        choice = "" if name in self.engine.serving_plans else name, label
        if probe.wants & _TIMES != _TIMES:  # an engine may give operators and kernels in turns
            self._choices[probe.wants, probe.wants_live] = choice
        return choice

    def _run_beside(self, name: str, label: str, request: Any, probe: Probe) -> Any:
        """Run a twin for the observers and, unless that gives the answer, the serving plan for the caller."""
        start_ns, wants = perf_counter_ns(), probe.wants
        try:
            outputs, twin = self._run_twin(self._pool_named(name), request, probe, label)
        except (InferenceError, PlanError) as error:
            raise_if_interruption(error)
            if isinstance(error, InferenceError) and not self.engine.is_repeatable:
                raise
            answer = Dispatcher.run(self, request)  # this raises if the request itself is at fault
            self._twins.pop(name, None)
            broken = PlanError(f"the {name} plan fails where the serving plan runs: {error}")
            self._refuse(probe, error if isinstance(error, PlanError) else broken)
            return answer
        probe.wants = wants & ~twin.publishes
        if probe.wants & _TIMES:
            return Dispatcher.run(self, request, probe, twin)
        if not twin.is_answer:
            return Dispatcher.run(self, request, None, twin)
        if self.meter and self.meter.is_on:
            self.meter.count(perf_counter_ns() - start_ns)
        return outputs

    def _run_twin(self, pool: PlanPool, request: Any, probe: Probe, label: str) -> tuple[Any, _Outcome]:
        instance, wants = pool.take(), probe.wants
        try:
            start_ns = perf_counter_ns()
            has_rested = start_ns - instance.last_run_ns > _COLD_AFTER_NS
            probe.set_plan(
                label, cold=has_rested or (pool is not self._last and pool is not self._before_last)
            )
            self._before_last, self._last, probe.wants = self._last, pool, wants & instance.plan.publishes
            if not probe.wants & _OPERATORS:
                return self._run_on(instance.plan, request, probe)
            start_cpu_ns = thread_time_ns()
            result = self._run_on(instance.plan, request, probe)
            _report_waiting(probe, perf_counter_ns() - start_ns, thread_time_ns() - start_cpu_ns)
            return result
        finally:
            instance.last_run_ns, probe.wants = perf_counter_ns(), wants
            pool.give_back(instance)

    def _run_on(self, twin: Plan, request: Any, probe: Probe) -> tuple[Any, _Outcome]:
        outputs = twin.run(request, probe)
        is_answer = twin.gives_answer or not (self.engine.is_repeatable or twin.witness)
        return outputs, _Outcome(is_answer, twin.publishes, twin.witness)

    def _pool_named(self, name: str) -> PlanPool:
        if name in self.engine.serving_plans:
            return self._serving
        self._needed_ns[name] = perf_counter_ns()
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

    def run(self, request: Any, probe: Probe | None = None, twin: _Outcome | None = None) -> Any:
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

    def _run_on(self, twin: Plan, request: Any, probe: Probe) -> tuple[Any, _Outcome]:
        twin.write_state(self._holder.read_state())
        outputs, outcome = super()._run_on(twin, request, probe)
        if self.engine.is_repeatable:  # the serving instance runs it too, and so moves its own state on
            return outputs, outcome._replace(is_answer=False)
        self._holder.write_state(twin.read_state())
        return outputs, outcome

    def _after_fork(self) -> None:
        super()._after_fork()
        self._turn, self._is_running = threading.RLock(), False


def _report_waiting(probe: Probe, wall_ns: int, cpu_ns: int) -> None:
    """Put it on record if a run that steps from Python spent much of its time off the processor."""
    if (waited_ns := wall_ns - cpu_ns) > max(_NOTABLE_WAIT_NS, wall_ns // 4):
        with probe.resumer()():
            probe.bus.add_reading(WAITING_COUNTER, Reading(waited_ns / 1000, "us", "Runtime"))


def _build(engine: Engine, name: str) -> Plan:
    """Failing to build the serving plan is a ModelError, and failing to build any other a PlanError."""
    try:
        return engine.build(name)
    except Exception as error:
        raise_if_interruption(error)
        kind = ModelError if name in engine.serving_plans else PlanError
        is_explained = isinstance(error, OptapError | RuntimeError | ValueError)
        cause = engine_message(error) if is_explained else repr(error)
        raise kind(f"cannot build the {name} plan of {engine.describe().name}: {cause}") from error
