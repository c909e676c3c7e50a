"""Imports the libraries that only one engine's models need, and says what to do where one is unusable."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

from runtime.errors import ModelError

NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
"""With this variable set to 1, onnxruntime uploads nothing. It reads it once, as it is imported."""


def require_litert(module: str) -> Any:
    """Return a module of LiteRT, or raise ModelError."""
    return _require(f"ai_edge_litert.{module}", "LiteRT", ["ai_edge_litert"])


def require_onnx() -> Any:
    """Return the onnx library, or raise ModelError."""
    return _require("onnx", "ONNX", ["onnx", "onnxruntime"])


def require_onnxruntime() -> Any:
    """Return onnxruntime, or raise ModelError.

    Its telemetry is off, unless the application has chosen first, by importing it or by setting the variable.
    The environment is left as it was.
    """
    is_ours_to_choose = "onnxruntime" not in sys.modules and NO_TELEMETRY not in os.environ
    if is_ours_to_choose:
        os.environ[NO_TELEMETRY] = "1"
    try:
        return _require("onnxruntime", "ONNX", ["onnx", "onnxruntime"])
    finally:
        if is_ours_to_choose:
            os.environ.pop(NO_TELEMETRY, None)


def _require(module: str, kind: str, needed: list[str]) -> Any:
    """Name only what is missing, since installing onnxruntime would overwrite an accelerated build of it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # a native library that does not fit this machine may raise anything
        missing = [name for name in needed if not (sys.modules.get(name) or find_spec(name))]
        if (package := module.partition(".")[0]) not in missing:
            cause = " ".join(str(error).split())
            raise ModelError(f"{package} is installed, but cannot be imported: {cause}") from error
        raise ModelError(f"{kind} models need: pip install {' '.join(missing).replace('_', '-')}") from error
