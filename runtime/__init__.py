"""Models and their execution. A session publishes events; it opens no log unless its settings ask for one."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

# Each name is imported on first use, because `optap run` reads the list of engines before it may load numpy.
_LAZY = {
    "calibration": "calibrate",
    "comparing.comparison": "Comparison compare",
    "config.settings": "Config",
    "engines.backend_registry": "BackendRegistry",
    "engines.base": "Adoption BackendDescription Engine ModelDescription OperatorDescription Setup",
    "engines.registry": "EngineRegistry",
    "engines.torch.calls": "export_onnx",
    "errors": "AccuracyError InferenceError InputError ModelError PlanError SessionClosedError",
    "inputs.files": "InputFiles",
    "inputs.samples": "read_samples",
    "inputs.signature": "Signature TensorSpec",
    "model.loading": "ModelFile",
    "model.region": "Region",
    "plans": "Plan WholeModel",
    "quantization.quantizing": "quantize",
    "quantization.verification": "verify",
    "serving.dumps": "PrepareConfig RunConfig",
    "session": "Session",
    "stepwise.backend": "Backend Kernel",
    "stepwise.function_sequence": "DynamicTensorContext Function FunctionSequence",
    "tap": "Tap tap",
    "tuning.models": "tune",
    "tuning.results": "Tuning",
}

if TYPE_CHECKING:
    from runtime.calibration import calibrate
    from runtime.comparing.comparison import Comparison, compare
    from runtime.config.settings import Config
    from runtime.engines.backend_registry import BackendRegistry
    from runtime.engines.base import (
        Adoption,
        BackendDescription,
        Engine,
        ModelDescription,
        OperatorDescription,
        Setup,
    )
    from runtime.engines.registry import EngineRegistry
    from runtime.engines.torch.calls import export_onnx
    from runtime.errors import (
        AccuracyError,
        InferenceError,
        InputError,
        ModelError,
        PlanError,
        SessionClosedError,
    )
    from runtime.inputs.files import InputFiles
    from runtime.inputs.samples import read_samples
    from runtime.inputs.signature import Signature, TensorSpec
    from runtime.model.loading import ModelFile
    from runtime.model.region import Region
    from runtime.plans import Plan, WholeModel
    from runtime.quantization.quantizing import quantize
    from runtime.quantization.verification import verify
    from runtime.serving.dumps import PrepareConfig, RunConfig
    from runtime.session import Session
    from runtime.stepwise.backend import Backend, Kernel
    from runtime.stepwise.function_sequence import DynamicTensorContext, Function, FunctionSequence
    from runtime.tap import Tap, tap
    from runtime.tuning.models import tune
    from runtime.tuning.results import Tuning
else:

    class _Package(ModuleType):
        def __getattr__(self, name: str) -> object:
            for module, names in _LAZY.items():
                if name in names.split():
                    found = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                    return globals().setdefault(name, found)
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")

        def __setattr__(self, name: str, value: object) -> None:
            """Importing the module `tap` would otherwise hide the function of that name."""
            if not (name in __all__ and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*globals(), *__all__})

    sys.modules[__name__].__class__ = _Package


__all__ = [
    "AccuracyError",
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
    "InputFiles",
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
    "Tuning",
    "WholeModel",
    "calibrate",
    "compare",
    "export_onnx",
    "quantize",
    "read_samples",
    "tap",
    "tune",
    "verify",
]
