"""The engine of .tflite and .circle models: it places their operators on backends, and builds their plans."""

from __future__ import annotations

import copy
import itertools
import logging
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from instrument import Bus, EventType, ProfileObserver, Publisher, TelemetrySource, UsageError
from runtime.backends.base import Backend, Meter
from runtime.backends.litert.backend import LiteRtBackend, XnnpackBackend
from runtime.backends.litert.clock_check import why_no_clock
from runtime.backends.litert.context import why_layout_is_unknown
from runtime.backends.litert.whole_model import LiteRtModel
from runtime.config.keys import DEFAULT_BACKENDS, ONNXRUNTIME
from runtime.engines.base import BackendDescription, ModelDescription, Setup
from runtime.engines.graph_engine import GraphEngine
from runtime.engines.litert.delegation import why_not_delegated
from runtime.engines.litert.kernels import KernelsPlan
from runtime.engines.litert.layout import Mapper
from runtime.engines.litert.proof import ProvingPlan, are_identical, can_be_proved, run_listing_kernels
from runtime.engines.litert.replay import Replay
from runtime.engines.litert.tapped import TappedPlan, Tapping
from runtime.engines.litert.timed import TimedPlan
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
from runtime.graph.region import Region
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
from runtime.planning.plans import FUSED, KERNELS, PROFILING, STEPWISE, TAPPED, TIMED, Plan, WholeModelPlan
from runtime.planning.scheduler import Scheduler, exec_time_sink, stored_times
from runtime.planning.trials import ProfilingPlan
from sinks.exec_time import ExecTimes

_log = logging.getLogger("optap")

_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TENSORS, _TRIALS = int(EventType.TENSOR_EVENT), int(EventType.TRIAL_EVENT)
_TIMED_PLANS = {_OPERATORS: TIMED, _KERNELS: KERNELS, _OPERATORS | _KERNELS: f"{TIMED}-{KERNELS}"}
_REHEARSED_RUNS = 9
_SOURCES = {"xnnpack": TelemetrySource.XNNPACK, "litert": TelemetrySource.INTERPRETER}


class LiteRtEngine(GraphEngine):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._why_state_is_fixed = why_state_is_fixed(model)
        self.state = "hidden" if self._why_state_is_fixed else "movable" if is_stateful(model) else "none"
        self.placement: Placement = {}
        self._candidates: Candidates = {}
        self._costs_us: dict[OperatorKey, float] = {}
        self._workers = ThreadPoolExecutor(max(2, os.cpu_count() or 1), "optap worker")
        self._kernels_turn = itertools.cycle((True, False))
        self._verdicts: dict[str, dict[Hashable, bool]] = {}
        self._has_control_flow = any(operator.type in ("IF", "WHILE") for _, operator in model.operators())
        self._mapper: Mapper | None = None
        self._replay: Replay | None = None
        self._said: set[str] = set()

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        return cls(model) if (model := read_litert_model(file)) else None

    def prepare(self, setup: Setup) -> None:
        self.config = config = setup.config
        self._setup = setup
        for name in ("folded", "_splits_branches"):  # from a prepare that failed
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
        self.is_repeatable = all(backend.is_repeatable for backend in self.placement.values())
        self.is_sealed = not setup.visit_sequence and {b.name for b in self.placement.values()} <= set(
            DEFAULT_BACKENDS
        )
        self.has_threads = max(config.threads, config.xnnpack_threads or 1, config.litert_threads or 1) > 1
        self.serving_plans = (STEPWISE if config.disable_compile else FUSED,)
        can_replay = all(backend.is_repeatable or not backend.fuses for backend in self.placement.values())
        needs_replay = not (self.is_repeatable or config.disable_compile) and self.state == "none"
        self._replay = Replay() if can_replay and needs_replay else None

    def plan_for(self, wants: int, wants_live: int) -> str:
        if wants & _TRIALS:
            return PROFILING
        has_clock, wants_tensors = TIMED in self.serving_plans, wants & _TENSORS
        is_timed = has_clock and self.config.timing == "auto" and self.config.executor == "linear"
        if (
            wants & _OPERATORS
            and not has_clock
            and self.config.timing == "auto"
            and (reason := why_no_clock())
        ):
            self._say_once(f"timing the operators of {self.model.name} stepwise: {reason}")
        if wants & _KERNELS and not has_clock and self._has_kernels_twin():
            wants_more = wants & (_OPERATORS | _TENSORS)
            if not wants_more or (not wants_tensors and next(self._kernels_turn)):
                return KERNELS
        steps = wants & _OPERATORS and (wants_live & _OPERATORS or not is_timed)
        if steps or (wants_tensors and not self._can_tap()):
            return f"{STEPWISE}-{KERNELS}" if has_clock and wants & _KERNELS else STEPWISE
        times = wants & (_OPERATORS | _KERNELS) if has_clock else 0
        if wants_tensors:
            return f"{TAPPED}-{TIMED}" if times else TAPPED
        return _TIMED_PLANS[times] if times else self.serving_plans[0]

    def build(self, name: str) -> Plan:
        kind, _, also = name.partition("-")
        plan = self._build(kind)
        if isinstance(plan, TimedPlan):
            self.serving_plans = (FUSED, *_TIMED_PLANS.values())
        is_twin = name not in self.serving_plans
        if self.state != "none":
            plan = ClearingPlan(plan, self.model)
        if also:  # the serving instance gives those times
            plan.publishes = ~_KERNELS if also == KERNELS else _TENSORS
        if not is_twin or self.state != "none":
            return plan
        # A stepped operator has one thread, and the number of threads may change the order of a sum.
        is_provable = not why_no_clock() and (kind == TAPPED or not self.has_threads)
        is_provable &= can_be_proved(self.model, None if kind == TAPPED else self.folded)
        verdicts = self._verdicts.setdefault(name, {}) if is_provable and not also else None
        if self.is_repeatable or self._replay:
            return ProvingPlan(plan, f"the {name} plan of {self.model.name!r}", verdicts, self._replay)
        return plan

    def explain(self) -> ModelDescription:
        """Say which of the xnnpack backend's operators XNNPACK really takes, and how operators are timed."""
        description, operators = self.describe(), []
        delegated = self._delegated() if self.placement else set()
        for row, (subgraph, operator) in zip(description.operators, self.model.operators(), strict=True):
            if row.backend == "runtime" and TIMED in self.serving_plans:
                row = row._replace(backend="litert")
            elif row.backend == "xnnpack" and (subgraph.index, operator.index) not in delegated:
                row = row._replace(backend="litert", note=why_not_delegated(subgraph, operator))
            operators.append(row)
        notes = (
            [f"Operators are timed stepwise, which is slower: {reason}."]
            if (reason := why_no_clock())
            else []
        )
        if self._why_state_is_fixed:
            notes.append(f"It cannot be stepped, and its tensors cannot be read: {self._why_state_is_fixed}.")
        return replace(description, operators=operators, notes=notes)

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
        stepwise = self._stepwise()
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
                if not (isinstance(whole, LiteRtModel) and whole.clock):
                    return WholeModelPlan(whole)
                self._mapper = self._mapper or Mapper(whole.model)
                return TimedPlan(whole, self._mapper)
        return self._executor_plan(partitioning.neighbours)

    def _stepwise(self) -> ExecutorPlan:
        """LiteRT would give each operator a thread pool of its own, so here each has one thread."""
        alone = {
            backend: copy.copy(backend) for backend in self._backends() if isinstance(backend, LiteRtBackend)
        }
        for backend in alone.values():
            backend.threads = 1
        placement = {
            key: alone.get(b, b) if isinstance(b, LiteRtBackend) else b for key, b in self.placement.items()
        }
        return self._executor_plan(partitioning.single_operators, placement if self.has_threads else None)

    def _delegated(self) -> set[OperatorKey]:
        """Return the operators that XNNPACK runs in the serving plan."""
        plan = self._fused() if TIMED in self.serving_plans else None
        if isinstance(plan, TimedPlan) and isinstance(whole := plan.whole, LiteRtModel) and whole.clock:
            nodes = [node for node in whole.clock.nodes().values() if node.partition is not None]
            graphs = whole.model.subgraphs
            return {(n.subgraph, graphs[n.subgraph].operators[i].index) for n in nodes for i in n.operators}
        return {
            (subgraph.index, operator.index)
            for subgraph, operator in self.folded.operators()
            if isinstance(backend := self.placement.get((subgraph.index, operator.index)), XnnpackBackend)
            and backend.takes(Region.around(self.folded, subgraph, [operator]))
        }

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            _log.warning("%s", warning)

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

    def _has_kernels_twin(self) -> bool:
        is_xnnpack = {type(backend) for backend in self.placement.values()} == {XnnpackBackend}
        reason = why_layout_is_unknown()
        if not is_xnnpack or self.serving_plans[0] != FUSED or self.state != "none":
            reason = "it has state, or is not served fused on the xnnpack backend alone"
        if reason:
            self._say_once(f"carrying on without delegate kernel events: {reason}")
        return not reason

    def _can_tap(self) -> bool:
        """Whether one backend runs it whole, with no control flow to hide tensors in."""
        backends = set(self.placement.values())
        loads_whole = len(backends) == 1 and type(backends.pop()).load is not Backend.load
        return (
            loads_whole
            and self.serving_plans[0] == FUSED
            and not (self._splits_branches or self._has_control_flow)
        )

    @cached_property
    def _splits_branches(self) -> bool:
        """Whether the parallel executor has anything to gain, and gives the other executors' answers."""
        if self.config.executor != "parallel" or self._why_state_is_fixed:
            return False
        if all(len(partitioning.branches(s, self.placement)) <= 1 for s in self.folded.subgraphs):
            return False
        if not self.is_repeatable:
            return True
        generator = np.random.default_rng(0)
        plans = self._fused(), self._executor_plan(partitioning.branches)
        with suppress(InferenceError):  # the model may refuse made-up inputs
            for index in self.model.entry_subgraphs * takes_random_inputs(self.model):
                request = index, random_inputs(self.model.subgraphs[index], generator)
                whole, split = (run_listing_kernels(p, request, partial(p.run, request, None)) for p in plans)
                if not are_identical(whole[0], split[0]) or (not why_no_clock() and whole[1] != split[1]):
                    return False
        return True

    def _executor_plan(
        self, partition: partitioning.Partitioner, placement: Placement | None = None
    ) -> ExecutorPlan:
        plan = ExecutorPlan(self.folded, placement or self.placement, partition, self._executor)
        for job in plan.jobs() if self._replay else ():
            backend = self.placement.get((job.region.subgraph.index, job.operator.index))
            if self._replay and backend and not backend.is_repeatable:
                self._replay.cover(job)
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
