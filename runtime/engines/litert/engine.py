"""The engine of .tflite and .circle models: it places their operators, and picks a plan for each want."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from instrument import EventType, TelemetrySource, UsageError
from runtime.config.keys import DEFAULT_BACKENDS, ONNXRUNTIME
from runtime.config.settings import ONNXRUNTIME_FIELDS, Config
from runtime.engines.backend_registry import BackendRegistry
from runtime.engines.base import Adoption, BackendDescription, GraphEngine, ModelDescription, Setup, Warnings
from runtime.engines.inspection import processor_facts
from runtime.engines.litert.adoption import adopt
from runtime.engines.litert.backend import XnnpackBackend
from runtime.engines.litert.clock import why_no_clock
from runtime.engines.litert.delegates import DelegatedPlans
from runtime.engines.litert.kernel_matching import why_not_delegated
from runtime.engines.litert.plan_builder import ClearingPlan, PlanBuilder
from runtime.engines.litert.profiler_twin import why_layout_is_unknown
from runtime.engines.litert.recorder import TIMED_PLANS, TimedPlan
from runtime.errors import PlanError
from runtime.model.graph import Model
from runtime.model.loading import ModelFile, read_litert_model
from runtime.model.state import is_stateful, why_state_is_fixed
from runtime.plans import FUSED, KERNELS, PROFILING, STEPWISE, TAPPED, TIMED, Plan
from runtime.stepwise.backend import Backend, Meter
from runtime.stepwise.planning import (
    Candidates,
    OperatorKey,
    Placement,
    check_pins,
    find_candidates,
    refuse_unsupported,
)

_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TENSORS, _TRIALS = int(EventType.TENSOR_EVENT), int(EventType.TRIAL_EVENT)
_SOURCES = {"xnnpack": TelemetrySource.XNNPACK, "litert": TelemetrySource.INTERPRETER}


class LiteRtEngine(GraphEngine):
    adopts = "a LiteRT Interpreter, SignatureRunner or CompiledModel"
    foreign_settings = ONNXRUNTIME_FIELDS
    needs_early_clock = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._why_state_is_fixed = why_state_is_fixed(model)
        self.state = "hidden" if self._why_state_is_fixed else "movable" if is_stateful(model) else "none"
        self.placement: Placement = {}
        self._candidates: Candidates = {}
        self._builder: PlanBuilder | None = None
        self._delegated: DelegatedPlans | None = None
        """It stands in for the builder if the Config has delegates."""
        self._kernels_turn = itertools.cycle((True, False))
        self._warnings = Warnings()

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        return cls(model) if (model := read_litert_model(file)) else None

    @classmethod
    def warm_up(cls) -> None:
        why_no_clock()

    @classmethod
    def adopt(cls, target: object) -> Adoption | None:
        return adopt(target, cls._twin_of)

    @classmethod
    def _twin_of(cls, model: Model) -> Plan:
        """Build a plan that publishes tensors for a tap. It answers nobody, so it needs no check."""
        engine = cls(model)
        engine.prepare(Setup(Config(), BackendRegistry()))
        return engine._plans.build(TAPPED if engine._plans.can_tap else STEPWISE)

    def prepare(self, setup: Setup) -> None:
        self.config = config = setup.config
        self._setup = setup
        threads = config.litert_thread_count(config.litert_threads)
        self.settings = {"engine": "litert", "threads": threads, **processor_facts()}
        self._delegated = DelegatedPlans(self.model, setup) if config.delegates else None
        if self._delegated:
            self.is_sealed = self.has_threads = True  # a delegate may have threads of its own
            return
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
        self._builder = builder = PlanBuilder(self.model, setup, self._candidates)
        self.placement = builder.placement
        without = [backend.name for backend in self._backends() if not backend.has_fp16]
        if config.fp16 and without:
            warnings.warn(f"FP16_ENABLE has no effect on {', '.join(without)}", stacklevel=2)
        self.is_repeatable, self.has_threads = builder.is_repeatable, builder.has_threads
        is_built_in = all(backend.name in DEFAULT_BACKENDS for backend in self.placement.values())
        self.is_sealed = is_built_in and not setup.visit_sequence
        self.serving_plans = (STEPWISE if config.disable_compile else FUSED,)

    def plan_for(self, wants: int, wants_live: int) -> str:
        if self._delegated:
            return self._delegated_plan_for(self._delegated, wants, wants_live)
        if wants & _TRIALS:
            return PROFILING
        has_clock, wants_tensors = TIMED in self.serving_plans, wants & _TENSORS
        lacks_clock = not has_clock and self.config.timing == "auto"
        if wants & _OPERATORS and lacks_clock and (reason := why_no_clock()):
            self._warnings.say_once(f"timing the operators of {self.model.name} stepwise: {reason}")
        if wants & _KERNELS and not has_clock and self._has_kernels_twin():
            if wants_tensors:
                self._warnings.say_once(
                    "without the clock, runs that give tensors give no delegate kernel events"
                )
            elif not wants & _OPERATORS or next(self._kernels_turn):
                return KERNELS
        steps = wants & _OPERATORS and (wants_live & _OPERATORS or not self._is_timed())
        if steps or (wants_tensors and not self._plans.can_tap):
            return f"{STEPWISE}-{KERNELS}" if has_clock and wants & _KERNELS else STEPWISE
        return self._unstepped_plan_for(wants)

    def build(self, name: str) -> Plan:
        kind, _, also = name.partition("-")
        plan = (self._delegated or self._plans).build(kind)
        if isinstance(plan, TimedPlan):
            self.serving_plans = (FUSED, *TIMED_PLANS.values())
        if self.state != "none":
            plan = ClearingPlan(plan, self.model)
        if also:  # the serving instance gives those times
            plan.publishes = ~_KERNELS if also == KERNELS else _TENSORS
        if self._delegated:
            return self._delegated.for_all_threads(plan) if name in self.serving_plans else plan
        if name in self.serving_plans or self.state != "none":
            return plan
        return self._plans.checked(name, plan)

    def explain(self) -> ModelDescription:
        """Say which of the xnnpack backend's operators XNNPACK really takes, and how operators are timed."""
        description, operators = self.describe(), []
        if self._delegated:
            return replace(description, notes=self._delegated.notes)
        is_timed = self._is_timed()
        delegated = self._plans.xnnpack_operators(TIMED in self.serving_plans) if self.placement else set()
        for row, (subgraph, operator) in zip(description.operators, self.model.operators(), strict=True):
            is_delegated = (subgraph.index, operator.index) in delegated
            if row.backend == "runtime" and is_timed:
                row = row._replace(backend="xnnpack" if is_delegated else "litert")
            elif row.backend == "xnnpack" and not is_delegated:
                row = row._replace(backend="litert", note=why_not_delegated(subgraph, operator))
            operators.append(row)
        notes = []
        if reason := why_no_clock():
            notes.append(f"Operators are timed stepwise, which is slower: {reason}.")
        if self._why_state_is_fixed:
            notes.append(f"It cannot be stepped, and its tensors cannot be read: {self._why_state_is_fixed}.")
        return replace(description, operators=operators, notes=notes)

    def use_meters(self, meters: Mapping[str, Meter]) -> None:
        for backend in self._backends():
            backend.meter = meters.get(backend.name)

    def close(self) -> None:
        if self._builder:
            self._builder.close()

    @property
    def folded(self) -> Model:
        """The model with the operators whose inputs are all constant computed."""
        return self._plans.folded

    @property
    def _plans(self) -> PlanBuilder:
        if self._delegated:
            raise UsageError("this needs a session without delegates")
        assert self._builder, "prepare comes first"
        return self._builder

    def _delegated_plan_for(self, plans: DelegatedPlans, wants: int, wants_live: int) -> str:
        steps = wants & _OPERATORS and (wants_live & _OPERATORS or self.config.timing != "auto")
        if steps or wants & _TRIALS:
            raise PlanError(
                f"operators cannot be stepped under {plans.name}; open the model without delegates"
            )
        if wants & (_OPERATORS | _KERNELS | _TENSORS):
            self._warnings.say_once(f"{self.model.name}: {' '.join(plans.notes)}")
        return self._unstepped_plan_for(wants)

    def _unstepped_plan_for(self, wants: int) -> str:
        times = wants & (_OPERATORS | _KERNELS) if TIMED in self.serving_plans else 0
        if wants & _TENSORS:
            return f"{TAPPED}-{TIMED}" if times else TAPPED
        return TIMED_PLANS[times] if times else self.serving_plans[0]

    def _is_timed(self) -> bool:
        """Whether operators are timed on the serving instance."""
        return (
            TIMED in self.serving_plans and self.config.timing == "auto" and self.config.executor == "linear"
        )

    def _backends(self) -> list[Backend]:
        in_use = set(self.placement.values())
        return [backend for backend in self._setup.backends.values() if backend in in_use] if in_use else []

    def _backend_names(self) -> Mapping[OperatorKey, str]:
        if plans := self._delegated:
            keys = ((subgraph.index, operator.index) for subgraph, operator in self.model.operators())
            return {key: plans.backend_names.get(key, plans.name) for key in keys}
        placed = {key: backend.name for key, backend in self.placement.items()}
        return placed or {key: "" if found else "UNSUPPORTED" for key, found in self._candidates.items()}

    def _describe_backends(self) -> list[BackendDescription]:
        if plans := self._delegated:
            return [BackendDescription(plans.name, plans.properties, self._weights_bytes(plans.name))]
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

    def _has_kernels_twin(self) -> bool:
        is_xnnpack = {type(backend) for backend in self.placement.values()} == {XnnpackBackend}
        reason = why_layout_is_unknown()
        if not is_xnnpack or self.serving_plans[0] != FUSED or self.state != "none":
            reason = "it has state, or is not served fused on the xnnpack backend alone"
        if reason:
            self._warnings.say_once(f"carrying on without delegate kernel events: {reason}")
        return not reason
