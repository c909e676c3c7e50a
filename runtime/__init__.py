"""Models and their execution. A session publishes events; it opens no log unless its settings ask for one."""

from runtime.backends.base import Backend, Kernel, WholeModel
from runtime.backends.registry import BackendRegistry
from runtime.calibration import calibrate
from runtime.config.settings import Config
from runtime.engines.adoption import Adoption
from runtime.engines.base import BackendDescription, Engine, ModelDescription, OperatorDescription, Setup
from runtime.engines.registry import EngineRegistry
from runtime.errors import InferenceError, InputError, ModelError, PlanError, SessionClosedError
from runtime.executors.function_sequence import DynamicTensorContext, Function, FunctionSequence
from runtime.formats.loading import ModelFile
from runtime.graph.region import Region
from runtime.inputs.signature import Signature, TensorSpec
from runtime.planning.plans import Plan
from runtime.serving.dumps import PrepareConfig, RunConfig
from runtime.session import Session
from runtime.tap import Tap, tap

__all__ = [
    "Adoption",
    "Backend",
    "BackendDescription",
    "BackendRegistry",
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
    "tap",
]
