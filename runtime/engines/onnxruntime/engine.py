"""Builds the plans of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from instrument import Bus, EventType
from runtime.config.settings import Config
from runtime.engines.litert.engine import Planner
from runtime.engines.onnxruntime.fused import SessionEngine
from runtime.engines.onnxruntime.kernels import KernelSequence, split_into_kernels
from runtime.engines.onnxruntime.opener import NAME, OnnxRuntimeBackend
from runtime.engines.onnxruntime.stepwise import StepwisePlan
from runtime.engines.onnxruntime.tapped import TappedSession, TappedSessionPlan
from runtime.errors import ModelError, PlanError
from runtime.graph.model import Model
from runtime.planning.placement import OperatorKey
from runtime.planning.plans import FUSED, KERNELS, STEPWISE, TAPPED, EnginePlan, Plan

_RANDOM_TYPES = ("Random", "Multinomial", "Bernoulli")


class OnnxPlanner(Planner):
    """onnxruntime's sessions are thread-safe, so all instances of a plan share theirs."""

    def __init__(self, model: Model, config: Config, bus: Bus) -> None:
        super().__init__(model, config, bus)
        assert model.onnx is not None
        if NAME not in config.backends:
            raise ModelError(f"{model.name} is an ONNX model; add {NAME} to the backends")
        self.backend = OnnxRuntimeBackend(config)
        self._file, self._source = model.onnx, model.subgraphs[0]
        self._is_repeatable = not any(op.type.startswith(_RANDOM_TYPES) for _, op in model.operators())

    def plan_for(self, mask: int) -> str:
        if mask & (EventType.OPERATOR_INVOKE_EVENT | EventType.TRIAL_EVENT):
            return STEPWISE
        return TAPPED if mask & EventType.TENSOR_EVENT else FUSED

    def backend_names(self) -> Mapping[OperatorKey, str]:
        return {(subgraph.index, operator.index): NAME for subgraph, operator in self.model.operators()}

    def _build(self, name: str) -> Plan:
        if name == FUSED:
            return EnginePlan(self._engine, self.bus, is_repeatable=self._is_repeatable)
        if name == TAPPED:
            return TappedSessionPlan(self._tapped, self.bus, is_repeatable=self._is_repeatable)
        if name == KERNELS:
            raise PlanError("it does not run on the xnnpack backend")
        return StepwisePlan(
            self._kernels, self._source, self.bus, lambda: self._tapped, is_repeatable=self._is_repeatable
        )

    @cached_property
    def _engine(self) -> SessionEngine:
        return SessionEngine(self.backend.open(self._file), self._source)

    @cached_property
    def _tapped(self) -> TappedSession:
        try:
            return TappedSession(self.backend, self._file, self._source)
        except (ModelError, OSError) as error:  # a stepwise run may be the first to ask, and must go on
            raise PlanError(f"its tensors cannot be tapped: {error}") from error

    @cached_property
    def _kernels(self) -> KernelSequence:
        if not self.backend.is_on_cpu:
            raise PlanError("operators can be timed only when CPUExecutionProvider is the one provider")
        return split_into_kernels(self.backend, self._file, self._source)
