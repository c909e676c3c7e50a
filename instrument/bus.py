"""The bus as programs use it: TFLite's Profiler calls, runs, scopes and counters, on top of the core."""

from __future__ import annotations

from collections.abc import Iterable
from time import perf_counter_ns
from typing import Any

from instrument.core.bus import BaseBus
from instrument.core.events import EventType, ModelInfo, OperatorInfo, Reading, Shapes
from instrument.core.places import Place
from instrument.core.routing import Audience
from instrument.counters import CounterService
from instrument.scopes import RunScope, ScopedProfile

_COUNTER = EventType.COUNTER_EVENT


class Bus(BaseBus):
    """Carries events from engines to observers. Every method is safe from any thread, hook or signal handler.

    With `strict`, an observer's exception also reaches the code that published the event, which suits tests.
    """

    def __init__(self, *, strict: bool = False) -> None:
        super().__init__(strict=strict)
        self.counters = CounterService(self.add_reading)
        self.cache: dict[Any, Any] = {}
        """What publishers keep for as long as the bus lives, such as the models that they have described."""

    def take_over_from(self, earlier: Bus) -> None:
        """Stand in logs for a bus that publishes no more, so that they hold one source and not two.

        Call it before this bus has described a model or begun a run.
        """
        self.source, self.cache, self.model_indexes = earlier.source, earlier.cache, earlier.model_indexes
        self.state.ids = earlier.state.ids

    def run(
        self,
        model: ModelInfo | None = None,
        publisher: object = None,
        *,
        serves: bool = True,
        input_shapes: Shapes = (),
    ) -> RunScope:
        """Return a context manager around one request. The outermost is sampled, and those inside join it.

        It yields the run's frame, whose `mask` says which event types are worth producing. Without
        `serves`, as for a training step, it never counts towards the model's unobserved latency. Without
        `input_shapes` it takes those of the first run inside it.
        """
        return RunScope(self, model, publisher, serves, input_shapes)

    def scope(self, tag: str) -> ScopedProfile:
        """Time a block or a function as a DEFAULT event."""
        return ScopedProfile(self, tag)

    def add_event(
        self,
        tag: str,
        type: EventType,
        metric: int,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event.

        For the two operator types `metric` is the elapsed microseconds, taken to end now. For the
        telemetry types it is `source << 32 | status`.
        """
        self.current_place().publish(tag, type, metadata1, metadata2, operator, metric=metric)

    def add_event_with_data(
        self,
        tag: str,
        type: EventType,
        data: Any,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event that carries `data`, such as settings."""
        self.current_place().publish(tag, type, metadata1, metadata2, operator, data=data)

    def announce_readings(
        self,
        readings: Iterable[tuple[str, Reading]],
        model: ModelInfo | None = None,
        publisher: object = None,
    ) -> None:
        """Publish named readings of one instant, in no run. Observers hear them whatever they sample.

        With a `publisher`, those that listen to another one do not hear them.
        """
        place = Place(self.state, Audience(self.routing.listeners(publisher)), model)
        time_ns = perf_counter_ns()
        for name, reading in readings:
            place.publish(name, _COUNTER, -1, data=reading, end_ns=time_ns)

    def add_reading(self, name: str, reading: Reading, id: int = -1, raw: int = 0, time_ns: int = 0) -> None:
        """Publish a counter's value, taken at `time_ns` or else now. `raw` is it before any multiplier."""
        self.current_place().publish(name, _COUNTER, id, metric=raw, data=reading, end_ns=time_ns)
