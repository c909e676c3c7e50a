"""Notices the PyTorch models of a program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

__all__ = ["models_among", "watch_models"]

_CALL_SLOT = "_compiled_call_impl"
_TORCH_TRACERS = "torch.fx._symbolic_trace", "torch.jit._trace", "torch.export", "torch.onnx"


def watch_models(listener: Callable[[Any], object]) -> None:
    """Tell the listener of each model, at its first call."""
    setattr(torch.nn.Module, _CALL_SLOT, _FirstCall(torch.nn.modules.module, listener))


def models_among(modules: Iterable[Any]) -> list[Any]:
    """Return the modules that are models, and that have no parent among the others."""
    # One that is still being constructed has no children yet, and is noticed at its first call.
    built = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in built for child in list(module._modules.values())}
    return [module for module in built if id(module) not in children and _is_model(module)]


class _FirstCall:
    """Stands for the class attribute that every call of a torch module reads first, and which is None.

    It stores None on the instance, which hides it from then on. So later calls cost nothing, there is no hook
    to turn a fast path off, and torch leaves that attribute out of copies and pickles.
    """

    def __init__(self, modules: Any, listener: Callable[[Any], object]) -> None:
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
        if is_outermost and _is_model(module):
            self._listener(module)
        return vars(module).get(_CALL_SLOT)


def _is_model(module: Any) -> bool:
    """Say no to a stock loss or activation, which programs make afresh for each call."""
    is_stock = type(module).__module__.startswith("torch.nn.")
    return not is_stock or bool(module._modules or module._parameters)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
