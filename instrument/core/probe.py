"""A probe: an engine's handle on one observed run.

Most runs are simple. The engine publishes one batch, nobody wants `on_begin`, and nothing else happens
inside. Such a run needs no `Part` and no `Event`: the probe puts the run's own `invoke` and status into that
batch. Whenever more is needed, the probe opens a `Part` and publishes through that instead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter_ns, thread_time_ns
from typing import Any, Self

from instrument.annotations import current_context
from instrument.core.batches import LateSpans, Spans, Step, Steps, TensorGroup, Tensors, Timings
from instrument.core.events import (
    COSTLY_TYPES,
    RUN_TAG,
    RUN_TYPE,
    SUBGRAPH_TAG,
    BusState,
    Event,
    EventType,
    Frame,
    ModelInfo,
    OperatorInfo,
    Status,
)
from instrument.core.facts import Outset, Shapes, facts_since
from instrument.core.places import Place
from instrument.core.recorder import Layout
from instrument.core.routing import Audience, deliver, deliver_spans
from instrument.core.runs import OpenRun, Part
from instrument.extremes import FloatBlock
from instrument.telemetry import TelemetrySource

NO_STEPS = Steps(())


class Probe(Frame):
    """`Publisher.admit` gives one. Publish through it, then call `finish`, or use it as a context manager.

    Inside its `with` block, the program's own scopes and any other engines belong to this run. Before that,
    you may set `model`, and `subgraph` to the entry point that runs.
    """

    run: OpenRun

    def __init__(
        self, state: BusState, run: OpenRun, audience: Audience, model: ModelInfo | None, publisher: object
    ) -> None:
        self.state, self.run, self.audience = state, run, audience
        self.model, self.publisher, self.subgraph = model, publisher, 0
        self.wants = audience.wants
        """The mask of event types that somebody hears. Producing any other is wasted work."""
        self.wants_live = audience.live_mask
        """The mask of event types that somebody must hear of before they start. Use `begin` for those."""
        self.plan, self.cold, self.innermost = "", False, None
        self.part: Part | None = None
        self._steps, self._finisher = NO_STEPS, 0
        self._times_ns: Sequence[int] = ()
        self.input_shapes: Shapes = ()
        """Set it to the shapes of the request's inputs, at any time before `finish`."""
        self._outset: Outset | None = None
        if audience.mask & RUN_TYPE:
            self._outset = state.thread.id, current_context(), thread_time_ns()

    def set_plan(self, name: str, *, cold: bool = False) -> None:
        """Name the way in which this run is executed. Statistics never mix runs of different plans."""
        self.plan, self.cold = name, cold
        if self.part:
            place: Place | None = self._place()
            self.part.plan = self._place().plan = name
            while cold and place and place.run is self.run:  # the parts around it include its time
                place.cold, place = True, place.outer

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
        return self._place().begin(tag, type, index, subgraph, operator)

    def end(self, event: Event | None, *, failed: bool = False) -> None:
        """End an event from `begin`."""
        if event is not None and isinstance(event.frame, Place):
            event.frame.end(event, perf_counter_ns(), Status.ERROR if failed else Status.OK)

    def spans(self, steps: Steps, times_ns: Sequence[int], *, failed: Collection[int] = ()) -> None:
        """Publish many finished spans at once, as `Spans` describes. This is far cheaper than `begin`."""
        if self.part is None and self._steps is NO_STEPS and not failed:
            self._steps, self._times_ns = steps, times_ns
        else:
            place = self._place()
            place.send(
                deliver_spans, self.audience.spans, Spans(place, place.innermost, steps, times_ns, failed)
            )

    def spans_later(self, read: Callable[[], Timings], types: int, size: int) -> None:
        """Like `spans`, but `read()` gives the steps and times, and is called only when somebody needs them.

        If only sinks listen, that is on a writer thread. It must not raise, and may be called twice at once.
        `types` is the mask of the event types that it may give, and `size` is about how many.
        """
        place = self._place()
        place.send(deliver_spans, self.audience.spans, LateSpans(place, place.innermost, read, types, size))

    def tape(self, layout: Layout, tape: bytes, *, failed: Collection[int] = ()) -> None:
        """Publish a clock's raw times, to be read by `layout` only when somebody needs them.

        This is the cheapest way to publish. `failed` has the positions of the steps that did not finish; a
        run with any is read at once.
        """
        if failed:
            self.spans(*layout.decode(tape), failed=failed)
        else:
            self.spans_later(partial(layout.decode, tape), layout.types, layout.size)

    def tensors(self, group: TensorGroup, arrays: Sequence[Any], block: FloatBlock | None = None) -> None:
        """Publish one numpy array for each tensor of the group. They need stay valid only during this call.

        If the last arrays keep their addresses from run to run, a `block` of them makes `extremes` quicker.
        """
        if arrays:
            tensors = Tensors(self._place() if self.part else self, group, arrays, block)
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
        run.asked = tuple(s for s in run.asked if s not in leaving)
        self.audience = run.routing.audience(
            tuple(s for s in run.weights if s not in leaving), self.publisher
        )
        if self.part:
            self.part.audience = self.audience
        for subscription in leaving:
            subscription.leave(run, False, self)
            del run.weights[subscription]

    def resumer(self) -> Callable[[], AbstractContextManager[Place]]:
        """Return a function for worker threads. In `with function():` they publish as the caller would."""
        place = self._place()
        parent = place.innermost
        return lambda: place.nested(parent).entered()

    def finish(self, *, failed: bool = False) -> None:
        """End this engine's part in the run. Any thread may call it, and later calls do nothing."""
        try:
            self._finish(failed)
        except BaseException:
            self._finish(True)  # a signal's exception may have cut the first attempt short
            raise

    def __enter__(self) -> Self:
        part = self.part or self.open_part(None)
        part.thread, part.model, part.subgraph = self.state.thread.id, self.model, self.subgraph
        self._token = self.state.place.set(part)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self.finish(
                failed=error_type not in (None, GeneratorExit)
            )  # a generator closed early has not failed
        finally:
            if self.part:
                self.part.leave(self._token)

    def open_part(self, outer: Place | None, *, is_scope: bool = False, serves: bool = True) -> Part:
        """For the bus alone: go on in the general way. `outer` is the place around it, if it joins a run."""
        part = Part(self.state, self.audience, self.run, self.model, outer)
        part.plan, part.cold, part.subgraph = self.plan, self.cold, self.subgraph
        part.publisher, part.is_scope, part.serves = self.publisher, is_scope, serves
        self.part, part.outset = part, self._outset
        part.open(start_ns=0 if self.wants_live or outer else self.run.start_ns)
        if self._steps:
            self.spans(self._steps, self._times_ns)
        return part

    def _finish(self, failed: bool) -> None:
        end_ns, run, state, thread = perf_counter_ns(), self.run, self.state, self.state.thread.id
        has_skippers = len(run.asked) > len(run.weights) and not self.wants & COSTLY_TYPES
        if self.part or (not self._finisher and (failed or has_skippers)):
            part = self.part or self.open_part(None)
            part.input_shapes = self.input_shapes or part.input_shapes
            part.close(Status.ERROR if failed else 0)
            return
        is_first, self._finisher = not self._finisher, self._finisher or thread
        if self._finisher != thread or state is not state.bus.state:
            return  # the first thread to come does it all; after a fork, the parent process does
        if is_first and self.audience.spans:
            steps = self._steps.cache.get(self.subgraph) or inside_invoke(self._steps, self.subgraph)
            times_ns = run.start_ns, end_ns, *self._times_ns, end_ns, end_ns
            facts = self._outset and facts_since(
                self._outset, thread, run.start_ns, end_ns, self.input_shapes
            )
            deliver_spans(self.audience.spans, Spans(self, None, steps, times_ns, (), thread, facts))
        for subscription in run.asked if is_first and len(run.asked) > len(run.weights) else ():
            if subscription not in run.weights:
                subscription.count_slowed(self.model, end_ns - run.start_ns, False)
        run.ended = True
        run.end(end_ns, self)

    def _place(self) -> Place:
        """Return the caller's own place if that is in this run, as on a worker, and otherwise the part."""
        part = self.part or self.open_part(None)
        place: Place | None = self.state.place.get()
        return place if place and place.pending_owner is part and not place.is_closed else part


def inside_invoke(steps: Steps, subgraph: int) -> Steps:
    """Put an engine's steps inside `invoke`, with the status of a successful run after them."""
    invoke = Step(RUN_TAG, 0, type=EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
    success = TelemetrySource.INTERPRETER.metric(Status.OK)
    status = Step(SUBGRAPH_TAG, -1, None, subgraph, EventType.TELEMETRY_EVENT, 0, True, success)
    whole = steps.cache[subgraph] = Steps([invoke, *(s._replace(parent=s.parent + 1) for s in steps), status])
    return whole
