"""Models and their execution. A session publishes events; it opens no log unless its settings ask for one."""

from runtime.backends.base import Backend, Kernel
from runtime.backends.registry import BackendRegistry
from runtime.calibration import calibrate
from runtime.config.settings import Config
from runtime.errors import InferenceError, InputError, ModelError, PlanError, SessionClosedError
from runtime.executors.function_sequence import FunctionSequence
from runtime.inputs.signature import Signature, TensorSpec
from runtime.serving.dumps import PrepareConfig, RunConfig
from runtime.session import Session

__all__ = [
    "Backend",
    "BackendRegistry",
    "Config",
    "FunctionSequence",
    "InferenceError",
    "InputError",
    "Kernel",
    "ModelError",
    "PlanError",
    "PrepareConfig",
    "RunConfig",
    "Session",
    "SessionClosedError",
    "Signature",
    "TensorSpec",
    "calibrate",
]
