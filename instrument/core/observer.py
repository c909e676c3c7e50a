"""The base class of everything that attaches to a bus, and what the bus learns from a subclass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from instrument.core.batches import Scan, Spans, Tensors
from instrument.core.events import RUN_TYPE, Event, EventType, Run
from instrument.core.loads import Load
from instrument.core.record import RunRecord
from instrument.core.requests import Request

Hook = Callable[[Any], object]

TENSORS = int(EventType.TENSOR_EVENT)


class Observer:
    """Override the hooks that you need. The bus produces only what those hooks can receive.

    Hooks run on the thread that serves the request, so they add to its time and several may run at once.
    If a hook raises, its observer is detached and the request goes on.
    """

    mask: EventType = EventType.DEFAULT | EventType.OPERATOR_INVOKE_EVENT
    """The event types to hear, read once at attach. Overriding a tensor hook adds tensors to this default."""

    satisfied: bool = False
    """Set it to True to detach. The observer still gets the rest of the runs in flight, but no new one."""

    lets_sampler_choose: bool = False
    """Whether a sampler with a method `keep`, such as `Budget`, may take the events out of its records."""

    def on_attach(self, subscription: Any) -> None:
        """Gets its `Subscription`, before any other hook. An error here goes to the caller of `attach`."""

    def on_run_begin(self, run: Run) -> None:
        """A run starts, and this observer will hear all of it."""

    def on_begin(self, event: Event) -> None:
        """An event is about to start.

        Overriding this is costly for operators: the engine must then stop before each one.
        """

    def on_end(self, event: Event) -> None:
        """An event has ended, and has its duration and status.

        Unless some observer of the run overrides `on_begin`, an engine's events come together once the model
        has finished, so that no hook's time is in them.
        """

    def on_add(self, event: Event) -> None:
        """Gets an event that was already finished when it was published, so it had no `on_begin`."""

    def on_spans(self, spans: Spans) -> None:
        """Gets many finished events at once. By default it passes each to the three hooks above."""
        unended: list[tuple[Event, Hook]] = []
        for step, event in zip(spans.steps, spans.events(), strict=False):
            while unended and unended[-1][0] is not event.parent:
                ended, hook = unended.pop()
                hook(ended)
            if not step.is_added:
                self.on_begin(event)
            unended.append((event, self.on_add if step.is_added else self.on_end))
        for ended, hook in reversed(unended):
            hook(ended)

    def on_tensor(self, event: Event) -> None:
        """Gets one tensor as the read-only array `event.data`.

        `tag` is its name, `metadata1` its operator, `metadata2` its subgraph and `metric` its position among
        the operator's outputs. For a subgraph's input, `metric` is -1 and `metadata1` its position. A
        quantized tensor's event has a `scale` and a `zero_point`.
        """

    def on_tensors(self, tensors: Tensors) -> None:
        """Gets many tensors at once. By default it passes each to `on_tensor`."""
        for position in range(len(tensors.group.tensors)):
            self.on_tensor(tensors.event(position))

    def on_scan(self, scan: Scan) -> None:
        """Override this, beside a tensor hook, if the observer only looks for NaN and infinity.

        An engine that can search its tensors in place then need give none, and calls this if it finds any.
        """

    def on_run_end(self, run: Run) -> None:
        """The run is over, whether it failed or not."""

    def on_record(self, record: RunRecord) -> None:
        """Gets one record for every call, which is far cheaper than its events.

        If the sampler took the call, the record comes when the run ends, and has its events too. Otherwise
        its `weight` is 0. An observer with this hook hears `invoke` events whatever its `mask`.
        """

    def on_request(self, request: Request) -> None:
        """Gets each request of the application once it has ended, whichever models it used."""

    def on_load(self, load: Load) -> None:
        """Gets each step in loading a model, on whichever bus that model is."""

    def functions_for(self, hook: str) -> Sequence[Hook]:
        """Return the functions that get what `hook` would: "on_record", "on_request" or "on_load".

        It is asked once, at attach. Override it if the observer would only pass these on, which then takes no
        call of its own.
        """
        return [getattr(self, hook)] if definition_depth(self, hook) < math.inf else []

    def on_detach(self, subscription: Any) -> None:
        """Called once, after the last run in flight has ended."""

    def on_fork(self) -> None:
        """Called in a forked child. Make new locks here, and forget the runs in flight, which never end."""


class Hooks:
    """The functions through which the bus reaches one observer. Each is None if it would do nothing.

    An observer that overrides only a batch hook gets single events wrapped as batches. One that overrides
    only the hooks for single events gets batches unwrapped, by the defaults above.
    """

    def __init__(self, observer: Observer) -> None:
        def own(name: str) -> Hook | None:
            return getattr(observer, name) if definition_depth(observer, name) < math.inf else None

        def for_batches(name: str, *singles: str) -> Hook | None:
            if definition_depth(observer, *singles) < definition_depth(observer, name):
                return partial(getattr(Observer, name), observer)  # a subclass asked for the single events
            return own(name)

        def wrapping(name: str, wrap: Callable[[Event], object]) -> Hook | None:
            return (lambda event: getattr(observer, name)(wrap(event))) if own(name) else None

        self.run_begin, self.begin, self.run_end = own("on_run_begin"), own("on_begin"), own("on_run_end")
        self.records, self.requests, self.loads = (
            tuple(observer.functions_for(name)) for name in ("on_record", "on_request", "on_load")
        )
        self.end = own("on_end") or wrapping("on_spans", Spans.of)
        self.add = own("on_add") or wrapping("on_spans", Spans.of)
        self.tensor = own("on_tensor") or wrapping("on_tensors", Tensors.of)
        self.spans = for_batches("on_spans", "on_begin", "on_end", "on_add")
        self.tensors = for_batches("on_tensors", "on_tensor")
        tensors_depth = definition_depth(observer, "on_tensor", "on_tensors")
        self.scan = own("on_scan") if definition_depth(observer, "on_scan") <= tensors_depth else None
        asked = int(observer.mask) | (TENSORS if definition_depth(observer, "mask") == math.inf else 0)
        asked |= RUN_TYPE if self.records else 0
        self.mask = asked & (
            (~TENSORS if self.spans or self.records else 0) | (TENSORS if self.tensors else 0)
        )
        """The event types that the observer both asks for and has a hook for."""


def definition_depth(observer: object, *names: str) -> float:
    """Count the classes between an object and its own definition of any of `names`; infinity if none."""
    for depth, owner in enumerate((observer, *type(observer).__mro__)):
        if owner is Observer:
            break
        if not vars(owner).keys().isdisjoint(names):
            return depth
    return math.inf
