"""PyTorch's entry in the registry."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from runtime.engines.base import Adoption, Engine, ModelDescription
from runtime.errors import PlanError
from runtime.plans import Plan


class TorchEngine(Engine):
    """It opens no file and so serves no Session: a module is always the application's own."""

    adopts = "a torch.nn.Module"

    @classmethod
    def adopt(cls, target: object) -> Adoption | None:
        if not isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ())):
            return None
        from runtime.engines.torch.adoption import ModuleAdoption

        return ModuleAdoption(target)

    @classmethod
    def watch(cls, listener: Callable[[Any], object]) -> None:
        from runtime.engines.torch.generation import watch_generation, watch_loads
        from runtime.engines.torch.interception import watch_models

        watch_models(listener)
        watch_generation()
        watch_loads()

    @classmethod
    def models_among(cls, instances: Sequence[Any]) -> Sequence[Any]:
        from runtime.engines.torch.interception import models_among

        return models_among(instances)

    @classmethod
    def warm_up(cls) -> None:
        if "torch" in sys.modules:
            from runtime.engines.torch import adoption, clock  # noqa: F401

            clock.why_no_clock()

    def describe(self) -> ModelDescription:
        return ModelDescription("PyTorch")

    def build(self, name: str) -> Plan:
        raise PlanError("a Session cannot run PyTorch; use `tap` on the module")
