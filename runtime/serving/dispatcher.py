"""Gives each run the cheapest plan that serves its audience, and sees that the answer stays the same."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from instrument import (
    WAITING_COUNTER,
    EventType,
    ModelInfo,
    OptapError,
    Probe,
    Publisher,
    Reading,
    Recorder,
    UsageError,
    call_after_fork,
    raise_if_interruption,
)
from runtime.engines import twins
from runtime.engines.base import Engine
from runtime.engines.inspection import Facts, array_facts
from runtime.errors import InferenceError, ModelError, PlanError, engine_message
from runtime.plans import TAPPED, Plan
from runtime.stepwise.backend import Meter

_log = logging.getLogger("optap")

_OPERATORS, _TENSORS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.TENSOR_EVENT)
_REFUSABLE = _OPERATORS, _TENSORS, int(EventType.TRIAL_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TIMES = _OPERATORS | int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)

_NOTABLE_WAIT_NS = 4_000_000  # a busy thread keeps the interpreter lock for 5 ms
_COLD_AFTER_NS = 1_000_000_000
_RECHECK_S = 0.05
_MAX_FORK_WAIT_S = 2.0  # the request may itself be waiting for the thread that forks
_ONLY_SERVING = "", ""


Witness = Callable[[Plan, Any], Any] | None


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


class _Outcome(NamedTuple):
    """What a twin said after a run, read before another thread can take it."""

    is_answer: bool
    publishes: int
    witness: Witness


class Runner(Recorder, ABC):
    """Serves a session's requests, and is the recorder of each as a whole, whose `inputs` yield its shapes.

    An engine's own recorder starts later, inside the plan, when it is known which instance serves.
    """

    info: ModelInfo
    has_stop = False

    input_shapes: Any = staticmethod(tuple)  # unlike a method, it costs no Python call

    @abstractmethod
    def run(self, request: Any, probe: Probe | None = None) -> Any:
        """Return the request's outputs. With a `probe` that `start` has seen, also publish what it wants."""

    @abstractmethod
    def ready_for(self, wants: int, wants_live: int) -> None:
        """Build the plan for an audience that wants these event types, if it is new. Raises PlanError."""

    @abstractmethod
    def reset_state(self) -> None:
        """Return the model to the state that it was built with."""

    def run_in_own_name(self, request: Any, probe: Probe) -> Any:
        """As `run`, for a probe that was opened for another model. The events inside name this one."""
        with probe.resumer()() as place:
            place.model = self.info
            probe.set_plan(probe.plan, cold=probe.cold)
            return self.run(request, probe)


class Dispatcher(Runner):
    """Serves a model without state to any number of threads.

    A twin runs for observers. Its outputs reach the caller only if they are sure to be the serving plan's.
    """

    max_instances = max(8, os.cpu_count() or 1)

    def __init__(self, engine: Engine, info: ModelInfo, publisher: Publisher) -> None:
        self.engine, self.info, self.is_sealed = engine, info, engine.is_sealed
        self.meter: Meter | None = None
        """Counts whole runs, for a model that lies on one backend."""
        self._serving = _pool_of(engine, self.max_instances, engine.serving_plans[0])
        self._twins = twins.Twins(
            publisher, partial(_pool_of, engine, self.max_instances), twins.SESSION_SWEEP_S
        )
        self._labels: dict[tuple[int, int], str] = {}
        """By what an audience wants, the name of the plan in its log."""
        self._twin_names: dict[str, str] = {}
        """For each label that needs a twin, the name of that."""
        self._recent = _ONLY_SERVING
        """The twins of the last two runs, the latest first. An empty name stands for the serving plan."""
        call_after_fork(self._after_fork)

    def ready_for(self, wants: int, wants_live: int) -> None:
        if (name := self.engine.plan_for(wants, wants_live)) not in self.engine.serving_plans:
            self._twins.get(name)

    def inspect(self, request: Any) -> Facts:
        subgraph, arrays = request
        specs = {entry.subgraph: entry.inputs for entry in self.engine.signatures.values()}[subgraph]
        is_batch_free = {spec.shape_signature[:1] for spec in specs} == {(-1,)}
        named = {spec.name: array for spec, array in zip(specs, arrays, strict=True)}
        return {**self.engine.settings, "session": True, "is_batch_free": is_batch_free, **array_facts(named)}

    def start(self, probe: Probe, inputs: Any) -> None:
        key = probe.wants, probe.wants_live
        probe.plan = self._labels[key] if key in self._labels else self._choose(probe)

    def run(self, request: Any, probe: Probe | None = None, twin: _Outcome | None = None) -> Any:
        """If a `twin` has run the request already, the serving plan publishes only what is left."""
        if probe is not None and probe.plan in self._twin_names and twin is None:
            return self._run_beside(self._twin_names[probe.plan], request, probe)
        pool, meter = self._serving, self.meter
        start_ns = meter and meter.is_on and perf_counter_ns()
        instance = pool.take()
        try:
            if self._recent is not _ONLY_SERVING or not instance.last_run_ns:
                self._note_serving_run(instance, None if twin else probe)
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

    def close(self) -> None:
        """Let all threads go. Runs in flight can still finish."""
        self._twins.close()
        self.engine.close()

    def _choose(self, probe: Probe) -> str:
        """Pick the plan for this run, and return its name in the log."""
        try:
            name = self.engine.plan_for(probe.wants, probe.wants_live)
        except PlanError as error:
            self._refuse(probe, error)
            return self.engine.serving_plans[0]
        # Hooks between operators, and reading tensors, change the operators' times.
        label = name + "-live" if probe.wants_live & _OPERATORS else name
        if probe.wants & _OPERATORS and probe.wants & _TENSORS and TAPPED not in name:
            label += f"-{TAPPED}"
        if name not in self.engine.serving_plans:
            self._twin_names[label] = name
        if probe.wants & _TIMES != _TIMES:  # an engine may give operators and kernels in turns
            self._labels[probe.wants, probe.wants_live] = label
        return label

    def _note_serving_run(self, instance: Instance, probe: Probe | None) -> None:
        """It is cold if it is its instance's first, or if it follows two runs on twins."""
        is_cold = all(self._recent) or not instance.last_run_ns
        self._recent = ("", self._recent[0]) if self._recent[0] else _ONLY_SERVING
        instance.last_run_ns, self.is_cold = 1, False
        if probe and is_cold:
            probe.set_plan(probe.plan, cold=True)

    def _run_beside(self, name: str, request: Any, probe: Probe) -> Any:
        """Run a twin for the observers and, unless that gives the answer, the serving plan for the caller."""
        start_ns, wants = perf_counter_ns(), probe.wants
        try:
            outputs, twin = self._run_twin(name, request, probe)
        except Exception as error:
            if isinstance(error, InferenceError) and not self.engine.is_repeatable:
                raise_if_interruption(error)
                raise
            return self._run_without(name, request, probe, error)
        if wants & ~twin.publishes & _TIMES:
            try:
                probe.wants = wants & ~twin.publishes
                return Dispatcher.run(self, request, probe, twin)
            finally:
                probe.wants |= wants & twin.publishes  # the call's record says what slowed it
        if twin.is_answer:
            if self.meter and self.meter.is_on:
                self.meter.count(perf_counter_ns() - start_ns)
            return outputs
        try:
            return Dispatcher.run(self, request, None, twin)
        except Exception as error:
            if isinstance(error, OptapError) or not twin.witness:
                raise
            return self._run_without(name, request, probe, error)

    def _run_without(self, name: str, request: Any, probe: Probe, error: Exception) -> Any:
        """Serve a request whose twin has failed, and end the subscriptions that need that twin."""
        raise_if_interruption(error)
        if probe.bus.strict and not isinstance(error, InferenceError | PlanError):
            raise error
        answer = Dispatcher.run(self, request)  # this raises if the request itself is at fault
        self._twins.built.pop(name, None)
        broken = PlanError(f"the {name} plan fails where the serving plan runs: {error}")
        self._refuse(probe, error if isinstance(error, PlanError) else broken)
        return answer

    def _run_twin(self, name: str, request: Any, probe: Probe) -> tuple[Any, _Outcome]:
        pool, wants = self._twins.get(name), probe.wants
        instance = pool.take()
        try:
            start_ns = perf_counter_ns()
            has_rested = start_ns - instance.last_run_ns > _COLD_AFTER_NS
            probe.set_plan(probe.plan, cold=has_rested or name not in self._recent)
            self._recent, probe.wants = (name, self._recent[0]), wants & instance.plan.publishes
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
        for pool in (self._serving, *self._twins.built.values()):
            pool.after_fork(drops_instances=self.engine.has_threads)


class StatefulDispatcher(Dispatcher):
    """Serves one request at a time. The state lives in the serving instance, and a twin gets a copy."""

    max_instances = 1

    def __init__(self, engine: Engine, info: ModelInfo, publisher: Publisher) -> None:
        super().__init__(engine, info, publisher)
        self._holder = self._serving.take().plan
        self._initial = self._holder.read_state()
        self._turn = _TURNS.new()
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
        with self._turn:
            self._take_turn()
            if self.engine.state == "movable":
                self._holder.write_state(self._initial)
            else:
                self._serving = _pool_of(self.engine, 1, self.engine.serving_plans[0])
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
        self._turn, self._is_running = _TURNS.new(), False


class _Turns:
    """The locks of the models with state. A fork takes them, so that the child gets no half-updated state."""

    def __init__(self) -> None:
        self._locks: WeakKeyDictionary[threading.RLock, None] = WeakKeyDictionary()
        self._taken: dict[int, list[threading.RLock]] = {}
        """By the thread that forks."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._take, after_in_parent=self._release, after_in_child=self._release
            )

    def new(self) -> threading.RLock:
        self._locks[lock := threading.RLock()] = None
        return lock

    def _take(self) -> None:
        taken = self._taken.setdefault(threading.get_ident(), [])
        for reference in self._locks.keyrefs():
            if (lock := reference()) and lock.acquire(timeout=_MAX_FORK_WAIT_S):
                taken.append(lock)

    def _release(self) -> None:
        for lock in self._taken.pop(threading.get_ident(), ()):
            lock.release()


_TURNS = _Turns()


def _report_waiting(probe: Probe, wall_ns: int, cpu_ns: int) -> None:
    """Put it on record if a run that steps from Python spent much of its time off the processor."""
    if (waited_ns := wall_ns - cpu_ns) > max(_NOTABLE_WAIT_NS, wall_ns // 4):
        with probe.resumer()():
            probe.bus.add_reading(WAITING_COUNTER, Reading(waited_ns / 1000, "us", "Runtime"))


def _pool_of(engine: Engine, limit: int, name: str) -> PlanPool:
    return PlanPool(partial(_build, engine, name), limit, grows_aside=name not in engine.serving_plans)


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
