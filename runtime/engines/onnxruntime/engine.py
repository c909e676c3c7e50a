"""The engine of ONNX models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

from instrument import EventType
from runtime.engines.base import BackendDescription, Setup
from runtime.engines.graph_engine import GraphEngine
from runtime.engines.onnxruntime.fused import SessionModel
from runtime.engines.onnxruntime.kernels import split_into_kernels
from runtime.engines.onnxruntime.opener import NAME, Opener
from runtime.engines.onnxruntime.stepwise import StepwisePlan
from runtime.engines.onnxruntime.tapped import TappedPlan
from runtime.errors import ModelError, PlanError
from runtime.formats.loading import ModelFile, read_onnx_model
from runtime.graph.model import OnnxModel
from runtime.planning.placement import OperatorKey
from runtime.planning.plans import FUSED, STEPWISE, TAPPED, Plan, WholeModelPlan

_RANDOM_TYPES = ("Random", "Multinomial", "Bernoulli")
_STEPWISE_AND_TAPPED = f"{STEPWISE}-{TAPPED}"


class OnnxEngine(GraphEngine):
    notes = ("Its operator events are onnxruntime's kernels, so it has no delegate kernel events.",)
    _opener: Opener | None = None

    def __init__(self, model: OnnxModel) -> None:
        super().__init__(model)
        self._file, self._source = model.file, model.subgraphs[0]
        self.is_repeatable = not any(str(op.type).startswith(_RANDOM_TYPES) for _, op in model.operators())

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        return cls(model) if (model := read_onnx_model(file)) else None

    def prepare(self, setup: Setup) -> None:
        if NAME not in setup.config.backends:
            raise ModelError(f"{self.model.name} is an ONNX model; add {NAME} to the backends")
        self._opener, self.has_threads = Opener(setup.config), setup.config.threads > 1

    def plan_for(self, wants: int, wants_live: int) -> str:
        if wants & (EventType.OPERATOR_INVOKE_EVENT | EventType.TRIAL_EVENT):
            return _STEPWISE_AND_TAPPED if wants & EventType.TENSOR_EVENT else STEPWISE
        return TAPPED if wants & EventType.TENSOR_EVENT else FUSED

    def build(self, name: str) -> Plan:
        opener = self._opener
        assert opener is not None
        plan: Plan
        if name == FUSED:
            plan = WholeModelPlan(SessionModel(opener.open(self._file), self._source))
            plan.is_thread_safe = True
            return plan
        if name == TAPPED:
            plan = TappedPlan(opener, self._file, self._source)
        elif opener.is_on_cpu:
            tapped = TappedPlan(opener, self._file, self._source) if name == _STEPWISE_AND_TAPPED else None
            plan = StepwisePlan(split_into_kernels(opener, self._file, self._source), self._source, tapped)
        else:
            raise PlanError("operators can be timed only when CPUExecutionProvider is the one provider")
        return plan

    def _backend_names(self) -> Mapping[OperatorKey, str]:
        return {(subgraph.index, operator.index): NAME for subgraph, operator in self.model.operators()}

    def _describe_backends(self) -> list[BackendDescription]:
        opener = self._opener
        return [BackendDescription(NAME, opener.properties(), self._weights_bytes(NAME))] if opener else []
