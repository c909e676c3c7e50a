"""Takes the place of the native object inside one of LiteRT's Python objects.

Every way to run a model ends in that object: a subclass's own methods, bound methods that were taken earlier,
and signature runners. So the Python object keeps its class and its methods.
"""

from __future__ import annotations

import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from typing import Any, cast

import numpy as np

from instrument import Bus, Publisher
from runtime.engines.litert.clock import Clock
from runtime.engines.litert.recorder import TapRecorder
from sinks.delivery.threads import frames_of_other_threads

_CHECK = "_safe_to_run"
_YIELD_S, _MAX_YIELDS = 0.001, 20

Owner = Callable[[], Any]
"""A weak reference to the object that a stand-in passes its calls to."""


class StandIn:
    """Has the public methods of `inner`, apart from those in `overrides`.

    Those must hold neither it nor `inner` strongly: LiteRT refuses to run while anything else refers to the
    native object, and a traceback that the application keeps would.
    """

    def __init__(self, inner: Any, overrides: Mapping[str, Callable[..., Any]], adoption: object) -> None:
        self._inner, self._overridden, self._adoption = inner, tuple(overrides), adoption
        names = _methods_of(_native_type(inner))
        self._own_references = 1 + len(names) - len(overrides)
        vars(self).update(zip(names, attrgetter(*names)(inner), strict=True), **overrides)

    def retire(self) -> Any:
        """Pass every call straight on from now, and return the object that should take its place."""
        for name in self._overridden:
            setattr(self, name, getattr(self._inner, name))
        self._overridden, self._adoption, inner = (), None, self._inner
        while isinstance(inner, StandIn) and not inner._overridden:
            inner = inner._inner
        return inner


def stand_in_for(
    inner: Any, publisher: Publisher, recorder: TapRecorder, clock: Clock | None, adoption: object
) -> StandIn:
    """Return a stand-in that publishes the runs of `inner`, and keeps the adoption alive."""
    owner, kind = weakref.ref(inner), _native_type(inner)
    overrides = {
        name: _running(owner, name, publisher, recorder) for name in _methods_of(kind, ("Run", "Invoke"))
    }
    overrides |= {name: _resizing(owner, name, recorder) for name in _methods_of(kind, "Resize")}
    if hasattr(kind, "AllocateTensors"):
        overrides["AllocateTensors"] = _allocating(owner, publisher, recorder, clock)
    stand_in = StandIn(inner, overrides, adoption)
    if hasattr(kind, "SetTensor"):
        # The plain method stays on it while another is in its place, since its reference is counted.
        vars(stand_in)["_plain_set_tensor"] = vars(stand_in)["SetTensor"]
        recorder.watch_copies = partial(_watch_copies, weakref.proxy(stand_in), _setting(owner, recorder))
    return stand_in


def _watch_copies(stand_in: Any, watching: Callable[..., Any], is_on: bool) -> None:
    """Only the inputs of an inspected call go through Python."""
    stand_in.SetTensor = watching if is_on else stand_in._plain_set_tensor


def _setting(owner: Owner, recorder: TapRecorder) -> Callable[..., Any]:
    recorder_of = weakref.ref(recorder)

    def set_tensor(index: Any, value: Any, *subgraph: Any) -> Any:
        start_ns = time.perf_counter_ns()
        result = owner().SetTensor(index, value, *subgraph)
        copies = getattr(recorder_of(), "copies", None)
        if copies is not None and type(value) is np.ndarray and not value.flags.c_contiguous:
            copies[int(index)] = value.nbytes, time.perf_counter_ns() - start_ns
        return result

    return set_tensor


def _running(owner: Owner, name: str, publisher: Publisher, recorder: TapRecorder) -> Callable[..., Any]:
    bus = cast(Bus, publisher.bus)
    count_inference, begin, end = bus.counters.count_inference, publisher.begin, publisher.end

    # `Publisher.observe` would keep the native method in its frame, and so in an error's traceback.
    def run(*arguments: Any) -> Any:
        if bus.idle:
            count_inference()
            recorder.is_cold = False
            return getattr(owner(), name)(*arguments)
        call = begin(recorder, arguments)
        try:
            result = getattr(owner(), name)(*arguments)
            end(call, result, None)
        except BaseException as error:
            end(call, None, error)
            raise
        return result

    return run


def _resizing(owner: Owner, name: str, recorder: TapRecorder) -> Callable[..., Any]:
    def resize(*arguments: Any) -> Any:
        recorder.is_resized, recorder.shapes = True, {}
        return getattr(owner(), name)(*arguments)

    return resize


def _allocating(
    owner: Owner, publisher: Publisher, recorder: TapRecorder, clock: Clock | None
) -> Callable[..., Any]:
    is_wrapped, is_first = False, True

    def allocate(*subgraph: int) -> Any:
        nonlocal is_wrapped, is_first
        recorder.has_new_nodes, start_ns = True, time.perf_counter_ns()
        result, recorder.is_resized = owner().AllocateTensors(*subgraph), False
        if is_first and recorder.is_cold:  # the one that packs the weights; later ones only follow a resize
            is_first = False
            publisher.report_load("prepare", start_ns, time.perf_counter_ns())
        # Unwrapped nodes cost an idle run a little. A runner allocates on every call, so it wraps once.
        if clock and not (subgraph and is_wrapped):
            clock.wrap_nodes()
            recorder.has_new_nodes, is_wrapped = False, True
        return result

    return allocate


def _native_type(inner: Any) -> Any:
    return type(native_of(inner))


@cache
def _methods_of(kind: type, start: str | tuple[str, ...] = "") -> list[str]:
    return [name for name in dir(kind) if name.startswith(start) and not name.startswith("_")]


def native_of(inner: Any) -> Any:
    """Return the native object behind any number of stand-ins."""
    return native_of(inner._inner) if isinstance(inner, StandIn) else inner


def other_holders(interpreter: Any) -> int:
    """Count the views and runners that share the native object, as LiteRT does before it runs or resizes."""
    return sys.getrefcount(interpreter._interpreter) - 2


def rewire_runners(runner_type: type, old: object, new: object) -> None:
    """Give `new` to the signature runners that hold `old`. This walks the heap, for nothing lists them."""
    for runner in gc.get_referrers(runner_type):
        if type(runner) is runner_type and getattr(runner, "_interpreter_wrapper", None) is old:
            runner._interpreter_wrapper = new  # type: ignore[attr-defined]


@contextmanager
def unchecked(interpreter: Any) -> Iterator[None]:
    """Suspend LiteRT's count of references, so that ours fail no call on another thread. Drop them inside.

    Afterwards the count also covers any view from before the tap, which holds the object behind the stand-in.
    """
    setattr(interpreter, _CHECK, lambda: True)
    try:
        for _ in range(_MAX_YIELDS):
            if not _is_being_checked():
                break
            time.sleep(_YIELD_S)
        yield
    finally:
        if _older_views(interpreter):
            setattr(interpreter, _CHECK, partial(_safe_to_run, weakref.proxy(interpreter)))
        else:
            vars(interpreter).pop(_CHECK, None)


def _safe_to_run(interpreter: Any) -> bool:
    return not (other_holders(interpreter) or _older_views(interpreter))


def _is_being_checked() -> bool:
    """Say whether another thread is inside a count of references just now."""
    counting = _CHECK, other_holders.__name__, _older_views.__name__
    return any(frame.f_code.co_name in counting for frame in frames_of_other_threads().values())


def _older_views(interpreter: Any) -> bool:
    return isinstance(interpreter._interpreter, StandIn) and (
        sys.getrefcount(interpreter._interpreter._inner) - 1 > interpreter._interpreter._own_references
    )
