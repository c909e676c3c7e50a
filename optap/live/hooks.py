"""Notices each model that the program makes, and imports no engine to do so."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from optap.live.faults import contained, leave_out_this_frame
from optap.live.forks import forks_held_back
from optap.live.imports import call_after_import
from optap.live.isolation import PRIVATE, ROOT, is_ours

ENGINE_CLASSES = {
    "onnxruntime.capi.onnxruntime_inference_collection": "InferenceSession",
    "ai_edge_litert.interpreter": "Interpreter",
    "ai_edge_litert.compiled_model": "CompiledModel",
    "tensorflow.lite.python.interpreter": "Interpreter",
    "tflite_runtime.interpreter": "Interpreter",
}
_TORCH_INTERCEPTION = f"{os.sep}torch{os.sep}interception.py"
_RUNTIME = f"{ROOT}runtime{os.sep}"
_OWN_CLASSES = {"runtime.session": "Session", "runtime.tap": "Tap"}

Listener = Callable[..., object]
"""Gets what was made and, if it came from a constructor, the positional and the named arguments of that."""


class Hooks:
    """Tells one listener about models, and another about the program's own sessions and taps."""

    def __init__(self) -> None:
        self._is_installed = False
        self._forget_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_lock)

    def install(self, on_model: Listener, on_own: Listener | None = None) -> bool:
        """Patch the engines, now or as they are imported. Return False if that was done already."""
        was_installed, self._is_installed = self._is_installed, True
        if was_installed:
            return False
        patches = {"torch": functools.partial(self._watch_torch, on_model)}
        for module, name in ENGINE_CLASSES.items():
            patches[module] = functools.partial(self._watch_class, name, on_model)
        if on_own:
            for module, name in _OWN_CLASSES.items():
                patch = functools.partial(self._watch_own, name, on_own)
                patches[module] = patches[f"{PRIVATE}.{module}"] = patch
        call_after_import(patches)
        return True

    def _watch_own(self, name: str, listener: Listener, module: ModuleType) -> None:
        if is_ours(getattr(module, "__file__", None)):
            self._watch_class(name, listener, module)

    def _watch_class(self, name: str, listener: Listener, module: ModuleType) -> None:
        with contained(f"{module.__name__} is not observed"):
            watched = getattr(module, name)
            construct = watched.__init__
            if getattr(construct, "optap_watches", None) is watched:  # under its other name
                return

            @functools.wraps(construct)
            def construct_and_tell(made: object, /, *args: Any, **kwargs: Any) -> None:
                try:
                    construct(made, *args, **kwargs)
                except BaseException as error:
                    leave_out_this_frame(error)
                    raise
                self._tell(listener, made, (args, kwargs))

            vars(construct_and_tell)["optap_watches"] = watched
            watched.__init__ = construct_and_tell

    def _watch_torch(self, listener: Listener, module: ModuleType) -> None:
        with forks_held_back(), contained("PyTorch is not observed"):
            from runtime.engines.torch.interception import watch_models

            watch_models(functools.partial(self._tell, listener))

    def _tell(self, listener: Listener, made: object, *arguments: object) -> None:
        with contained(f"a {type(made).__name__} is not observed"):
            if not _is_made_by_optap():
                with forks_held_back(), self._lock:
                    listener(made, *arguments)

    def _forget_lock(self) -> None:
        self._lock = threading.RLock()


@functools.cache
def hooks() -> Hooks:
    """Return this process's hooks."""
    return Hooks()


def _is_made_by_optap() -> bool:
    """Say whether the object is a session's engine or a twin, or the agent's own tap."""
    for frame in _frames(sys._getframe()):
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "_call_impl":
            return False  # the program's forward, which a tap further out may have called
        if file.startswith(_RUNTIME) and not file.endswith(f"{os.sep}tap.py"):
            return not file.endswith(_TORCH_INTERCEPTION)  # there, the program has called a module
    return False


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
