"""Models and their execution. A session publishes events; it opens no log unless its settings ask for one."""

import importlib
from typing import TYPE_CHECKING

from runtime.config.settings import Config
from runtime.engines.adoption import Adoption
from runtime.engines.backend_registry import BackendRegistry
from runtime.engines.base import Engine, Setup
from runtime.engines.description import BackendDescription, ModelDescription, OperatorDescription
from runtime.engines.registry import EngineRegistry
from runtime.errors import InferenceError, InputError, ModelError, PlanError, SessionClosedError
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.loading import ModelFile
from runtime.model.region import Region
from runtime.plans import Plan, WholeModel
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.function_sequence import DynamicTensorContext, Function, FunctionSequence
from runtime.tap import Tap, tap

# These modules are imported on first use, because a tap needs none of them and `optap run` must start fast.
_LAZY = {
    "calibrate": "calibration",
    "compare": "comparing.comparison",
    "Comparison": "comparing.comparison",
    "PrepareConfig": "serving.dumps",
    "RunConfig": "serving.dumps",
    "Session": "session",
}

if TYPE_CHECKING:
    from runtime.calibration import calibrate
    from runtime.comparing.comparison import Comparison, compare
    from runtime.serving.dumps import PrepareConfig, RunConfig
    from runtime.session import Session
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = [
    "Adoption",
    "Backend",
    "BackendDescription",
    "BackendRegistry",
    "Comparison",
    "Config",
    "DynamicTensorContext",
    "Engine",
    "EngineRegistry",
    "Function",
    "FunctionSequence",
    "InferenceError",
    "InputError",
    "Kernel",
    "ModelDescription",
    "ModelError",
    "ModelFile",
    "OperatorDescription",
    "Plan",
    "PlanError",
    "PrepareConfig",
    "Region",
    "RunConfig",
    "Session",
    "SessionClosedError",
    "Setup",
    "Signature",
    "Tap",
    "TensorSpec",
    "WholeModel",
    "calibrate",
    "compare",
    "tap",
]
