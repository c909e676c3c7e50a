"""Builds the plans of one model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from instrument import Bus, OptapError
from runtime.backends.base import Backend
from runtime.errors import ModelError, PlanError
from runtime.graph.model import Model
from runtime.graph.state import is_stateful, why_state_is_fixed
from runtime.planning.folding import fold_constants
from runtime.planning.placement import place
from runtime.planning.plans import FUSED, EnginePlan, ExecutorPlan, Plan


class Planner:
    def __init__(self, model: Model, backends: Sequence[Backend], bus: Bus) -> None:
        self.model = model
        self.placement = place(model, backends)
        self.is_stateful = is_stateful(model)
        self.why_state_is_fixed = why_state_is_fixed(model)
        self._backends_in_use = set(self.placement.values()) or {backends[0]}
        self._bus = bus

    def build(self, name: str) -> Plan:
        """A new instance. Failing to build the fused plan is a ModelError, and any other a PlanError."""
        try:
            return self._fused() if name == FUSED else self._stepwise()
        except Exception as error:
            kind = ModelError if name == FUSED else PlanError
            cause = error if isinstance(error, OptapError | RuntimeError | ValueError) else repr(error)
            raise kind(f"cannot build the {name} plan of {self.model.name}: {cause}") from error

    def _fused(self) -> Plan:
        if len(self._backends_in_use) == 1 and (engine := next(iter(self._backends_in_use)).load(self.model)):
            return EnginePlan(engine, self._bus)
        return ExecutorPlan(self._folded, self.placement, self._bus, stepwise=False)

    def _stepwise(self) -> Plan:
        if self.why_state_is_fixed:
            raise PlanError(self.why_state_is_fixed)
        return ExecutorPlan(self._folded, self.placement, self._bus, stepwise=True)

    @cached_property
    def _folded(self) -> Model:
        return fold_constants(self.model, self.placement)
