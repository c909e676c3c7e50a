"""The one list of engines. base.py has the seam that each of them fills.

This module imports no engine and no numpy, because `optap run` reads the list when a process starts.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from runtime.engines.base import Engine

__all__ = ["BUILT_IN", "EngineEntry", "installed_engines"]


class EngineEntry(NamedTuple):
    """What is known of an engine before it is imported."""

    target: str
    """Its class, as "module:Class". A leading dot stands for this package."""
    watches: Mapping[str, str] = {}
    """For each module that a program may import, the class in it whose instances are this engine's models."""
    is_found_by_calls: bool = False
    """Whether `Engine.watch` finds its models. Otherwise each instance of a watched class is one."""

    def load(self) -> type[Engine]:
        """Import the engine."""
        module, _, name = self.target.partition(":")
        engine: type[Engine] = getattr(importlib.import_module(module, __name__), name)
        return engine


BUILT_IN = (
    EngineEntry(
        ".litert.engine:LiteRtEngine",
        {
            "ai_edge_litert.interpreter": "Interpreter",
            "ai_edge_litert.compiled_model": "CompiledModel",
            "tensorflow.lite.python.interpreter": "Interpreter",
            "tflite_runtime.interpreter": "Interpreter",
        },
    ),
    EngineEntry(
        ".onnxruntime.engine:OnnxEngine",
        {"onnxruntime.capi.onnxruntime_inference_collection": "InferenceSession"},
    ),
    EngineEntry(
        ".torch.engine:TorchEngine",
        {
            "torch": "nn.Module",
            "transformers.generation.utils": "GenerationMixin",
            "transformers.modeling_utils": "PreTrainedModel",
        },
        is_found_by_calls=True,
    ),
)


def installed_engines() -> list[EngineEntry]:
    """List the entry points in the group `optap.engines`. One named `module.Class` watches that class."""
    from importlib.metadata import entry_points  # slow, and seldom needed

    entries = []
    for point in entry_points(group="optap.engines"):
        module, _, name = point.name.rpartition(".")
        entries.append(EngineEntry(f"{point.module}:{point.attr}", {module: name} if module else {}))
    return entries
