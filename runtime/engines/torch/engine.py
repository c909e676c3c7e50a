"""PyTorch's entry in the registry."""

from __future__ import annotations

import sys

from runtime.engines.adoption import Adoption
from runtime.engines.base import Engine


class TorchEngine(Engine):
    """It opens no file and is never instantiated: a module is always the application's own."""

    adopts = "a torch.nn.Module"

    @classmethod
    def adopt(cls, target: object) -> Adoption | None:
        if not isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ())):
            return None
        from runtime.engines.torch.adoption import ModuleAdoption

        return ModuleAdoption(target)
