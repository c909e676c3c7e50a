"""The engine of ONNX models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from instrument import EventType, raise_if_interruption
from runtime.config.settings import LITERT_FIELDS
from runtime.engines.base import Adoption, BackendDescription, GraphEngine, ModelDescription, Setup
from runtime.engines.onnxruntime.adoption import KERNELS_NOTE, SessionAdoption
from runtime.engines.onnxruntime.clock import installed_clock, prepare_clock
from runtime.engines.onnxruntime.interception import session_class
from runtime.engines.onnxruntime.opener import CPU_PROVIDER, NAME, ORT_HAS_NO_TWIN, Opener, settings_of
from runtime.engines.onnxruntime.plans import ServingPlan, TappedPlan
from runtime.engines.onnxruntime.recorder import PARALLEL_IS_UNHEARD
from runtime.engines.onnxruntime.steps import TapeReader
from runtime.engines.onnxruntime.stepwise import StepwisePlan
from runtime.errors import ModelError, PlanError
from runtime.inputs.samples import random_inputs
from runtime.model.graph import OnnxModel
from runtime.model.loading import ModelFile, read_onnx_model
from runtime.plans import FUSED, STEPWISE, TAPPED, TIMED, Plan
from runtime.stepwise.planning import OperatorKey

_STEPWISE_AND_TAPPED = f"{STEPWISE}-{TAPPED}"
_TAPPED_AND_TIMED = f"{TAPPED}-{TIMED}"


class OnnxEngine(GraphEngine):
    model: OnnxModel
    adopts = "an onnxruntime.InferenceSession"
    foreign_settings = LITERT_FIELDS
    serving_plans = FUSED, TIMED
    is_sealed = True
    notes: Sequence[str] = (KERNELS_NOTE,)
    _reader: TapeReader
    _opener: Opener | None = None
    _serving: ServingPlan | None = None
    _fallback_note = ""
    """Says why the serving instance cannot be timed, once that has been found."""

    @classmethod
    def adopt(cls, target: object) -> Adoption | None:
        return SessionAdoption(target) if isinstance(target, session_class() or ()) else None

    @classmethod
    def warm_up(cls) -> None:
        with suppress(ImportError):
            import onnx  # noqa: F401
        with suppress(ImportError):
            prepare_clock()

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        return cls(model) if (model := read_onnx_model(file)) else None

    def prepare(self, setup: Setup) -> None:
        if NAME not in setup.config.backends:
            raise ModelError(f"{self.model.name} is an ONNX model; add {NAME} to the backends")
        self._opener = Opener(setup.config)
        self.has_threads = self._opener.has_threads
        model = self.model
        self._reader = TapeReader(model.name, lambda: model)
        if self.model.ort_numbering:
            self.notes = KERNELS_NOTE, f"It cannot be stepped or give tensors: {ORT_HAS_NO_TWIN}."

    def explain(self) -> ModelDescription:
        """Give each operator the provider that its events name."""
        description = self.describe()
        if self._opener is None:
            return description
        notes = description.notes if self._can_time() else (*description.notes, self._fallback_note)
        providers = self._providers(self._opener)
        operators = [
            operator._replace(backend=provider)
            if (provider := providers.get((operator.subgraph, operator.index)))
            else operator._replace(note="a trial run did not show its provider")
            for operator in description.operators
        ]
        return replace(description, operators=operators, notes=notes)

    def plan_for(self, wants: int, wants_live: int) -> str:
        name = self._cheapest_plan(wants, wants_live)
        if self.model.ort_numbering and name not in self.serving_plans:
            raise PlanError(f"{self.model.name} has no {name} plan: {ORT_HAS_NO_TWIN}")
        return name

    def _cheapest_plan(self, wants: int, wants_live: int) -> str:
        assert self._opener is not None
        has_tensors = wants & EventType.TENSOR_EVENT
        if not wants & EventType.OPERATOR_INVOKE_EVENT:
            return TAPPED if has_tensors else FUSED
        if not wants_live & EventType.OPERATOR_INVOKE_EVENT and self._opener.config.timing != STEPWISE:
            if self._can_time():
                return _TAPPED_AND_TIMED if has_tensors else TIMED
            self._reader.warnings.say_once(self._fallback_note)
        if not self._opener.is_on_cpu:
            raise PlanError(f"operators can be stepped only when {CPU_PROVIDER} is the one provider")
        return _STEPWISE_AND_TAPPED if has_tensors else STEPWISE

    def build(self, name: str) -> Plan:
        opener, model = self._opener, self.model
        assert opener is not None
        if name in self.serving_plans:
            session = opener.open_serving(model.file)
            self._serving = ServingPlan(session, model.subgraphs[0], self._reader)
            self.settings = settings_of(session)
            # With threads, a forked child must build its own instance, whatever has become of the file.
            model.file.release(keeps_copy=self.has_threads)
            return self._serving
        if name in (TAPPED, _TAPPED_AND_TIMED):
            plan = TappedPlan(opener, model)
            plan.gives_answer &= not opener.has_hidden_kernels
            if name == _TAPPED_AND_TIMED:
                plan.publishes = int(EventType.TENSOR_EVENT)
            return plan
        tapped = TappedPlan(opener, model) if name == _STEPWISE_AND_TAPPED else None
        return StepwisePlan(opener, model, tapped)

    def _can_time(self) -> bool:
        """Put the clock into onnxruntime, the first time. Return whether it can hear this model's kernels."""
        if not self._fallback_note:
            try:
                if self._opener and self._opener.is_parallel:
                    raise PlanError(PARALLEL_IS_UNHEARD)
                installed_clock()
                if self._serving:
                    self._serving.start_timing()
            except PlanError as error:
                self._fallback_note = f"Operators are timed stepwise, on a slower copy of the model: {error}."
        return not self._fallback_note

    def _providers(self, opener: Opener) -> Mapping[OperatorKey, str]:
        """Among several providers, only a run shows which one has an operator."""
        if opener.is_on_cpu:
            return dict.fromkeys(self._backend_names(), CPU_PROVIDER)
        try:
            inputs = random_inputs(self.model.subgraphs[0], np.random.default_rng(0))
            return self._serving.providers_in((0, inputs)) if self._serving and self._can_time() else {}
        except Exception as error:  # the model may refuse made-up inputs, with an error of any class
            raise_if_interruption(error)
            return {}

    def _backend_names(self) -> Mapping[OperatorKey, str]:
        return {(subgraph.index, operator.index): NAME for subgraph, operator in self.model.operators()}

    def _describe_backends(self) -> list[BackendDescription]:
        opener = self._opener
        return [BackendDescription(NAME, opener.properties(), self._weights_bytes(NAME))] if opener else []
