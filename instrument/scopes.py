"""TFLite's scoped profiles, as context managers and decorators.

Each takes None for the bus and then does nothing, and ends its event with an error status when the
body raises.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from contextvars import Token
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from instrument.core.events import Event, EventType, Status
from instrument.errors import UsageError

if TYPE_CHECKING:
    from instrument.core.bus import Bus
    from instrument.core.runs import Frame

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DEFAULT = EventType.DEFAULT
_INSTRUMENTATION = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class ScopedProfile:
    """Times its body as one event. Events inside it become its children, in tasks it starts too.

    One object is one `with` block at a time; as a decorator it serves any number of calls at once.
    """

    _metadata = (0, 0)
    _end_metadata: tuple[int | None, int | None] = (None, None)
    _event: Event | None = None
    _token: Token[Frame]

    def __init__(
        self, bus: Bus | None, tag: str, type: EventType = _DEFAULT, metadata1: int = 0, metadata2: int = 0
    ) -> None:
        self._bus = bus
        self._tag = tag
        self._type = type
        if metadata1 or metadata2:
            self._metadata = metadata1, metadata2

    def __enter__(self) -> Self:
        bus = self._bus
        # A task that outlives its run still holds that run's frame, and `begin_event` sorts that out.
        if bus is not None and not bus.idle and (bus._frame.get().routes or bus._outside.routes):
            event = self._event = bus.begin_event(self._tag, self._type, *self._metadata)
            if event is not None:
                # Sibling tasks share the outer frame, so the body nests in a frame of its own.
                if event.frame.innermost is event:
                    event.frame.innermost = event.parent
                self._token = bus._frame.set(event.frame.nested(event, event.thread))
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self._event is not None and self._bus is not None:
            event, self._event = self._event, None
            with suppress(ValueError):  # a generator resumed in another context, which never had our frame
                self._bus._frame.reset(self._token)
            self._bus.end_event(event, *self._end_metadata, Status.ERROR if error_type else Status.OK)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def scoped_coroutine(*args: Any, **kwargs: Any) -> Any:
            with copy.copy(self):
                return await function(*args, **kwargs)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("a scope would time only the making of a generator; use `with` inside it")
        return cast(_Function, scoped_coroutine if inspect.iscoroutinefunction(function) else scoped)


class ScopedOperatorProfile(ScopedProfile):
    """One operator of the model."""

    def __init__(self, bus: Bus | None, tag: str, node_index: int, subgraph_index: int = 0) -> None:
        super().__init__(bus, tag, EventType.OPERATOR_INVOKE_EVENT, node_index, subgraph_index)


class ScopedDelegateOperatorProfile(ScopedProfile):
    """One kernel inside a delegate; `node_index` is the delegate's own."""

    def __init__(self, bus: Bus | None, tag: str, node_index: int, subgraph_index: int = 0) -> None:
        super().__init__(bus, tag, EventType.DELEGATE_OPERATOR_INVOKE_EVENT, node_index, subgraph_index)


class ScopedRuntimeInstrumentationProfile(ScopedProfile):
    """Begins with metadata -1 and ends with the two statuses, which are 0 unless set."""

    _end_metadata = (0, 0)

    def __init__(self, bus: Bus | None, tag: str) -> None:
        super().__init__(bus, tag, _INSTRUMENTATION, -1, -1)

    def set_runtime_status(self, delegate_status: int, interpreter_status: int) -> None:
        self._end_metadata = delegate_status, interpreter_status


def add_runtime_instrumentation_event(bus: Bus | None, tag: str, metadata1: int, metadata2: int = 0) -> None:
    """An instrumentation event that begins and ends at once."""
    if bus is not None:
        bus.end_event(bus.begin_event(tag, _INSTRUMENTATION, metadata1, metadata2))
