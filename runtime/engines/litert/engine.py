"""Builds the plans of one model."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial

from instrument import Bus, EventType, OptapError
from runtime.backends.base import Backend
from runtime.backends.litert.backend import XnnpackBackend
from runtime.config.settings import Config
from runtime.engines.litert.kernels import KernelsPlan
from runtime.engines.litert.tapped import TappedPlan, Tapping
from runtime.errors import ModelError, PlanError
from runtime.executors.base import Channel, Executor
from runtime.executors.dataflow import DataflowExecutor
from runtime.executors.job import Job, Values
from runtime.executors.job_graph import JobGraph
from runtime.executors.linear import LinearExecutor
from runtime.executors.parallel import ParallelExecutor
from runtime.graph.model import Model, Operator, Subgraph
from runtime.graph.state import is_stateful, why_state_is_fixed
from runtime.planning import partitioning
from runtime.planning.agreement import Agreement
from runtime.planning.executor_plan import ExecutorPlan
from runtime.planning.folding import fold_constants
from runtime.planning.placement import Candidates, OperatorKey, Placement
from runtime.planning.plans import FUSED, KERNELS, PROFILING, STEPWISE, TAPPED, EnginePlan, Plan
from runtime.planning.scheduler import Scheduler
from runtime.planning.trials import ProfilingPlan
from sinks.exec_time import ExecTimes


class Planner(ABC):
    is_stateful = False
    why_state_is_fixed: str | None = None
    serving_plan = FUSED
    """The name of the plan that unobserved runs take."""

    def __init__(self, model: Model, config: Config, bus: Bus) -> None:
        self.model = model
        self.config = config
        self.bus = bus

    @abstractmethod
    def plan_for(self, mask: int) -> str:
        """The name of the cheapest plan that publishes these event types."""

    @abstractmethod
    def backend_names(self) -> Mapping[OperatorKey, str]:
        """Where each operator is placed."""

    def build(self, name: str) -> Plan:
        """A new instance. Failing to build the serving plan is a ModelError, and any other a PlanError."""
        try:
            return self._build(name)
        except Exception as error:
            kind = ModelError if name == self.serving_plan else PlanError
            cause = error if isinstance(error, OptapError | RuntimeError | ValueError) else repr(error)
            raise kind(f"cannot build the {name} plan of {self.model.name}: {cause}") from error

    def close(self) -> None:  # noqa: B027
        """Let its threads go. Runs in flight still finish."""

    @abstractmethod
    def _build(self, name: str) -> Plan: ...


class GraphPlanner(Planner):
    """For a model whose operators optap places and runs itself."""

    def __init__(
        self, model: Model, config: Config, bus: Bus, candidates: Candidates, *, tries_rivals: bool
    ) -> None:
        super().__init__(model, config, bus)
        self.is_stateful = is_stateful(model)
        self.why_state_is_fixed = why_state_is_fixed(model)
        self.serving_plan = STEPWISE if config.disable_compile else FUSED
        self.placement: Placement = {key: backends[0] for key, backends in candidates.items()}
        self._candidates = candidates
        self._tries_rivals = tries_rivals
        self._costs_us: dict[OperatorKey, float] = {}
        self._workers = ThreadPoolExecutor(max(2, os.cpu_count() or 1), "optap worker")

    def plan_for(self, mask: int) -> str:
        if mask & EventType.TRIAL_EVENT:
            return PROFILING
        if mask & EventType.OPERATOR_INVOKE_EVENT:
            return STEPWISE
        if mask & EventType.TENSOR_EVENT:
            return TAPPED if self._can_tap else STEPWISE
        return self.serving_plan

    def backend_names(self) -> Mapping[OperatorKey, str]:
        return {key: backend.name for key, backend in self.placement.items()}

    def schedule(self, times: ExecTimes) -> None:
        """Place the operators by these times. Call it before any plan is built."""
        if not self.why_state_is_fixed:
            scheduler = Scheduler(times, self._candidates)
            scheduler.schedule(self.folded)
            self.placement, self._costs_us = scheduler.placement, scheduler.costs_us

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    @cached_property
    def folded(self) -> Model:
        return fold_constants(self.model, self.placement)

    def _build(self, name: str) -> Plan:
        if name == FUSED:
            return self._executor_plan(partitioning.branches) if self._splits_branches else self._fused()
        if name == KERNELS:
            return self._kernels()
        if self.why_state_is_fixed:
            raise PlanError(self.why_state_is_fixed)
        if name == TAPPED:
            (backend,) = set(self.placement.values())
            engine = backend.load(self._tapping.model)
            assert engine is not None
            return TappedPlan(engine, self._tapping, self.bus, is_repeatable=backend.is_repeatable)
        stepwise = self._executor_plan(partitioning.single_operators)
        if name == PROFILING:
            return ProfilingPlan(
                stepwise, self.placement, self._candidates if self._tries_rivals else {}, self.bus
            )
        return stepwise

    def _kernels(self) -> Plan:
        backend, *others = set(self.placement.values()) or [None]
        if others or not isinstance(backend, XnnpackBackend):
            raise PlanError("it does not run on the xnnpack backend alone")
        if self.serving_plan != FUSED:
            raise PlanError("it is not served fused")
        if self.is_stateful:
            raise PlanError("it has state")
        return KernelsPlan(self.folded, self.placement, backend, self.bus)

    def _fused(self) -> Plan:
        backends = set(self.placement.values())
        if len(backends) > 1:  # a folded operator needs no backend any more
            backends = {
                self.placement[k]
                for s, op in self.folded.operators()
                if (k := (s.index, op.index)) in self.placement
            }
        if len(backends) == 1 and (backend := backends.pop()).fuses:
            is_whole = all(placed is backend for placed in self.placement.values())
            if engine := backend.load(self.model if is_whole else replace(self.folded, content=None)):
                return EnginePlan(
                    engine, self.bus, is_repeatable=backend.is_repeatable, entries=self.model.entry_subgraphs
                )
        return self._executor_plan(partitioning.neighbours)

    @cached_property
    def _can_tap(self) -> bool:
        """Whether one engine runs it all, with no control flow to hide tensors in."""
        backends = set(self.placement.values())
        has_engine = len(backends) == 1 and type(backends.pop()).load is not Backend.load
        is_fused = self.serving_plan == FUSED and not self._splits_branches
        return (
            has_engine
            and is_fused
            and not any(op.type in ("IF", "WHILE") for _, op in self.model.operators())
        )

    @cached_property
    def _tapping(self) -> Tapping:
        return Tapping(self.model, self.folded)

    @cached_property
    def _splits_branches(self) -> bool:
        """Whether the parallel executor has anything to gain, and gives the other executors' answers."""
        if self.config.executor != "parallel" or self.why_state_is_fixed:
            return False
        if all(len(partitioning.branches(s, self.placement)) <= 1 for s in self.folded.subgraphs):
            return False
        split = self._executor_plan(partitioning.branches)
        return not split.is_repeatable or Agreement(self.model, None).rehearse(self._fused(), split)

    def _executor_plan(self, partition: partitioning.Partitioner) -> ExecutorPlan:
        return ExecutorPlan(self.folded, self.placement, self.bus, partition, self._executor)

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
        """Its measured time or, with nothing measured, 1."""
        return self._costs_us.get((subgraph.index, operator.index), 1.0)
