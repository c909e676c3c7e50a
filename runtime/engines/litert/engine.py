"""The engine of .tflite and .circle models: it places their operators on backends, and builds their plans."""

from __future__ import annotations

import itertools
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from instrument import Bus, EventType, ProfileObserver, Publisher, TelemetrySource, UsageError
from runtime.backends.base import Backend, Meter
from runtime.backends.litert.backend import XnnpackBackend
from runtime.backends.litert.context import why_layout_is_unknown
from runtime.config.keys import ONNXRUNTIME
from runtime.engines.agreement import agree
from runtime.engines.base import BackendDescription, Setup
from runtime.engines.graph_engine import GraphEngine
from runtime.engines.litert.kernels import KernelsPlan
from runtime.engines.litert.tapped import TappedPlan, Tapping
from runtime.engines.litert.variables import ClearingPlan
from runtime.errors import InferenceError, PlanError
from runtime.executors.base import Channel, Executor
from runtime.executors.dataflow import DataflowExecutor
from runtime.executors.job import Job, Values
from runtime.executors.job_graph import JobGraph
from runtime.executors.linear import LinearExecutor
from runtime.executors.parallel import ParallelExecutor
from runtime.formats.loading import ModelFile, read_litert_model
from runtime.graph.model import Model, Operator, Subgraph
from runtime.graph.random_inputs import random_inputs, takes_random_inputs
from runtime.graph.state import is_stateful, why_state_is_fixed
from runtime.planning import partitioning
from runtime.planning.executor_plan import ExecutorPlan
from runtime.planning.folding import fold_constants
from runtime.planning.placement import (
    Candidates,
    OperatorKey,
    Placement,
    check_pins,
    find_candidates,
    refuse_unsupported,
)
from runtime.planning.plans import FUSED, KERNELS, PROFILING, STEPWISE, TAPPED, Plan, WholeModelPlan
from runtime.planning.scheduler import Scheduler, exec_time_sink, stored_times
from runtime.planning.trials import ProfilingPlan
from sinks.exec_time import ExecTimes

_log = logging.getLogger("optap")

_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TENSORS, _TRIALS = int(EventType.TENSOR_EVENT), int(EventType.TRIAL_EVENT)
_REHEARSED_RUNS = 9
_SOURCES = {"xnnpack": TelemetrySource.XNNPACK, "litert": TelemetrySource.INTERPRETER}


class LiteRtEngine(GraphEngine):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._why_state_is_fixed = why_state_is_fixed(model)
        self.state = "hidden" if self._why_state_is_fixed else "movable" if is_stateful(model) else "none"
        if self._why_state_is_fixed:
            self.notes = [f"It stays on the fused plan, unobserved inside: {self._why_state_is_fixed}."]
        self.placement: Placement = {}
        self._candidates: Candidates = {}
        self._costs_us: dict[OperatorKey, float] = {}
        self._workers = ThreadPoolExecutor(max(2, os.cpu_count() or 1), "optap worker")
        self._kernels_turn = itertools.cycle((True, False))

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        return cls(model) if (model := read_litert_model(file)) else None

    def prepare(self, setup: Setup) -> None:
        self.config = config = setup.config
        self._setup = setup
        for name in ("folded", "_can_tap", "_splits_branches", "_has_kernels"):  # from a prepare that failed
            vars(self).pop(name, None)
        check_pins(config, self.model)
        names = setup.registry.preferred_names(config)
        pins = {config.op_backend_all, *config.op_backend_types.values(), *config.op_backend_map.values()}
        if ONNXRUNTIME in pins:
            raise UsageError(f"{ONNXRUNTIME} runs only ONNX models; pin operators to another backend")
        for name in (*names, *sorted(filter(None, pins))):
            setup.backends[name] = setup.backends.get(name) or setup.registry.create(name, config)
        preferred = [*setup.registry.create_custom(config), *(setup.backends[name] for name in names)]
        wants_all = setup.tries_rivals or config.use_scheduler
        self._candidates = find_candidates(self.model, preferred, setup.backends, config, all=wants_all)
        refuse_unsupported(self.model, self._candidates, preferred)
        self.placement = {key: backends[0] for key, backends in self._candidates.items()}
        if config.use_scheduler and not self._why_state_is_fixed:
            scheduler = Scheduler(stored_times(config) or self._rehearsed_times(), self._candidates)
            scheduler.schedule(self.folded)
            self.placement, self._costs_us = scheduler.placement, scheduler.costs_us
        if config.fp16 and (
            without := [backend.name for backend in self._backends() if not backend.has_fp16]
        ):
            warnings.warn(f"FP16_ENABLE has no effect on {', '.join(without)}", stacklevel=2)
        self.serving_plans = (STEPWISE if config.disable_compile else FUSED,)
        self.is_repeatable = all(backend.is_repeatable for backend in self.placement.values())
        self.has_threads = max(config.threads, config.xnnpack_threads or 1, config.litert_threads or 1) > 1

    def plan_for(self, wants: int, wants_live: int) -> str:
        if wants & _TRIALS:
            return PROFILING
        if wants & _KERNELS and self._has_kernels:
            wants_more = wants & (_OPERATORS | _TENSORS)
            if not wants_more or (not wants & _TENSORS and next(self._kernels_turn)):
                return KERNELS
        if wants & _OPERATORS:
            return STEPWISE
        if wants & _TENSORS:
            return TAPPED if self._can_tap else STEPWISE
        return self.serving_plans[0]

    def build(self, name: str) -> Plan:
        plan = self._build(name)
        if name not in self.serving_plans and self.is_repeatable and self.state == "none":
            plan.gives_answer = agree(self.model, self._build(self.serving_plans[0]), plan)
        return ClearingPlan(plan, self.model) if self.state != "none" else plan

    def use_meters(self, meters: Mapping[str, Meter]) -> None:
        for backend in self._backends():
            backend.meter = meters.get(backend.name)

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    @cached_property
    def folded(self) -> Model:
        """The model with the operators whose inputs are all constant computed."""
        return fold_constants(self.model, self.placement)

    def _backends(self) -> list[Backend]:
        in_use = set(self.placement.values())
        return [backend for backend in self._setup.backends.values() if backend in in_use] if in_use else []

    def _backend_names(self) -> Mapping[OperatorKey, str]:
        placed = {key: backend.name for key, backend in self.placement.items()}
        return placed or {key: "" if found else "UNSUPPORTED" for key, found in self._candidates.items()}

    def _describe_backends(self) -> list[BackendDescription]:
        return [
            BackendDescription(
                backend.name,
                backend.properties(),
                self._weights_bytes(backend.name),
                _SOURCES.get(backend.name, TelemetrySource.CUSTOM_DELEGATE),
                backend.profiling_context(),
            )
            for backend in self._backends()
        ]

    def _build(self, name: str) -> Plan:
        if name == FUSED:
            return self._executor_plan(partitioning.branches) if self._splits_branches else self._fused()
        if self._why_state_is_fixed:
            raise PlanError(self._why_state_is_fixed)
        if name == KERNELS:
            return KernelsPlan(self.folded, self.placement)
        if name == TAPPED:
            tapping = Tapping(self.model, self.folded)
            whole = next(iter(self.placement.values())).load(tapping.model)
            assert whole is not None
            return TappedPlan(whole, tapping)
        stepwise = self._executor_plan(partitioning.single_operators)
        for job in stepwise.jobs() if self._setup.visit_sequence else ():
            self._setup.visit_sequence(job.sequence)  # type: ignore[misc]
        if name == PROFILING:
            return ProfilingPlan(
                stepwise, self.placement, self._candidates if self._setup.tries_rivals else {}
            )
        return stepwise

    def _fused(self) -> Plan:
        backends = set(self.placement.values())
        if len(backends) > 1:  # a folded operator needs no backend any more
            keys = {(subgraph.index, operator.index) for subgraph, operator in self.folded.operators()}
            backends = {self.placement[key] for key in keys & self.placement.keys()}
        if len(backends) == 1 and (backend := backends.pop()).fuses:
            is_whole = all(placed is backend for placed in self.placement.values())
            if whole := backend.load(self.model if is_whole else replace(self.folded, content=None)):
                return WholeModelPlan(whole)
        return self._executor_plan(partitioning.neighbours)

    def _rehearsed_times(self) -> ExecTimes:
        """With no times on file, measure them now on random inputs, out of every observer's hearing."""
        publisher, sink, generator = Publisher(Bus()), exec_time_sink(None), np.random.default_rng(0)
        with suppress(InferenceError, PlanError), publisher.bus.attach(ProfileObserver(sink)):
            stepwise = self._executor_plan(partitioning.single_operators)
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
    def _has_kernels(self) -> bool:
        is_xnnpack = {type(backend) for backend in self.placement.values()} == {XnnpackBackend}
        reason = why_layout_is_unknown()
        if not is_xnnpack or self.serving_plans[0] != FUSED or self.state != "none":
            reason = "it has state, or is not served fused on the xnnpack backend alone"
        if reason:
            _log.warning("carrying on without delegate kernel events: %s", reason)
        return not reason

    @cached_property
    def _can_tap(self) -> bool:
        """Whether one backend runs it whole, with no control flow to hide tensors in."""
        backends = set(self.placement.values())
        loads_whole = len(backends) == 1 and type(backends.pop()).load is not Backend.load
        has_control_flow = any(operator.type in ("IF", "WHILE") for _, operator in self.model.operators())
        return (
            loads_whole and self.serving_plans[0] == FUSED and not (self._splits_branches or has_control_flow)
        )

    @cached_property
    def _splits_branches(self) -> bool:
        """Whether the parallel executor has anything to gain, and gives the other executors' answers."""
        if self.config.executor != "parallel" or self._why_state_is_fixed:
            return False
        if all(len(partitioning.branches(s, self.placement)) <= 1 for s in self.folded.subgraphs):
            return False
        split = self._executor_plan(partitioning.branches)
        return not self.is_repeatable or agree(self.model, self._fused(), split)

    def _executor_plan(self, partition: partitioning.Partitioner) -> ExecutorPlan:
        return ExecutorPlan(self.folded, self.placement, partition, self._executor)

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
