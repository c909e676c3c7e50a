"""The loading of models. Like a request, a load belongs to the process and to no bus."""

from __future__ import annotations

import inspect
import os
import re
import sysconfig
import weakref
from functools import lru_cache
from threading import get_native_id
from types import CodeType, FrameType
from typing import Any, NamedTuple

from instrument.core.events import Source
from instrument.core.requests import current_request, process_source

_ROOT = __file__.rsplit(os.sep, 3)[0]
_OWN_FOLDERS = tuple(f"{_ROOT}{os.sep}{name}{os.sep}" for name in ("instrument", "sinks", "runtime", "optap"))
_PYTHON_FOLDERS = os.__file__.removesuffix("os.py"), "<frozen ", sysconfig.get_path("scripts") + os.sep
"""The last has scripts such as uvicorn's, which only start the program."""
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_COMPREHENSIONS = re.compile(r"(^|(\.<locals>)?\.)(\.?<(listcomp|dictcomp|setcomp|genexpr)>)+$")
_ENGINES = "ai_edge_litert", "onnxruntime", "tensorflow", "tflite_runtime", "torch", "transformers"

_followers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


class Load(NamedTuple):
    """One step in loading a model."""

    source: Source
    model_name: str
    path: str
    """The model's file, its folder or its name on a hub. It is empty if the model came as bytes."""
    step: str
    """Each load has an "open". On some engines a "prepare" follows, which gets the model ready to run."""
    request: int | None
    """The id of the innermost request that it lies in."""
    thread: int
    start_ns: int
    duration_ns: int
    file: str
    """With `line` and `function`, the place in the program that asked for it."""
    line: int
    function: str
    model: int | None = None
    """The index of the model on the bus that `source` names, if the load is known to be of a tapped one."""

    @classmethod
    def of_now(cls, model_name: str, path: str, step: str, start_ns: int, end_ns: int) -> Load:
        """Describe a step that the calling thread has just done. Its time is added to the open requests."""
        duration_ns = end_ns - start_ns
        innermost = around = current_request()
        while around:
            around.load_ns += duration_ns
            around = around.outer
        frame = programs_frame()
        place = frame.f_code.co_filename, frame.f_lineno or 0, function_name(frame.f_code)
        when = innermost.id if innermost else None, get_native_id(), start_ns, duration_ns
        return cls(process_source(), model_name, path, step, *when, *place)

    def report(self) -> bool:
        """Give it to every observer of loads, and return whether there is any."""
        subscriptions = filter(None, (each() for each in _followers.keyrefs()))
        # One sink may be attached to many models, and must still get each load once.
        hooks = {hook: subscription for subscription in subscriptions for hook in subscription.hooks.loads}
        for hook, subscription in hooks.items():
            try:
                hook(self)
            except Exception as error:
                subscription.fail(error)
        return bool(hooks)


def follow_loads(subscription: Any, *, is_following: bool) -> None:
    """Start or stop giving every load of the process to a subscription's hooks."""
    if is_following and subscription.hooks.loads:
        _followers[subscription] = None
    else:
        _followers.pop(subscription, None)


def function_name(code: CodeType) -> str:
    """Return the name of the function that this code is in. A comprehension is no function of its own."""
    return _COMPREHENSIONS.sub("", code.co_qualname) or "<module>"


@lru_cache(maxsize=4096)
def is_programs_file(file: str) -> bool:
    """Say whether code is neither installed, nor Python's own, nor optap's."""
    return not (_INSTALLED.search(file) or file.startswith((*_OWN_FOLDERS, *_PYTHON_FOLDERS)))


def programs_frame() -> FrameType:
    """Return the innermost frame of code that is not installed or, failing that, of no engine's."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if is_programs_file(frame.f_code.co_filename):
            return frame
        frames.append(frame)
    for frame in frames:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if _INSTALLED.search(file) and package not in _ENGINES and not file.startswith(_OWN_FOLDERS):
            return frame
    return frames[-1]
