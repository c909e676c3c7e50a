"""Notices each model that the program makes, and imports no engine to do so."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from optap.live.faults import contained
from optap.live.imports import call_after_import
from optap.live.isolation import PRIVATE, is_ours

ENGINE_CLASSES = {
    "onnxruntime.capi.onnxruntime_inference_collection": "InferenceSession",
    "ai_edge_litert.interpreter": "Interpreter",
    "ai_edge_litert.compiled_model": "CompiledModel",
    "tensorflow.lite.python.interpreter": "Interpreter",
    "tflite_runtime.interpreter": "Interpreter",
}
TORCH_MODULES = "torch.nn.modules.module"
_OWN_CLASSES = {"runtime.session": "Session", "runtime.tap": "Tap"}
_CALL_SLOT = "_compiled_call_impl"
_TORCH_TRACERS = "torch.fx._symbolic_trace", "torch.jit._trace", "torch.export", "torch.onnx"

Listener = Callable[[Any], object]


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
        patches = {TORCH_MODULES: functools.partial(self._watch_torch, on_model)}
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
                construct(made, *args, **kwargs)
                self._tell(listener, made)

            vars(construct_and_tell)["optap_watches"] = watched
            watched.__init__ = construct_and_tell

    def _watch_torch(self, listener: Listener, module: ModuleType) -> None:
        with contained("PyTorch is not observed"):
            if vars(module.Module).get(_CALL_SLOT, "absent") is not None:
                raise RuntimeError("this version calls its modules in a way that optap does not know")
            setattr(module.Module, _CALL_SLOT, _FirstCall(module, functools.partial(self._tell, listener)))

    def _tell(self, listener: Listener, made: object) -> None:
        with contained(f"a {type(made).__name__} is not observed"):
            if not _is_made_by_optap():
                with self._lock:
                    listener(made)

    def _forget_lock(self) -> None:
        self._lock = threading.RLock()


@functools.cache
def hooks() -> Hooks:
    """Return this process's hooks."""
    return Hooks()


class _FirstCall:
    """Stands for the class attribute that every call of a torch module reads first, and which is None.

    It stores None on the instance, which hides it from then on. So later calls cost nothing, there is no hook
    to turn a fast path off, and torch leaves that attribute out of copies and pickles.
    """

    def __init__(self, modules: Any, listener: Listener) -> None:
        self._torch, self._listener = modules.torch, listener
        self._call = modules.Module._wrapped_call_impl.__code__

    def __get__(self, module: Any, owner: object = None) -> Any:
        if module is None or self._torch.compiler.is_compiling() or sys._getframe(1).f_code is not self._call:
            return None
        is_outermost = True
        for frame in _frames(sys._getframe(1).f_back):
            caller = frame.f_globals.get("__name__") or ""
            if caller.startswith(_TORCH_TRACERS):  # this is no real call; the real one may follow
                return None
            if frame.f_code is self._call or caller == "torch._dynamo.eval_frame":
                # A compiled module's own __call__ is in that file too.
                is_outermost = frame.f_code.co_name == "__call__" and frame.f_locals.get("self") is module
                if not is_outermost:
                    break
        vars(module)[_CALL_SLOT] = None
        if is_outermost and is_torch_model(module):
            self._listener(module)
        return vars(module).get(_CALL_SLOT)


def is_torch_model(module: Any) -> bool:
    """Say no to a stock loss or activation, which programs make afresh for each call."""
    is_stock = type(module).__module__.startswith("torch.nn.")
    return not is_stock or bool(module._modules or module._parameters)


def _is_made_by_optap() -> bool:
    """Say whether the object is a session's engine or a twin, or the agent's own tap."""
    for frame in _frames(sys._getframe()):
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__") == TORCH_MODULES and frame.f_code.co_name == "_call_impl":
            return False  # the program's forward, which a tap further out may have called
        if is_ours(file, ["runtime"]) and not file.endswith(f"{os.sep}tap.py"):
            return True
    return False


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
