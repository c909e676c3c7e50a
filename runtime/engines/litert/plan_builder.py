"""Builds the plans of a model whose operators have been placed on backends."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Hashable, Sequence
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from instrument import Bus, Probe, ProfileObserver, Publisher
from runtime.engines.base import Setup
from runtime.engines.litert.backend import LiteRtBackend, XnnpackBackend
from runtime.engines.litert.clock import why_no_clock
from runtime.engines.litert.interpreter import LiteRtModel
from runtime.engines.litert.layout import Mapper
from runtime.engines.litert.profiler_twin import KernelsPlan
from runtime.engines.litert.recorder import TimedPlan
from runtime.engines.litert.twins import (
    CheckedTwin,
    SharedCalls,
    TappedPlan,
    are_identical,
    can_be_checked,
    run_listing_kernels,
)
from runtime.errors import InferenceError, PlanError
from runtime.inputs.samples import random_inputs, takes_random_inputs
from runtime.model.graph import Array, Model, Operator, Shape, Subgraph
from runtime.model.region import Region
from runtime.model.state import State, VariableKey, is_stateful, why_state_is_fixed
from runtime.plans import FUSED, KERNELS, PROFILING, TAPPED, Inputs, Plan, WholeModelPlan
from runtime.stepwise import planning
from runtime.stepwise.backend import Backend
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.executors import Channel, DataflowExecutor, Executor, LinearExecutor, ParallelExecutor
from runtime.stepwise.job import Job, JobGraph, Values
from runtime.stepwise.planning import Candidates, OperatorKey, Placement, fold_constants
from runtime.stepwise.scheduler import ProfilingPlan, Scheduler, exec_time_sink, stored_times
from sinks.exec_time import ExecTimes

_REHEARSED_RUNS = 9
Shapes = dict[int, list[Shape]]


class PlanBuilder:
    """Each call makes a new instance. What it knows of the model is worked out when first needed."""

    def __init__(self, model: Model, setup: Setup, candidates: Candidates) -> None:
        self.model, self.config, self._setup, self._candidates = model, setup.config, setup, candidates
        self._why_state_is_fixed = why_state_is_fixed(model)
        self.placement: Placement = {key: backends[0] for key, backends in candidates.items()}
        self._costs_us: dict[OperatorKey, float] = {}
        self._workers = futures.ThreadPoolExecutor(max(2, os.cpu_count() or 1), "optap worker")
        self._mapper: Mapper | None = None
        self._verdicts: dict[str, dict[Hashable, bool]] = {}
        config = self.config
        asked_threads = None, config.xnnpack_threads, config.litert_threads
        self.has_threads = max(map(config.litert_thread_count, asked_threads)) > 1
        self._shared_calls: SharedCalls | None = None
        if config.use_scheduler and not self._why_state_is_fixed:
            scheduler = Scheduler(stored_times(config) or self._rehearsed_times(), candidates)
            scheduler.schedule(self.folded)
            self.placement, self._costs_us = scheduler.placement, scheduler.costs_us
        backends = set(self.placement.values())
        self.is_repeatable = all(backend.is_repeatable for backend in backends)
        can_share = all(backend.is_repeatable or not backend.fuses for backend in backends)
        if can_share and not (self.is_repeatable or config.disable_compile or is_stateful(model)):
            self._shared_calls = SharedCalls()

    @cached_property
    def folded(self) -> Model:
        """The model with the operators whose inputs are all constant computed."""
        return fold_constants(self.model, self.placement)

    def build(self, name: str) -> Plan:
        if name == FUSED:
            return self._executor_plan(planning.branches) if self._splits_branches else self._fused()
        if self._why_state_is_fixed:
            raise PlanError(self._why_state_is_fixed)
        if name == KERNELS:
            return KernelsPlan(self.folded, self.placement)
        if name == TAPPED:
            return TappedPlan(self.model, self.folded, next(iter(self.placement.values())).load)
        stepwise = self._stepwise()
        if visit := self._setup.visit_sequence:
            for job in stepwise.jobs():
                visit(job.sequence)
        if name == PROFILING:
            rivals = self._candidates if self._setup.tries_rivals else {}
            return ProfilingPlan(stepwise, self.placement, rivals)
        return stepwise

    def checked(self, name: str, twin: Plan) -> Plan:
        """Wrap a twin of a model without state, so that it answers only where that is proved safe."""
        if not (self.is_repeatable or self._shared_calls):
            return twin
        kind, _, also = name.partition("-")
        # A stepped operator has one thread, and the number of threads may change the order of a sum.
        is_checkable = not why_no_clock() and (kind == TAPPED or not self.has_threads)
        is_checkable &= can_be_checked(self.model, None if kind == TAPPED else self.folded)
        verdicts = self._verdicts.setdefault(name, {}) if is_checkable and not also else None
        return CheckedTwin(twin, f"the {name} plan of {self.model.name!r}", verdicts, self._shared_calls)

    @cached_property
    def can_tap(self) -> bool:
        """Whether one backend runs it whole, with no control flow to hide tensors in."""
        backends = set(self.placement.values())
        loads_whole = len(backends) == 1 and type(backends.pop()).load is not Backend.load
        callers = "IF", "WHILE", "STABLEHLO_COMPOSITE"
        has_control_flow = any(operator.type in callers for _, operator in self.model.operators())
        return loads_whole and not (self.config.disable_compile or self._splits_branches or has_control_flow)

    def xnnpack_operators(self, has_clock: bool) -> set[OperatorKey]:
        """Return the operators that XNNPACK runs in the serving plan."""
        serving = self.build(FUSED) if has_clock else None
        if isinstance(serving, TimedPlan) and isinstance(serving.whole, LiteRtModel):
            return {key for key, name in serving.whole.backend_names().items() if name == "xnnpack"}
        return {
            (subgraph.index, operator.index)
            for subgraph, operator in self.folded.operators()
            if isinstance(backend := self.placement.get((subgraph.index, operator.index)), XnnpackBackend)
            and backend.takes(Region.around(self.folded, subgraph, [operator]))
        }

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    def _fused(self) -> Plan:
        backends = set(self.placement.values())
        if len(backends) > 1:  # a folded operator needs no backend any more
            keys = {(subgraph.index, operator.index) for subgraph, operator in self.folded.operators()}
            backends = {self.placement[key] for key in keys & self.placement.keys()}
        if len(backends) == 1 and (backend := backends.pop()).fuses:
            is_whole = all(placed is backend for placed in self.placement.values())
            if whole := backend.load(self.model if is_whole else replace(self.folded, content=None)):
                if not (isinstance(whole, LiteRtModel) and whole.clock):
                    return WholeModelPlan(whole)
                self._mapper = self._mapper or Mapper(whole.model)
                return TimedPlan(whole, self._mapper)
        return self._executor_plan(planning.neighbours)

    def _stepwise(self) -> ExecutorPlan:
        """LiteRT would give each operator a thread pool of its own, so here each has one thread."""
        alone: dict[Backend, Backend] = {}
        for backend in set(self.placement.values()):
            if self.has_threads and isinstance(backend, LiteRtBackend):
                alone[backend] = single = copy.copy(backend)
                single.threads = 1
        placement = {key: alone.get(backend, backend) for key, backend in self.placement.items()}
        return self._executor_plan(planning.single_operators, placement)

    def _rehearsed_times(self) -> ExecTimes:
        """With no times on file, measure them now on random inputs, out of every observer's hearing."""
        publisher, sink, generator = Publisher(Bus()), exec_time_sink(None), np.random.default_rng(0)
        with suppress(InferenceError, PlanError), publisher.bus.attach(ProfileObserver(sink)):
            stepwise = self._executor_plan(planning.single_operators)
            plan = ProfilingPlan(stepwise, self.placement, self._candidates)
            for index in self.model.entry_subgraphs * _REHEARSED_RUNS * takes_random_inputs(self.model):
                if probe := publisher.admit():
                    with probe:
                        plan.run((index, random_inputs(self.model.subgraphs[index], generator)), probe)
        if not sink.times:
            problem = f"the scheduler has no times for {self.model.name}"
            warnings.warn(f"{problem}; run it with PROFILING_MODE first", stacklevel=2)
        return sink.times

    @cached_property
    def _splits_branches(self) -> bool:
        """Whether the parallel executor has anything to gain, and gives the other executors' answers."""
        if self.config.executor != "parallel" or self._why_state_is_fixed:
            return False
        if all(len(planning.branches(s, self.placement)) <= 1 for s in self.folded.subgraphs):
            return False
        if not self.is_repeatable:
            return True
        generator = np.random.default_rng(0)
        plans = self._fused(), self._executor_plan(planning.branches)
        with suppress(InferenceError):  # the model may refuse made-up inputs
            for index in self.model.entry_subgraphs * takes_random_inputs(self.model):
                request = index, random_inputs(self.model.subgraphs[index], generator)
                whole, split = (run_listing_kernels(p, request, partial(p.run, request, None)) for p in plans)
                if not are_identical(whole[0], split[0]) or (not why_no_clock() and whole[1] != split[1]):
                    return False
        return True

    def _executor_plan(
        self, partition: planning.Partitioner, placement: Placement | None = None
    ) -> ExecutorPlan:
        plan = ExecutorPlan(self.folded, placement or self.placement, partition, self._executor)
        for job in plan.jobs() if self._shared_calls else ():
            backend = self.placement.get((job.region.subgraph.index, job.operator.index))
            if self._shared_calls and backend and not backend.is_repeatable:
                self._shared_calls.cover(job)
        return plan

    def _executor(
        self, subgraph: Subgraph, jobs: Sequence[Job], values: Values, channel: Channel
    ) -> Executor:
        if self.config.executor == "linear":
            return LinearExecutor(subgraph, jobs, values, channel)
        graph = JobGraph(jobs, partial(self._cost, subgraph))
        if self.config.executor == "dataflow":
            return DataflowExecutor(subgraph, jobs, values, channel, graph)
        return ParallelExecutor(subgraph, jobs, values, channel, graph, self._workers)

    def _cost(self, subgraph: Subgraph, operator: Operator) -> float:
        """Return its measured time or, with nothing measured, 1."""
        return self._costs_us.get((subgraph.index, operator.index), 1.0)


class ClearingPlan(Plan):
    """Wraps a new plan. When a subgraph's input shapes change, its variable tensors start again.

    The last shapes are part of the state, since the run before may have been on another plan.
    """

    def __init__(self, plan: Plan, model: Model) -> None:
        self.inner = plan
        self._initial: State = plan.read_state()
        self._shapes: Shapes = {s.index: [s.tensors[i].shape for i in s.inputs] for s in model.subgraphs}

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        subgraph, shapes = request[0], [array.shape for array in request[1]]
        if shapes != self._shapes[subgraph]:
            own = [key for key in self._initial if isinstance(key, VariableKey) and key.subgraph == subgraph]
            self.inner.write_state({key: self._initial[key] for key in own})
            self._shapes[subgraph] = shapes
        outputs: list[Array] = self.inner.run(request, probe)
        return outputs

    def read_state(self) -> tuple[State, Shapes]:
        return self.inner.read_state(), dict(self._shapes)

    def write_state(self, state: tuple[State, Shapes]) -> None:
        self.inner.write_state(state[0])
        self._shapes = dict(state[1])
