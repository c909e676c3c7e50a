"""Takes the calls of a tapped module, and keeps itself out of the module's copies and compiled graphs.

A door stands in the module's `__dict__`, as its `forward`. A hook would not do: it misses a direct call of
`forward`, turns fast paths off, and is saved with the module.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_compiling

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `Module.__call__` calls in place of the hooks and `forward`, if it is not None."""

Call = Callable[..., Any]
Serve = Callable[[Any, Call, tuple[Any, ...], dict[str, Any]], Any]

_ABSENT: Any = object()


class Door:
    """Hands each call to `serve(module, forward, args, kwargs)`. To introspection it is the real `forward`.

    It holds the module weakly, but the module's `__dict__` strongly. That cycle is broken when the module
    dies, so the weights are freed at once unless the application has kept `module.forward`, which then works.
    """

    def __init__(self, module: Any, serve: Serve) -> None:
        self._serve: Serve | None = serve
        self._state: dict[str, Any] = vars(module)
        self._class: Any = type(module)
        self._module = weakref.ref(module, partial(_close_if_alive, weakref.ref(self)))
        self._displaced: dict[str, tuple[Any, Any]] = {}
        self._open(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            module = self._stand_in()
        # A compiler traces this line, so it must read nothing that changes when observers come and go.
        if is_compiling():
            if self._inner is None:
                return type(module).forward(module, *args, **kwargs)
            return self._inner(*args, **kwargs)
        forward = partial(type(module).forward, module) if self._inner is None else self._inner
        serve = self._serve
        return forward(*args, **kwargs) if serve is None else serve(module, forward, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        module = self._owner()
        return type(module).forward.__get__(module) if self._inner is None else self._inner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # TorchScript asks `inspect` for the source, which it finds only for a real method or function.
        return MethodType if self._inner is None else Door

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # For a class that copies its own `__dict__`, and for a wrapper that was put around this door.
        if self._inner is None:
            return partial, (self._class.forward, self._owner())
        return copy.copy, (self._inner,)

    def close(self) -> None:
        """Put back what was displaced. If another wrapper has gone around this one, it only passes calls."""
        self._serve = None
        self._restore(self._state)
        self._displaced = {}

    def _open(self, module: Any) -> None:
        self._inner: Call | None = self._state.get(COMPILED_CALL)
        if self._inner is not None and not isinstance(self._inner, Uncopied):
            # Going around the compiled call changes nothing that its guards look at.
            self._displace(COMPILED_CALL, self)
        else:
            forward = module.forward  # TorchScript puts it into the `__dict__` on first use
            is_method = "forward" not in self._state and getattr(forward, "__self__", None) is module
            self._inner = None if is_method else forward
            self._displace("forward", self)
        for name, method in (
            ("__getstate__", self._state_for_copies),
            ("_replicate_for_data_parallel", self._replicate),
            ("compile", self._compile),
        ):
            if name not in self._state and callable(getattr(self._class, name, None)):
                self._displace(name, _Override(method, self, name))

    def _displace(self, name: str, ours: object) -> None:
        self._displaced[name] = ours, self._state.get(name, _ABSENT)
        self._state[name] = ours

    def _restore(self, state: dict[str, Any]) -> None:
        for name, (ours, theirs) in tuple(self._displaced.items()):
            if state.get(name) is ours:
                if theirs is _ABSENT:
                    del state[name]
                else:
                    state[name] = theirs

    def _owner(self) -> Any:
        module = self._module()
        return self._stand_in() if module is None else module

    def _stand_in(self) -> Any:
        module = object.__new__(self._class)
        object.__setattr__(module, "__dict__", self._state)
        return module

    def _state_for_copies(self) -> Any:
        state = self._class.__getstate__(self._owner())
        if isinstance(state, dict):
            state = state.copy()
            self._restore(state)
        return state

    def _replicate(self) -> Any:
        replica = self._class._replicate_for_data_parallel(self._owner())
        self._restore(vars(replica))
        return replica

    def _compile(self, *args: Any, **kwargs: Any) -> Any:
        """Step outside the compiled call, where runs can still be seen."""
        module = self._owner()
        if self._serve is None or self not in (self._state.get("forward"), self._state.get(COMPILED_CALL)):
            return self._class.compile(module, *args, **kwargs)
        serve = self._serve
        self.close()
        try:
            return self._class.compile(module, *args, **kwargs)
        finally:
            Door(module, serve)


class Uncopied(partial[Any]):
    """A call that is None in a copy of its module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Override:
    """Stands for one of the module's other methods. In a copy of the module it is that copy's own method."""

    def __init__(self, method: Call, door: Door, name: str) -> None:
        self._method, self._door, self._name = method, door, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._door._owner(), self._name)


def _close_if_alive(door: weakref.ref[Door], _: object) -> None:
    if alive := door():
        alive.close()


def close_door(module: Any) -> None:
    """Take the door off a module. Its overrides lead to it even if another wrapper has gone around it."""
    for value in tuple(vars(module).values()):
        if isinstance(value, Door | _Override):
            (value if isinstance(value, Door) else value._door).close()


def is_being_traced() -> bool:
    """Whether the caller is under `torch.jit.trace`, or in uncompiled code inside a `torch.compile` call."""
    return bool(torch._C._get_tracing_state() or _frame_callback())


_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
