"""Takes the place of the native object inside one of LiteRT's Python objects.

Every way to run a model ends in that object: a subclass's own methods, bound methods that were taken earlier,
and signature runners. So the Python object keeps its class and its methods.
"""

from __future__ import annotations

import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_CHECK = "_safe_to_run"
_YIELD_S = 0.001


class StandIn:
    """Has the public methods of `inner`, apart from those in `overrides`.

    Those must hold neither it nor `inner` strongly: LiteRT refuses to run while anything else refers to the
    native object, and a traceback that the application keeps would.
    """

    def __init__(self, inner: Any, overrides: Mapping[str, Callable[..., Any]]) -> None:
        self._inner, self._overridden = inner, tuple(overrides)
        names = [name for name in dir(inner) if not name.startswith("_")]
        self._own_references = 1 + len(names) - len(overrides)
        for name in names:
            setattr(self, name, overrides.get(name) or getattr(inner, name))

    def retire(self) -> Any:
        """Pass every call straight on from now, and return the object that should take its place."""
        for name in self._overridden:
            setattr(self, name, getattr(self._inner, name))
        self._overridden, inner = (), self._inner
        while isinstance(inner, StandIn) and not inner._overridden:
            inner = inner._inner
        return inner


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
        if threading.active_count() > 1:
            time.sleep(_YIELD_S)  # a thread may be inside the count just now
        yield
    finally:
        if _older_views(interpreter):
            owner = weakref.ref(interpreter)
            setattr(interpreter, _CHECK, lambda: not (other_holders(owner()) or _older_views(owner())))
        else:
            vars(interpreter).pop(_CHECK, None)


def _older_views(interpreter: Any) -> bool:
    return isinstance(interpreter._interpreter, StandIn) and (
        sys.getrefcount(interpreter._interpreter._inner) - 1 > interpreter._interpreter._own_references
    )
