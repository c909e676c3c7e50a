"""A program's own runs, and TFLite's scoped profiles, as context managers.

Each profile is also a decorator. It takes None for the bus and then does nothing, and it ends its event with
an error status when the body raises.
"""

from __future__ import annotations

import copy
import functools
import weakref
from time import perf_counter_ns
from typing import Self

from instrument.core.bus import BaseBus
from instrument.core.events import Event, EventType, ModelInfo, Shapes, Status
from instrument.core.places import Place
from instrument.core.probe import Probe
from instrument.core.publisher import BasePublisher
from instrument.core.requests import Function, decorated

_DEFAULT = EventType.DEFAULT
_INSTRUMENTATION = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class RunScope(BasePublisher):
    """What `Bus.run` returns. It may be left late, twice, in another thread or task, or never."""

    def __init__(
        self, bus: BaseBus, model: ModelInfo | None, publisher: object, serves: bool, input_shapes: Shapes
    ) -> None:
        super().__init__(bus, model, publisher)
        self._serves, self._input_shapes = serves, input_shapes
        self._probes: list[Probe] = []

    def __enter__(self) -> Place:
        probe = self.open_probe(perf_counter_ns(), is_needed=True, serves=self._serves, is_scope=True)
        assert probe is not None
        probe.input_shapes = self._input_shapes
        probe.owner = weakref.ref(self, probe.abandon)
        place = probe.open()
        self._probes.append(probe.__enter__())
        return place

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        if self._probes:
            self._probes.pop().__exit__(error_type)


class ScopedProfile:
    """Times its body as one event. Events inside it become its children, in tasks it starts too.

    One object is one `with` block at a time; as a decorator it serves any number of calls at once.
    """

    _metadata = (0, 0)
    _end_metadata: tuple[int | None, int | None] = (None, None)
    _event: Event | None = None

    def __init__(
        self,
        bus: BaseBus | None,
        tag: str,
        type: EventType = _DEFAULT,
        metadata1: int = 0,
        metadata2: int = 0,
    ) -> None:
        self._bus = bus
        self._tag = tag
        self._type = type
        if metadata1 or metadata2:
            self._metadata = metadata1, metadata2

    def __enter__(self) -> Self:
        bus = self._bus
        if bus is not None and not bus.idle and (bus.outside.audience.routes or bus.state.place.get()):
            outer = bus.current_place()
            if event := bus.begin_event(self._tag, self._type, *self._metadata, None, outer):
                # Sibling tasks share the outer place, so the body nests in a place of its own.
                if outer.innermost is event:
                    outer.innermost = event.parent
                self._inner = outer.nested(event)
                self._token, self._event = bus.state.enter(self._inner), event
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self._event is not None:
            event, self._event, self._inner.is_closed = self._event, None, True
            self._inner.state.leave(self._inner, self._token)
            status = Status.OK if error_type in (None, GeneratorExit) else Status.ERROR
            self._inner.bus.end_event(event, *self._end_metadata, status)

    def __call__(self, function: Function) -> Function:
        return decorated(function, functools.partial(copy.copy, self), "scope")


class ScopedOperatorProfile(ScopedProfile):
    """Times one operator of the model."""

    def __init__(self, bus: BaseBus | None, tag: str, node_index: int, subgraph_index: int = 0) -> None:
        super().__init__(bus, tag, EventType.OPERATOR_INVOKE_EVENT, node_index, subgraph_index)


class ScopedDelegateOperatorProfile(ScopedProfile):
    """Times one kernel inside a delegate; `node_index` is the delegate's own."""

    def __init__(self, bus: BaseBus | None, tag: str, node_index: int, subgraph_index: int = 0) -> None:
        super().__init__(bus, tag, EventType.DELEGATE_OPERATOR_INVOKE_EVENT, node_index, subgraph_index)


class ScopedRuntimeInstrumentationProfile(ScopedProfile):
    """Begins with metadata -1 and ends with the two statuses, which are 0 unless set."""

    _end_metadata = (0, 0)

    def __init__(self, bus: BaseBus | None, tag: str) -> None:
        super().__init__(bus, tag, _INSTRUMENTATION, -1, -1)

    def set_runtime_status(self, delegate_status: int, interpreter_status: int) -> None:
        self._end_metadata = delegate_status, interpreter_status


def add_runtime_instrumentation_event(
    bus: BaseBus | None, tag: str, metadata1: int, metadata2: int = 0
) -> None:
    """Publish an instrumentation event that begins and ends at once."""
    with ScopedProfile(bus, tag, _INSTRUMENTATION, metadata1, metadata2):
        pass
