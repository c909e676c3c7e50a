"""Models and their execution. A session publishes events; it opens no log unless its settings ask for one."""

from runtime.backends.base import Backend, Kernel
from runtime.backends.registry import BackendRegistry
from runtime.calibration import calibrate
from runtime.config.settings import Config
from runtime.executors.function_sequence import FunctionSequence
from runtime.serving.dumps import PrepareConfig, RunConfig
from runtime.session import Session

__all__ = [
    "Backend",
    "BackendRegistry",
    "Config",
    "FunctionSequence",
    "Kernel",
    "PrepareConfig",
    "RunConfig",
    "Session",
    "calibrate",
]
