"""A probe: one call while it is open. When it closes, it becomes a `RunRecord` for each observer of records.

A request may pass through several engines inside one `with bus.run()`. Each call has a probe and an `invoke`
event of its own. The first probe is also their run, which ends when the last of them closes.

Most calls publish one tape and nothing else, and so make no `Event`. A probe gets a `Place` to publish from
only when more is needed, as for a live hook or for a scope inside the call.
"""

from __future__ import annotations

import logging
import struct
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from sys import modules
from time import perf_counter_ns, thread_time_ns
from typing import Any, Self

from instrument.annotations import CURRENT_BLOCK, NO_CONTEXT, TRACING_MODULE, Context, current_context, merged
from instrument.core.batches import LateSpans, Scan, Spans, Steps, TensorGroup, Tensors, Timings
from instrument.core.events import (
    RUN_TAG,
    SUBGRAPH_TAG,
    Event,
    EventType,
    ModelInfo,
    OperatorInfo,
    Run,
    Shapes,
    Status,
    TelemetrySource,
)
from instrument.core.inspection import Inspection
from instrument.core.places import Place
from instrument.core.record import NO_LAYOUT, WEIGHT_AT, Layout, RunRecord, new_tuple
from instrument.core.routing import NOBODY, Audience, Listeners, deliver, deliver_spans
from instrument.core.subscription import Subscription
from instrument.errors import raise_if_interruption
from instrument.extremes import FloatBlock
from instrument.pauses import PAUSES, paused_ns

_log = logging.getLogger("optap")

# A program may never leave a run's scope. Past either limit the run is ended, so later calls stand alone.
MAX_CALLS = 256
MAX_AGE_NS = 60 * 10**9

_INSTRUMENTATION, _TELEMETRY = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT, EventType.TELEMETRY_EVENT
_ERROR, _CANCELLED = int(Status.ERROR), int(Status.CANCELLED)


class Recorder:
    """The part of observing a call that is particular to an engine. `Publisher.observe` does the rest.

    Its methods run on the request's thread, so they only switch a clock and copy its tape. `inputs` is
    whatever the engine gave to `observe`. If a method raises, the request goes on, there is one warning, and
    the recorder's later calls are plain.

    A signal's exception may cut any method short, and `stop` is then called without a token, twice, or not at
    all. So `start` must work whatever state the last call was left in.
    """

    is_sealed = True
    """Whether the call runs none of the program's own code. If it may, that code's scopes join the run."""

    is_off = False
    """Whether its calls go unobserved. The bus sets it after a fault, and so may an engine that leaves."""

    is_cold = True
    """Whether the next call is the model's first. The bus clears it, as must an engine that skips the bus."""

    has_phases = False
    """Whether its plans name the `phase` of the request. A call that nobody takes has only that."""

    has_stop = True
    """A recorder with nothing to do after a call may clear this, which spares the call of `stop`."""

    def input_shapes(self, inputs: Any) -> Shapes:
        """Return the shapes of a call's inputs. It is asked of every call, so it must be quick."""
        return ()

    def inspect(self, inputs: Any) -> dict[str, Any] | None:
        """Return the settings in effect and numbers about the inputs, for advice. It is asked of few calls.

        Return None to be asked again at the next call. If it raises, only these facts are lost.
        """
        return {}

    def start(self, probe: Probe, inputs: Any) -> Any:
        """Get ready for a call that some observer takes, and return a token for `stop`.

        Set `probe.plan`, and switch the clock on if `probe.wants` times. `probe.input_shapes` is set already.
        """

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        """Switch the clock off, and publish through the probe, as a rule with `probe.tape`.

        `token` is None if `start` did not return. It must not finish the probe.
        """


def give_up(recorder: Recorder, fault: BaseException, bus: Any, model: ModelInfo | None) -> None:
    """Raise `fault` if it is the application's business. Otherwise warn, and switch the recorder off."""
    if bus.strict or not isinstance(fault, Exception):
        raise fault
    raise_if_interruption(fault)
    if not recorder.is_off:
        recorder.is_off = True
        name = model.name if model else "a model"
        _log.warning("%s is no longer observed, after a fault in optap: %r", name, fault)


class Probe(Run):
    """An engine's handle on one call. Publish through it, then call `finish`, or use it as a context manager.

    Inside its `with` block, the program's own scopes and any other engines belong to this run. Before that,
    you may set `model`, `plan`, `cold`, and `subgraph` to the entry point that runs.
    """

    # What most calls never change has its value here, so that making a probe takes few steps.
    plan, cold, subgraph = "", False, 0
    wants = 0
    """The mask of event types that somebody hears. Producing any other is wasted work."""
    wants_live = 0
    """The mask of event types that somebody must hear of before they start. Use `begin` for those."""
    input_shapes: Shapes = ()
    """Set it to the shapes of the request's inputs, at any time before `finish`."""

    # The rest is for the bus alone. The fields of `Run` count only on a run's first probe.
    id, duration_ns, status, ended, deferred = -1, 0, 0, False, ()
    audience = NOBODY
    is_taken_by_all, is_open_call = True, False
    is_scope, serves = False, True
    recorder: Any = None
    """Its recorder, from when that is started until it has been stopped."""
    token: Any = None
    inspection: Inspection | None = None
    start_cpu_ns = 0
    layout: Layout | None = NO_LAYOUT
    times = b""
    row: tuple[Any, ...] | None = None
    """Once it has closed, the fields that all its records begin with. It is empty if the probe is no call."""
    _closer = 0
    """The thread that has begun to close it."""

    # These matter only if events are published one by one, or if several calls share the run.
    place: Place | None = None
    first: Probe | None = None
    """The probe that began its run, unless that is this one."""
    outer: Place | None = None
    """The place in which it joined that run."""
    open_calls: dict[Probe, None]
    joined: tuple[object, ...] = ()
    """The publisher of each call that has joined the run, with None for a program's own `bus.run()`."""
    ender: Probe | None = None
    """The probe that closed last, while it tells the subscriptions."""
    kept: dict[Subscription, list[Any]] | None = None
    """What has been published for each subscription's record."""
    owner: object = None
    """For a scope, a weak reference to it that calls `abandon` if the program drops it."""
    _invoke: Event | None = None
    _entry: tuple[object, Any] | None = None
    """What it has made the caller's current place, and the token that undoes that."""

    def __init__(self, listeners: Listeners, start_ns: int) -> None:
        self.entered_ns = self.start_ns = start_ns
        """When the bus first heard of it. `start_ns` is later if hooks run before the model."""
        self.listeners, self.model, self.weights = listeners, listeners.model, {}
        self.state = state = listeners.state
        self._thread = state.thread.id
        self.context: Context = NO_CONTEXT
        if listeners.subscriptions:
            self.context = (TRACING_MODULE not in modules and CURRENT_BLOCK.get()[2]) or current_context()

    @property
    def run(self) -> Probe:
        return self.first or self

    @property
    def innermost(self) -> Event | None:  # type: ignore[override]
        place = self.place or self.outer
        return place.innermost if place else None

    @property
    def is_closed(self) -> bool:
        return bool(self._closer)

    def record(self, recorder: Recorder, inputs: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        """Return `function(*args)`, between a recorder's `start` and `stop`, whose faults do not fail it.

        It is for an engine that learns only during the call which of its instances will serve.
        """
        if recorder.is_off:
            return function(*args)
        token = result = error = None
        try:
            try:
                token = recorder.start(self, inputs)
            except Exception as fault:
                give_up(recorder, fault, self.bus, self.model)
            result = function(*args)
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                recorder.stop(self, token, result, error)
            except Exception as fault:
                give_up(recorder, fault, self.bus, self.model)
            finally:
                del error  # its traceback holds this frame
        return result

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
        event: Event | None = self.bus.begin_event(
            tag, type, index, subgraph, operator, self._current_place()
        )
        return event

    def end(self, event: Event | None, *, failed: bool = False) -> None:
        """End an event from `begin`."""
        self.bus.end_event(event, status=Status.ERROR if failed else Status.OK)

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

    def scan(self, scan: Scan) -> None:
        """Publish what the engine found in its own search for NaN and infinity."""
        deliver(self.audience.scans, scan)

    def refuse(self, wants: int, error: Exception, *, spares_scans: bool = False) -> None:
        """Say that the event types in `wants` cannot be given. Those who asked for any end with `error`.

        With `spares_scans`, that does not concern those for whom a `Scan` will do.
        """
        self.wants &= ~wants
        for subscription in self.audience.subscriptions:
            if Audience([subscription]).wants & wants and not (spares_scans and subscription.hooks.scan):
                subscription.fail(error)

    def skip(self, wants: int, *, spares_scans: bool = False) -> None:
        """Say that the event types in `wants` cannot be given this once.

        Those who asked for any leave the run, which does not count towards their stop rules. With
        `spares_scans`, those for whom a `Scan` will do stay.
        """
        self.wants &= -1 if spares_scans else ~wants
        run = self.run
        leaving = [s for s in self.audience.subscriptions if s in run.weights and s.hooks.mask & wants]
        leaving = [s for s in leaving if not (spares_scans and s.hooks.scan)]
        staying = tuple(s for s in run.weights if s not in leaving)
        self.audience = run.listeners.routing.audience(staying, self.listeners.publisher)
        self.is_taken_by_all = False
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
        entered, self.state.has_entered_runs = place or self, True
        self._entry = entered, self.state.place.set(entered)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self.finish(failed=error_type not in (None, GeneratorExit))  # a generator closed early has not
        finally:
            self._leave_place()

    # Only the bus calls the methods below.

    def join(self, outer: Place) -> bool:
        """Become a call of the run that this place is in. Return False if there is none to join."""
        run: Probe | None = outer.run
        if run is None or run.ended:
            return False
        self.first, self.outer, self.weights, run.open_calls[self] = run, outer, run.weights, None
        self.id, self.is_taken_by_all = run.id, False
        return True

    def admits_or_expires(self) -> bool:
        """Return whether a new call should join this run. If the run is past its limits, end its scopes."""
        if len(self.joined) + 1 < MAX_CALLS and perf_counter_ns() - self.start_ns < MAX_AGE_NS:
            # If nobody was attached at its start, later observers need not miss out.
            return bool(self.listeners.subscriptions)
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
        if self.place or self._closer:
            return self.place or place
        self.open_calls = {} if self.first else {self: None}
        self.place, layout, self.layout, place.is_open_call = place, self.layout, None, True
        if self.row is None:
            self.kept, place.pending = {}, None if self.is_scope else deque()
            self._invoke = self.bus.begin_event(RUN_TAG, _INSTRUMENTATION, -1, -1, None, place)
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
        for probe in dict.fromkeys([self, *self.open_calls]) if self.place else ():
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
        self.row = ()
        self.close(0)

    def close(self, status: int, end_ns: int = 0) -> None:
        """End the call, and the run if it was the last. Any thread may call it, any number of times."""
        end_ns, state = end_ns or perf_counter_ns(), self.state
        thread = state.thread.id
        self._closer = closer = self._closer or thread
        if closer != thread or state is not state.bus.state:
            return  # the first thread to come does it all; after a fork, the parent process does
        is_alone = not (self.place or self.first)
        try:
            if self.row is None:
                start_ns, cpu_ns = self.start_ns, self.start_cpu_ns
                self.duration_ns = duration_ns = end_ns - start_ns
                cpu_ns = thread_time_ns() - cpu_ns if cpu_ns and thread == self._thread else 0
                if cpu_ns > duration_ns:  # the two clocks are not read at quite the same moments
                    cpu_ns = duration_ns
                gc_ns = paused_ns(start_ns, end_ns, cpu_ns) if PAUSES[-1][0] > start_ns else 0
                self.row = (
                    state.source, state, self.model, self.plan, self.cold, self.subgraph, status, self.wants,
                    self.is_scope, self.serves and status != _CANCELLED, self.outer and self.outer.innermost,
                    self.id, self.layout, self.times, self._thread, start_ns, duration_ns, self.input_shapes,
                    cpu_ns, gc_ns, self.context, self.inspection,
                )  # fmt: skip
                if self.context[5] and self.serves and not self.is_scope:
                    self.context[5].add_call(start_ns, end_ns)
                if status or self.audience.span_hooks or not (is_alone and self.is_taken_by_all):
                    self._publish(new_tuple(RunRecord, (*self.row, 0.0, 0, (), duration_ns, False)), end_ns)
        finally:
            if is_alone:
                self.ended = True
                for subscription in self.weights:
                    subscription.leave(self)
            else:
                self._leave_run()
            if self._entry:
                self._leave_place()

    def _publish(self, record: RunRecord, end_ns: int) -> None:
        """Tell of the call's end: the event hooks, the call around it, and those who did not take it."""
        run, place = self.run, self.place
        if record.status == _ERROR:
            run.status = Status.ERROR
        if self.cold:
            self._mark_cold(place or self.outer)
        if place:
            self._end_invoke(place, record, end_ns)
        elif hooks := self.audience.span_hooks:
            deliver_spans(hooks, record._replace(mask=self.audience.span_mask).spans(self))
        if self.outer:
            self._inform_scope()
            kept, self.kept = self.kept or {}, None
            for subscription in self.audience.subscriptions:
                if subscription.hooks.records and (weight := run.weights.get(subscription)):
                    published = kept.get(subscription, ())
                    own = weight, subscription.hooks.mask, published, record.duration_ns, False
                    self.keep(subscription, new_tuple(RunRecord, record[:WEIGHT_AT] + own))
        for listener in self.listeners.subscriptions:
            if listener not in run.weights and listener.reason is None:
                if listener.hooks.records:
                    listener.send(record.without_events())
                if listener.awaited_costs and not (place or self.outer):
                    listener.report_cost(False, record.duration_ns)

    def _leave_run(self) -> None:
        """Leave a run that several calls may share. The last to do so lets the subscriptions go."""
        run = self.run
        if self.place:
            self.place.is_closed, self.place.is_open_call = True, False
        # Nothing is called from here to the assignment, so no other thread can come between.
        if self in run.open_calls:
            del run.open_calls[self]
        if not run.open_calls and not run.ended:
            run.ended, run.ender = True, self
        if run.ender is self:
            publishers = run.listeners.publisher, *run.joined
            for listener in run.listeners.subscriptions:
                # A run that only other publishers served does not count for a listener to a single one.
                wanted = listener.publisher
                is_counted = wanted in publishers or wanted is None or not any(publishers)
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

    def _end_invoke(self, place: Place, record: RunRecord, end_ns: int) -> None:
        place.model, place.plan, place.is_closed, place.is_open_call = self.model, self.plan, True, False
        invoke, self._invoke = self._invoke, None
        if invoke:
            invoke.data = record.facts
        try:
            if self.serves and not self.is_scope and _TELEMETRY in place.audience.routes:
                metric = TelemetrySource.INTERPRETER.metric(record.status)
                place.publish(SUBGRAPH_TAG, _TELEMETRY, -1, self.subgraph, metric=metric, end_ns=end_ns)
            place.deliver_pending()
        finally:
            place.pending = None  # should a signal's exception have left some in it
            if invoke:
                self.bus.end_event(invoke, 0, record.status, record.status, end_ns)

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
        return place if type(place) is Place and place.probe is self and not place.is_closed else own

    def _leave_place(self) -> None:
        if entry := self._entry:
            self.state.leave(*entry)
            self._entry = None
