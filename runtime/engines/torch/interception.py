"""Takes the calls of all of PyTorch's modules in one place, and stores nothing on any of them.

`Module.__call__` is replaced, once, by a function that does what PyTorch's own does, in one frame as well.
What optap knows of a module is in tables here, under the module's `id`. Hooks would not do: they are
saved with a module, turn fast paths off, break strict export, and give no end after Ctrl-C.

The function is never taken out again, because that would recompile all that was compiled under it.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FrameType, MethodType
from typing import Any

import torch
from torch._C import _get_tracing_state
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from instrument import Load
from runtime.engines.torch.recorder import ModuleRecorder, this_thread

_EVAL_FRAME: Any = torch._C._dynamo.eval_frame
_TORCH_CALL = Module._wrapped_call_impl
_CALL_CODE = Module._call_impl.__code__
_TRACERS = (
    "torch._dynamo.convert_frame",
    "torch._export",
    "torch.export",
    "torch.fx._symbolic_trace",
    "torch.jit._trace",
    "torch.onnx",
)
_compiler_callback = getattr(_EVAL_FRAME, "get_eval_frame_callback", lambda: None)

_tapped: dict[int, ModuleRecorder] = {}
_parts: dict[int, Callable[[Any], ModuleRecorder | None]] = {}
"""For each submodule of a tapped model, what gives its recorder when it is called alone."""
_announced: dict[int, weakref.ref[Any]] = {}
"""The models that the listener has been told of."""
_listener: Callable[[Any], object] | None = None
_unheard_loads: deque[Load] = deque(maxlen=64)
"""A model gets its observers at its first call, so the first loads of a process wait until then."""
_displaced: Callable[..., Any] | None = None
"""Another library's `Module.__call__`, if one was there first."""
_is_installed = False


def intercept(recorder: ModuleRecorder, recorder_of_part: Callable[[Any], ModuleRecorder | None]) -> None:
    """Send the calls of the recorder's module to it, until `release`. That must come when the module dies."""
    _install()
    _parts.update({key: recorder_of_part for key, member in recorder.tree.members.items() if member.node})
    _tapped[recorder.tree.root_id] = recorder


def release(recorder: ModuleRecorder, recorder_of_part: Callable[[Any], ModuleRecorder | None]) -> None:
    """Undo `intercept`. Calls in flight still end as they began."""
    if _tapped.get(recorder.tree.root_id) is recorder:
        del _tapped[recorder.tree.root_id]
    for key, owner in _parts.copy().items():
        if owner == recorder_of_part:
            _parts.pop(key, None)


def watch_models(listener: Callable[[Any], object]) -> None:
    """Tell the listener of each model just before its next call. Several threads may tell it of the same."""
    global _listener
    _listener = listener
    _announced.clear()
    _install()


def report_load(load: Load) -> None:
    """Give a load to its observers, now or at the next first call of a model."""
    if not load.report():
        _unheard_loads.append(load)


def recorder_for(module: Any) -> ModuleRecorder | None:
    """Return the recorder that would hear a call of this module now, and announce a new model first."""
    models = this_thread.caller.models
    if models is not None:
        return _tapped.get(id(module)) or (models[-1] if models else None)
    return _outermost_model(module) if isinstance(module, Module) else None


def models_among(modules: Iterable[Any]) -> list[Any]:
    """Return the modules that are models, and that have no parent among the others."""
    # One that is still being constructed has no children yet, and is noticed at its first call.
    built = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in built for child in list(module._modules.values())}
    return [module for module in built if id(module) not in children and _is_model(module)]


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    """All of it is in this one frame, so that a warning's `stacklevel` names the line that it always did."""
    call = self._compiled_call_impl
    if _displaced is not None:
        call = MethodType(_displaced, self)
    elif call is None:
        call = self._call_impl
    # A compiler traces up to here, so nothing above may change when observers come and go.
    if is_dynamo_compiling():
        return call(*args, **kwargs)
    caller, model = this_thread.caller, _tapped.get(id(self))
    models, recording = caller.models, caller.recording
    if models is not None and recording is None and model is None:
        return call(*args, **kwargs)
    if _compiler_callback() is not None or _get_tracing_state():
        return call(*args, **kwargs)

    entered: Any = None
    run: Any = None
    try:
        if models is None:
            caller.models = ()
            model = _outermost_model(self)
        elif recording is not None:
            entered = recording.enter(self, args, kwargs)
        if model is not None and model not in (models or ()) and not _is_traced():
            caller.models = (*(models or ()), model)
            run = model.publisher.begin(model, (args, kwargs))
        result = call(*args, **kwargs)
        if model is not None and run is not None:
            model.publisher.end(run, result, None)
            run = None
        if recording is not None and entered is not None:
            recording.leave(entered, result, False)
        return result
    except BaseException as error:
        # This is also the second try, if a signal's exception came just as the run was to be ended.
        if model is not None and run is not None:
            model.publisher.end(run, None, error)
        if recording is not None and entered is not None:
            recording.leave(entered, None, True)
        raise
    finally:
        # Greenlets share a thread, so the call around this one may have ended already.
        if caller.models is None or models is None:
            caller.models = caller.recording = None
        else:
            caller.models, caller.recording = models, recording


def _install() -> None:
    global _displaced, _is_installed
    current = Module.__call__
    # A later patch that went around ours stays. If one has put PyTorch's own back, ours goes in again.
    if current is _call or (_is_installed and current is not _TORCH_CALL):
        return
    _is_installed, _displaced = True, None if current is _TORCH_CALL else current
    # Otherwise Dynamo would compile this frame, and all models would share its limit of recompilations.
    if hasattr(_EVAL_FRAME, "set_code_exec_strategy"):
        action = _EVAL_FRAME._FrameAction
        strategy = _EVAL_FRAME._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _EVAL_FRAME.set_code_exec_strategy(_call.__code__, strategy)
    else:
        _EVAL_FRAME.skip_code(_call.__code__)
    # Dynamo goes straight to `forward` only if `__call__` is the one that it saw when it was imported.
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if getattr(sys.modules.get(name), "unpatched_nn_module_call", None) is _TORCH_CALL and not _displaced:
            vars(sys.modules[name])["unpatched_nn_module_call"] = _call
    Module.__call__ = functools.update_wrapper(_call, _TORCH_CALL)


def _outermost_model(module: Any) -> ModuleRecorder | None:
    """Return the recorder for a call that lies in no other module's, and announce a new model first."""
    key = id(module)
    if key in _announced:
        return _tapped.get(key)
    if key not in _tapped and (recorder_of_part := _parts.get(key)):
        if not _is_programs_call():
            return None
        if recorder := recorder_of_part(module):
            return recorder
    if _listener and _is_model(module) and _is_programs_call():
        # Until the listener has returned, other threads come here too. So no run slips by before it is heard.
        _listener(module)
        # The callback is no Python code, in which a signal's exception would be lost.
        _announced[key] = weakref.ref(module, functools.partial(_announced.pop, key))
        with suppress(IndexError):
            while True:
                _unheard_loads.popleft().report()
    return _tapped.get(key)


def _is_model(module: Any) -> bool:
    """Say no to a stock loss or activation and to DataParallel's replicas, which are made for each call."""
    state = vars(module)
    if type(module).__module__.startswith("torch.nn.") and not (
        state.get("_modules") or state.get("_parameters")
    ):
        return False
    return not state.get("_is_replica")


def _is_programs_call() -> bool:
    """Say no inside a backward pass, a tracer, or a module's call that began before ours was put in."""
    if torch._C._current_graph_task_id() != -1:
        return False
    return not any(frame.f_code is _CALL_CODE or _is_tracer(frame) for frame in _frames())


def _is_traced() -> bool:
    """Say whether this call is a tracer's. PyTorch's flags only say that some thread is tracing."""
    is_flagged = (
        torch.compiler.is_compiling()
        or torch.fx._symbolic_trace._is_fx_tracing_flag
        or torch.jit._trace._trace_module_map is not None
    )
    return is_flagged and any(map(_is_tracer, _frames()))


def _is_tracer(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_TRACERS)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame
