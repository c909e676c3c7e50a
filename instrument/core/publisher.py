"""The Publisher interface: everything that an engine, or an executor of your own, calls on a bus."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from time import perf_counter_ns
from typing import Any, Self

from instrument.core.batches import Spans, Steps, TensorGroup, Tensors
from instrument.core.bus import BaseBus
from instrument.core.events import Event, EventType, ModelInfo, OperatorInfo, Status
from instrument.core.places import Place
from instrument.core.routing import Audience, deliver, deliver_spans
from instrument.core.runs import OpenRun, Part
from instrument.core.subscription import EndReason, Subscription
from instrument.extremes import FloatBlock

Setting = tuple[str, EventType, Any]
"""The tag, type and data of an event that describes an engine."""


class Publisher:
    """Speaks for one engine on a bus. Any number of threads may use it.

    For each request, call `admit`. If that gives a probe, serve the request inside `with probe:` and publish
    what it `wants`. If it gives None, serve the request plainly and call `unobserved`.
    """

    def __init__(
        self,
        bus: BaseBus,
        model: ModelInfo | None = None,
        *,
        prepare: Callable[[int, int], object] | None = None,
    ) -> None:
        """`prepare(wants, wants_live)` is called at each attach; if it raises, that subscription ends."""
        self.bus = bus
        self.model = model
        """The model that its events name. Set it when another model takes over."""
        self._prepare = prepare
        self._settings: Sequence[Setting] = ()
        bus.greeters[self] = None

    def admit(self, *, serves: bool = True) -> Probe | None:
        """Ask the samplers about a request that is starting. Return None if nobody takes it.

        Pass `serves=False` for work whose duration is no request's latency, such as a training step.
        """
        return admit(self.bus, self, self.model, False, serves)

    def unobserved(self, duration_ns: int, *, failed: bool = False) -> None:
        """Report a request for which `admit` gave None, so that observers can compare it with theirs."""
        for subscription in self.bus.routing.listeners(self):
            subscription.count_unobserved(self.model, duration_ns, failed)
            if subscription.awaited_costs and self.bus.current_place().run is None:
                subscription.report_cost(False, duration_ns)

    def keep_run_open(self) -> Probe | None:
        """Keep the caller's run open for work that another thread will do. Return None outside a run.

        That thread works inside `with probe:`. If it never does, call `probe.finish()`.
        """
        outer = self.bus.current_place()
        if not isinstance(outer.run, OpenRun):
            return None
        part = Part(outer.state, outer.audience, outer.run, outer.model, None)
        part.innermost, part.plan, part.cold, probe = outer.innermost, outer.plan, outer.cold, Probe(part)
        outer.run.open_parts.add(part)
        return None if outer.run.ended else probe

    def announcing(self, to: Sequence[Subscription] | None = None) -> AbstractContextManager[Place]:
        """Events published in this `with` block are in no run, and reach listeners whatever they sample."""
        audience = Audience(self.bus.routing.listeners(self) if to is None else to)
        return Place(self.bus.state, audience, None, self.model, None).entered()

    def announce(self, settings: Sequence[Setting]) -> None:
        """Publish the engine's settings now, and again to each observer that attaches later."""
        self._settings = settings
        self._publish_settings(None)

    def greet(self, subscription: Subscription) -> None:
        """The bus calls this at each attach. Call it yourself for those present when the model changes."""
        try:
            if self._prepare:
                # A run may be taken by this subscription alone, or by the others as well.
                for takers in ([subscription], [subscription, *self.bus.routing.listeners(self)]):
                    audience = Audience(takers)
                    self._prepare(audience.wants, audience.live_mask)
        except Exception as error:
            subscription.fail(error)
        if subscription not in self.bus.routing.subscriptions:
            self._publish_settings([subscription])

    def close(self) -> None:
        """Leave the bus, and end the subscriptions that listen to this publisher alone."""
        self.bus.greeters.pop(self, None)
        for subscription in self.bus.subscriptions:
            if subscription.publisher is self:
                subscription.detach(EndReason.CLOSED)
        self.bus.refresh()  # the old routing's caches hold this publisher

    def _publish_settings(self, to: Sequence[Subscription] | None) -> None:
        with self.announcing(to) as place:
            for tag, type, data in self._settings:
                event = place.new_event(tag, type, 0, 0, None)
                event.data = data
                place.add(event)


def admit(
    bus: BaseBus, publisher: object, model: ModelInfo | None, is_scope: bool, serves: bool
) -> Probe | None:
    """Join the run that the caller is in, or else start one. This is the only place that asks the samplers.

    A program's own `bus.run()` (`is_scope`) always gets a probe, since the engines inside it must join it.
    """
    outer = bus.current_place()
    joined = outer.run if isinstance(outer.run, OpenRun) and outer.run.admits_or_expires() else None
    if joined is None:
        routing, weights = bus.routing, {}
        asked = routing.listeners(publisher)
        for subscription in asked:
            if weight := subscription.offer():
                weights[subscription] = weight
        if not (weights or is_scope):
            return None
    run = joined or OpenRun(routing, asked, weights)
    run.publishers.append(publisher)
    if not (run.weights or is_scope):
        return None
    part = Part(bus.state, outer.audience, run, model, outer)
    part.publisher, part.is_scope, part.serves = publisher, is_scope, serves
    probe = Probe(part)
    try:
        run.open_parts.add(part)
        if joined is None:
            run.start(bus.state)
        elif run.ended:  # its last part closed on another thread just now
            return admit(bus, publisher, model, is_scope, serves)
        else:
            part.innermost = outer.innermost
        part.audience = audience = run.routing.audience(tuple(run.weights), publisher)
        part.pending = None if is_scope else deque()
        probe.wants, probe.wants_live = audience.wants, audience.live_mask
        part.begin_invoke()
    except BaseException:
        probe.finish(failed=True)
        raise
    return probe


class Probe:
    """An engine's handle on one observed run. As a context manager it finishes on exit.

    Inside the `with` block, the program's own scopes and any other engines belong to this run.
    """

    wants = 0
    """The mask of event types that somebody hears. Producing any other is wasted work."""
    wants_live = 0
    """The mask of event types that somebody must hear of before they start. Use `begin` for those."""

    def __init__(self, part: Part) -> None:
        self.frame = part
        part.watch = weakref.ref(self, part.abandon)

    def set_plan(self, name: str, *, cold: bool = False) -> None:
        """Name the way in which this run is executed. Statistics never mix runs of different plans."""
        self.frame.plan = self._place().plan = name
        place: Place | None = self._place()
        while cold and place and place.run is self.frame.run:  # the parts around it include its time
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
        place = self._place()
        if receivers := place.audience.spans:
            place.send(deliver_spans, receivers, Spans(place, place.innermost, steps, times_ns, failed))

    def tensors(self, group: TensorGroup, arrays: Sequence[Any], block: FloatBlock | None = None) -> None:
        """Publish one numpy array for each tensor of the group. They need stay valid only during this call.

        If the last arrays keep their addresses from run to run, a `block` of them makes `extremes` quicker.
        """
        place = self._place()
        if arrays and (receivers := place.audience.tensors):
            tensors = Tensors(place, group, arrays, block)
            try:
                deliver(receivers, tensors)
            finally:
                tensors.expire()

    def refuse(self, wants: int, error: Exception) -> None:
        """Say that the event types in `wants` cannot be given. Those who asked for any end with `error`."""
        self.wants &= ~wants
        for subscription in self.frame.run.routing.listeners(self.frame.publisher):
            if subscription in self.frame.run.weights and Audience([subscription]).wants & wants:
                subscription.fail(error)

    def resumer(self) -> Callable[[], AbstractContextManager[Place]]:
        """Return a function for worker threads. In `with function():` they publish as the caller would."""
        place = self._place()
        parent = place.innermost
        return lambda: place.nested(parent).entered()

    def finish(self, *, failed: bool = False) -> None:
        """End this engine's part in the run. Any thread may call it, and later calls do nothing."""
        self.frame.close(Status.ERROR if failed else 0)

    def __enter__(self) -> Self:
        self.frame.thread = self.frame.state.thread.id
        self._token = self.frame.state.place.set(self.frame)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            # A generator that is closed early has not failed.
            self.frame.close(0 if error_type in (None, GeneratorExit) else Status.ERROR)
        finally:
            self.frame.leave(self._token)

    def _place(self) -> Place:
        """Return the caller's own place if that is in this run, as on a worker, and otherwise the part."""
        place: Place | None = self.frame.state.place.get()
        return place if place and place.pending_owner is self.frame and not place.is_closed else self.frame
