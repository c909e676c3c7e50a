"""A probe: one call while it is open. When it closes, it becomes a `RunRecord` for each observer of records.

A request may pass through several engines inside one `with bus.run()`. Each call has a probe and an `invoke`
event of its own. The first probe is also their run, which ends when the last of them closes.

Most calls publish one tape and nothing else, and so make no `Event`. A probe gets a `Place` to publish from
only when more is needed, as for a live hook or for a scope inside the call.
"""

from __future__ import annotations

import struct
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from sys import modules
from time import perf_counter_ns, thread_time_ns
from typing import Any, Self

from instrument.annotations import CURRENT_BLOCK, NO_CONTEXT, TRACING_MODULE, Context, current_context, merged
from instrument.core.batches import LateSpans, Spans, Steps, TensorGroup, Tensors, Timings
from instrument.core.events import (
    RUN_TAG,
    SUBGRAPH_TAG,
    BusState,
    Event,
    EventType,
    ModelInfo,
    OperatorInfo,
    Run,
    Shapes,
    Status,
    TelemetrySource,
)
from instrument.core.places import Place
from instrument.core.record import NO_LAYOUT, Layout, RunRecord, new_tuple
from instrument.core.routing import NOBODY, Audience, Routing, deliver, deliver_spans
from instrument.core.subscription import Subscription
from instrument.extremes import FloatBlock
from instrument.pauses import PAUSES, paused_ns

# A program may never leave a run's scope. Past either limit the run is ended, so later calls stand alone.
MAX_CALLS = 256
MAX_AGE_NS = 60 * 10**9

_ERROR, _CANCELLED = int(Status.ERROR), int(Status.CANCELLED)
_NO_EVENTS = None, 0, b""


@dataclass(slots=True, init=False, eq=False, repr=False, match_args=False)  # only for the slots
class Probe(Run):
    """An engine's handle on one call. Publish through it, then call `finish`, or use it as a context manager.

    Inside its `with` block, the program's own scopes and any other engines belong to this run. Before that,
    you may set `model`, `plan`, `cold`, and `subgraph` to the entry point that runs.
    """

    model: ModelInfo | None
    plan: str
    cold: bool
    subgraph: int
    wants: int
    """The mask of event types that somebody hears. Producing any other is wasted work."""
    wants_live: int
    """The mask of event types that somebody must hear of before they start. Use `begin` for those."""
    input_shapes: Shapes
    """Set it to the shapes of the request's inputs, at any time before `finish`."""

    # The rest is for the bus alone. First come the fields of `Run`, which count only on a run's first probe.
    id: int
    weights: dict[Subscription, float]
    start_ns: int
    duration_ns: int
    status: int
    ended: bool
    deferred: tuple[threading.Event, ...]
    open_calls: dict[Probe, None]
    publishers: tuple[object, ...]
    """The publisher of each call of the run so far, with None for a program's own `bus.run()`."""
    ender: Probe | None
    """The probe that closed last, while it tells the subscriptions."""

    # Who made the call, and who hears it.
    state: BusState
    publisher: object
    routing: Routing
    listeners: tuple[Subscription, ...]
    """The subscriptions that hear its publisher, whether or not they took the run."""
    audience: Audience
    first: Probe | None
    """The probe that began its run, unless that is this one."""
    outer: Place | None
    """The place in which it joined that run."""
    is_scope: bool
    serves: bool
    owner: object
    """For a scope, a weak reference to it that calls `abandon` if the program drops it."""
    recorder: Any
    token: Any
    is_recording: bool
    """Whether its recorder has been started, and not yet stopped."""

    # What goes into its records.
    entered_ns: int
    """When the bus first heard of it. `start_ns` is later if hooks ran before the model."""
    waited_ns: int
    start_cpu_ns: int
    context: Context
    _thread: int
    layout: Layout | None
    times: bytes
    row: tuple[Any, ...] | None
    """Once it has closed, the fields that all its records share. It is empty if the probe is no call."""
    is_closed: bool
    _closer: int

    # What it has only if events are published one by one.
    place: Place | None
    kept: dict[Subscription, list[Any]] | None
    """The entries of each subscription's record."""
    _invoke: Event | None
    _entry: tuple[object, Any] | None
    """What it has made the caller's current place, and the token that undoes that."""

    def __init__(
        self,
        state: BusState,
        routing: Routing,
        listeners: tuple[Subscription, ...],
        model: ModelInfo | None,
        publisher: object,
    ) -> None:
        self.entered_ns = self.start_ns = perf_counter_ns()
        self.state, self.routing, self.listeners = state, routing, listeners
        self.model, self.publisher, self.publishers = model, publisher, (publisher,)
        self.audience, self.plan, self.id = NOBODY, "", -1
        self.weights, self.open_calls = {}, {self: None}
        self.wants = self.wants_live = self.subgraph = self.status = self.duration_ns = 0
        self._closer = self.start_cpu_ns = 0
        self.cold = self.is_closed = self.ended = self.is_scope = self.is_recording = False
        self.first = self.outer = self.place = self.kept = self.row = self.recorder = self.token = None
        self._entry = self.ender = None
        self.input_shapes = self.deferred = ()
        self.layout, self.times, self.serves, self._thread = NO_LAYOUT, b"", True, state.thread.id
        context = CURRENT_BLOCK.get()[2] if listeners else NO_CONTEXT
        self.context = context if context and TRACING_MODULE not in modules else current_context()

    @property
    def run(self) -> Probe:
        return self.first or self

    @property
    def innermost(self) -> Event | None:  # type: ignore[override]
        place = self.place or self.outer
        return place.innermost if place else None

    def set_plan(self, name: str, *, cold: bool = False) -> None:
        """Name the way in which this run is executed. Statistics never mix runs of different plans."""
        self.plan, self.cold = name, cold or (self.cold and self.place is not None)
        if self.place:
            self.place.plan = self._current_place().plan = name
            if cold:
                self._mark_cold(self._current_place())

    def begin(
        self,
        tag: str,
        index: int,
        operator: OperatorInfo | None = None,
        *,
        subgraph: int = 0,
        type: EventType = EventType.OPERATOR_INVOKE_EVENT,
    ) -> Event | None:
        """Start one event, by default an operator of type `tag`. Pass the result to `end`."""
        return self._current_place().begin(tag, type, index, subgraph, operator)

    def end(self, event: Event | None, *, failed: bool = False) -> None:
        """End an event from `begin`."""
        if event is not None and isinstance(event.frame, Place):
            event.frame.end(event, perf_counter_ns(), Status.ERROR if failed else Status.OK)

    def tape(self, layout: Layout, tape: bytes, *, failed: Collection[int] = ()) -> None:
        """Publish a clock's raw times, to be read by `layout` only when somebody needs them.

        This is the cheapest way to publish. `failed` has the positions of the steps that did not finish; a
        run with any is read at once.
        """
        if failed:
            self.spans(*layout.decode(tape), failed=failed)
        elif self.layout is NO_LAYOUT:
            self.layout, self.times = layout, tape
        else:
            self.spans_later(partial(layout.decode, tape), layout.types, layout.size)

    def spans(self, steps: Steps, times_ns: Sequence[int], *, failed: Collection[int] = ()) -> None:
        """Publish many finished spans at once, as `Spans` describes. This is far cheaper than `begin`."""
        if self.layout is NO_LAYOUT and not failed:
            try:
                times = steps.pack_times(*times_ns)
            except struct.error:  # the last steps have no times
                pass
            else:
                self.layout, self.times = steps.cache.get(Layout) or Layout.in_order(steps), times
                return
        place = self._current_place()
        place.send(deliver_spans, self.audience.spans, Spans(place, place.innermost, steps, times_ns, failed))

    def spans_later(self, read: Callable[[], Timings], types: int, size: int) -> None:
        """Like `spans`, but `read()` gives the steps and times, and is called only when somebody needs them.

        If only sinks listen, that is on a writer thread. It must not raise, and may be called twice at once.
        `types` is the mask of the event types that it may give, and `size` is about how many.
        """
        place = self._current_place()
        place.send(deliver_spans, self.audience.spans, LateSpans(place, place.innermost, read, types, size))

    def tensors(self, group: TensorGroup, arrays: Sequence[Any], block: FloatBlock | None = None) -> None:
        """Publish one numpy array for each tensor of the group. They need stay valid only during this call.

        If the last arrays keep their addresses from run to run, a `block` of them makes `extremes` quicker.
        """
        if arrays:
            tensors = Tensors(self._current_place() if self.place else self, group, arrays, block)
            try:
                deliver(self.audience.tensors, tensors)
            finally:
                tensors.expire()

    def refuse(self, wants: int, error: Exception) -> None:
        """Say that the event types in `wants` cannot be given. Those who asked for any end with `error`."""
        self.wants &= ~wants
        for subscription in self.audience.subscriptions:
            if Audience([subscription]).wants & wants:
                subscription.fail(error)

    def skip(self, wants: int) -> None:
        """Say that the event types in `wants` cannot be given this once.

        Those who asked for any leave the run, which does not count towards their stop rules.
        """
        self.wants &= ~wants
        run = self.run
        leaving = [s for s in self.audience.subscriptions if s in run.weights and s.hooks.mask & wants]
        self.audience = run.routing.audience(
            tuple(s for s in run.weights if s not in leaving), self.publisher
        )
        if self.place:
            self.place.audience = self.audience
        for subscription in leaving:
            subscription.leave(run, False)
            del run.weights[subscription]

    def resumer(self) -> Callable[[], AbstractContextManager[Place]]:
        """Return a function for worker threads. In `with function():` they publish as the caller would."""
        place = self._current_place()
        parent = place.innermost
        return lambda: place.nested(parent).entered()

    def finish(self, *, failed: bool = False) -> None:
        """End this engine's part in the run. Any thread may call it, and later calls do nothing."""
        try:
            self.close(_ERROR if failed else 0)
        except BaseException:
            self.close(_ERROR)  # a signal's exception may have cut the first attempt short
            raise

    def __enter__(self) -> Self:
        if place := self.place:
            place.thread, place.model = self.state.thread.id, self.model
        self._entry = (entered := place or self), self.state.enter(entered)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self.finish(failed=error_type not in (None, GeneratorExit))  # a generator closed early has not
        finally:
            self._leave_place()

    # Only the bus calls the methods below.

    def admits_or_expires(self) -> bool:
        """Return whether a new call should join this run. If the run is past its limits, end its scopes."""
        if len(self.publishers) < MAX_CALLS and perf_counter_ns() - self.start_ns < MAX_AGE_NS:
            return bool(
                self.listeners
            )  # if nobody was attached at its start, later observers need not miss out
        for scope in [probe for probe in tuple(self.open_calls) if probe.is_scope]:
            scope.abandon()
        return False

    def abandon(self, owner: object = None) -> None:
        """Close a scope that its owner has failed to close."""
        self.close(_CANCELLED)

    def open(self) -> Place:
        """Return its place. The first call makes that, and begins the `invoke` event."""
        place = Place(self.state, self.audience, self.model, self.outer)
        place.run, place.probe, place.plan, place.cold = self.run, self, self.plan, self.cold
        place.thread, place.innermost, place.is_closed = self._thread, self.innermost, self.is_closed
        if self.place or self.is_closed:
            return self.place or place
        self.place, self._invoke, layout, self.layout = place, None, self.layout, None
        if self.row is None:
            self.kept, place.pending = {}, None if self.is_scope else deque()
            self._invoke = place.begin(RUN_TAG, EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT, -1, -1)
            if self._invoke and self.wants_live:  # its hooks have run by now
                self.start_ns = self._invoke.start_ns
            elif self._invoke:
                self._invoke.start_ns, self._invoke.thread = self.start_ns, self._thread
        if layout and layout is not NO_LAYOUT:
            self.tape(layout, self.times)
        return place

    def keep(self, subscription: Subscription, entry: Event | Spans | RunRecord) -> None:
        """Add to a subscription's record of this call or, if that has been made, of the call around it."""
        probe = self
        while probe.kept is None and probe.outer:
            probe = probe.outer.probe
        if (kept := probe.kept) is not None:
            kept.setdefault(subscription, []).append(entry)

    def take_finished(self, subscription: Subscription) -> list[Any]:
        """Take from a subscription's record of this open run all that came up to its last finished call."""
        taken = []
        for probe in dict.fromkeys([self, *self.open_calls]):
            entries = (probe.kept or {}).get(subscription, [])
            ends = [
                i for i, entry in enumerate(entries, 1) if isinstance(entry, RunRecord) or probe.is_closed
            ]
            count = max(ends, default=0)
            taken += entries[:count]
            del entries[:count]
        return taken

    def discard(self) -> None:
        """Drop a probe that nobody took, without a record and without a cost for the samplers."""
        self.row, self.ended = (), self.first is None
        self.close(0)

    def close(self, status: int, end_ns: int = 0) -> None:
        """End the call, and the run if it was the last. Any thread may call it, any number of times."""
        end_ns, state, run = end_ns or perf_counter_ns(), self.state, self.first or self
        thread = state.thread.id
        self.is_closed, self._closer = True, self._closer or thread
        if self._closer != thread or state is not state.bus.state:
            return  # the first thread to come does it all; after a fork, the parent process does
        try:
            if self.row is None:
                start_ns, cpu_ns = self.start_ns, self.start_cpu_ns
                duration_ns = self.duration_ns = end_ns - start_ns
                cpu_ns = thread_time_ns() - cpu_ns if cpu_ns and thread == self._thread else 0
                if cpu_ns > duration_ns:  # the two clocks are not read at quite the same moments
                    cpu_ns = duration_ns
                gc_ns = paused_ns(start_ns, end_ns, cpu_ns) if PAUSES[-1][0] > start_ns else 0
                self.waited_ns = end_ns - self.entered_ns
                self.row = row = (
                    state, self.model, self.plan, self.cold, self.subgraph, status, self.wants, self.is_scope,
                    self.serves and status != _CANCELLED, self.outer and self.outer.innermost, self._thread,
                    start_ns, duration_ns, self.input_shapes, cpu_ns, gc_ns, self.context,
                )  # fmt: skip
                if status == _ERROR:
                    run.status = Status.ERROR
                if self.place or self.outer or self.audience.span_hooks:
                    self._publish(row, end_ns, status)
                for listener in self.listeners:
                    if listener not in run.weights and listener.hooks.records and listener.reason is None:
                        head = state.source, None, 0.0, (), self.waited_ns
                        listener.send(new_tuple(RunRecord, head + row + _NO_EVENTS))
        finally:
            if self.place:
                self.place.is_closed = True
            # Nothing is called from here to the assignment, so no other thread can come between.
            if self in run.open_calls:
                del run.open_calls[self]
            if not run.open_calls and not run.ended:
                run.ended, run.ender = True, self
            if run.ender is self:
                for listener in run.listeners:
                    # A run that only other publishers served does not count for a listener to a single one.
                    wanted = listener.publisher
                    is_counted = wanted in run.publishers or wanted is None or not any(run.publishers)
                    if listener in run.weights:
                        listener.leave(run, is_counted)
                    elif not is_counted:
                        listener.give_back(0.0)
                    elif listener.awaited_costs:
                        listener.report_cost(False, run.duration_ns)
                run.ender = run.kept = run.place = None
            if self is not run:
                self.place = None
            self.owner = None
            if self._entry:
                self._leave_place()

    def _publish(self, row: tuple[Any, ...], end_ns: int, status: int) -> None:
        """Tell the event hooks of the call's end, and the call around it of its records."""
        run, source, place = self.run, self.state.source, self.place
        record = new_tuple(
            RunRecord, (source, run.id, 1.0, (), self.waited_ns, *row, self.layout, -1, self.times)
        )
        if self.cold:
            self._mark_cold(place or self.outer)
        if place:
            self._end_invoke(place, record, end_ns)
        elif hooks := self.audience.span_hooks:
            mask = 0
            for subscription, _ in hooks:
                mask |= subscription.hooks.mask
            deliver_spans(hooks, record._replace(mask=mask).spans(self))
        if self.outer:
            self._inform_scope()
            kept, self.kept = self.kept or {}, None
            for subscription in self.audience.subscriptions:
                if subscription.hooks.records and subscription in run.weights:
                    weight, mask = run.weights[subscription], subscription.hooks.mask
                    entries = kept.get(subscription, ())
                    self.keep(subscription, record._replace(weight=weight, mask=mask, published=entries))

    def _end_invoke(self, place: Place, record: RunRecord, end_ns: int) -> None:
        place.model, place.plan, place.is_closed = self.model, self.plan, True
        invoke, self._invoke = self._invoke, None
        if invoke:
            invoke.data = record.facts
        try:
            if self.serves and not self.is_scope and EventType.TELEMETRY_EVENT in place.audience.routes:
                event = place.new_event(SUBGRAPH_TAG, EventType.TELEMETRY_EVENT, -1, self.subgraph, None)
                event.metric, event.start_ns = TelemetrySource.INTERPRETER.metric(record.status), end_ns
                place.add(event)
            place.deliver_pending()
        finally:
            place.pending = None
            if invoke:
                place.end(invoke, end_ns, record.status, 0, record.status)

    def _inform_scope(self) -> None:
        """A program's own scope learns from the calls inside it what it was not told itself."""
        outer = self.outer
        while outer and not outer.probe.is_scope:
            outer = outer.probe.outer
        if outer:
            scope = outer.probe
            scope.input_shapes = scope.input_shapes or self.input_shapes
            if self.context is not NO_CONTEXT:
                scope.context = merged(scope.context, self.context)

    def _mark_cold(self, place: Place | None) -> None:
        """The calls around a cold one include its time, and so are cold too."""
        while place and place.run is self.run:
            place.cold = place.probe.cold = True
            place = place.outer

    def _current_place(self) -> Place:
        """Return the caller's own place if that is in this call, as on a worker, and otherwise the call's."""
        own = self.place or self.open()
        place = self.state.place.get()
        return place if type(place) is Place and place.pending_owner is own and not place.is_closed else own

    def _leave_place(self) -> None:
        if entry := self._entry:
            self.state.leave(*entry)
            self._entry = None
