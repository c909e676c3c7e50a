"""Takes the place of the native object inside one of LiteRT's Python objects.

Every way to run a model ends in that object: a subclass's own methods, bound methods that were taken earlier,
and signature runners. So the Python object keeps its class and its methods.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any


class StandIn:
    """Has the public methods of `inner`, apart from those in `overrides`, which must not refer to it."""

    def __init__(self, inner: Any, overrides: Mapping[str, Callable[..., Any]]) -> None:
        self._inner, self._overridden = inner, tuple(overrides)
        for name in dir(inner):
            if not name.startswith("_"):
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


def counting_older_views(interpreter: Any, views: int) -> Callable[[], bool]:
    """Return a `_safe_to_run` that also sees the `views` that hold the object behind the stand-in."""
    owner = weakref.ref(interpreter)
    own_references = sys.getrefcount(interpreter._interpreter._inner) - views

    def is_safe_to_run() -> bool:
        alive: Any = owner()
        return not other_holders(alive) and sys.getrefcount(alive._interpreter._inner) <= own_references

    return is_safe_to_run
