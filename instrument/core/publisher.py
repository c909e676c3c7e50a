"""The Publisher interface: everything that an engine, or an executor of your own, calls on a bus."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from time import perf_counter_ns
from typing import Any, Self

from instrument.core.batches import LateSpans, Spans, Steps, TensorGroup, Tensors, Timings
from instrument.core.bus import BaseBus
from instrument.core.events import Event, EventType, ModelInfo, OperatorInfo, Status
from instrument.core.places import Place
from instrument.core.routing import Audience, Routing, deliver, deliver_spans
from instrument.core.runs import OpenRun, Part
from instrument.core.subscription import EndReason, Subscription
from instrument.extremes import FloatBlock

_NO_SKIPS = repeat(True, 0)

Setting = tuple[str, EventType, Any]
"""The tag, type and data of an event that describes an engine."""


class Entrance:
    """The one way into a run, for engines and for a program's own `bus.run()` alike."""

    is_scope = False
    """A program's own scope always gets a probe, because the engines inside it must find it and join."""

    def __init__(self, bus: BaseBus, model: ModelInfo | None, identity: object) -> None:
        self.bus = bus
        self.model = model
        """The model that its events name. Set it when another model takes over."""
        self._identity = identity
        # The routing at the last run, its listeners, and the runs that a lone listener has said to skip.
        self._last: tuple[Routing | None, tuple[Subscription, ...], Iterator[bool]] = None, (), _NO_SKIPS

    def admit(self, *, serves: bool = True) -> Probe | None:
        """Join the run that the caller is in, or else ask the samplers. Return None if nobody takes it.

        Pass `serves=False` for work whose duration is no request's latency, such as a training step.
        """
        bus, (routing, asked, skips) = self.bus, self._last
        outer = bus.state.place.get()
        if outer is None and routing is bus.routing and next(skips, False):
            return None
        outer = bus.outside if outer is None else bus.current_place()
        run: Any = outer.run
        is_joining = run is not None and run.admits_or_expires()
        if not is_joining:
            if routing is not bus.routing:
                routing = bus.routing
                asked = routing.listeners(self._identity)
            weights = {}
            for subscription in asked:
                if weight := subscription.offer():
                    weights[subscription] = weight
            self._last = (
                routing,
                asked,
                asked[0].skips if len(asked) == 1 and not self.is_scope else _NO_SKIPS,
            )
            if not (weights or self.is_scope):
                return None
            run = OpenRun()
            run.routing, run.asked, run.weights = routing, asked, weights
            run.open_parts, run.publishers, run.start_ns = set(), [], perf_counter_ns()
        run.publishers.append(self._identity)
        return self._open_part(run, outer, is_joining, serves) if run.weights or self.is_scope else None

    def _open_part(self, run: OpenRun, outer: Place, is_joining: bool, serves: bool) -> Probe | None:
        state, probe = self.bus.state, Probe()
        part = probe.frame = Part(state, outer.audience, run, self.model, outer)
        part.publisher, part.is_scope, part.serves = self._identity, self.is_scope, serves
        try:
            run.open_parts.add(part)
            if is_joining and run.ended:  # its last part closed on another thread just now
                return self.admit(serves=serves)
            if is_joining:
                part.parent = outer.innermost
            else:
                for subscription in tuple(run.weights):
                    if not subscription.enter(run):
                        subscription.give_back(run.weights.pop(subscription))
                run.id = next(state.run_ids) if run.weights else -1
            part.audience = audience = run.routing.audience(tuple(run.weights), self._identity)
            probe.wants, probe.wants_live, part.thread = audience.wants, audience.live_mask, state.thread.id
            if audience.run_begins and not is_joining:
                deliver(audience.run_begins, run)
            if audience.live_mask or self.is_scope:
                part.begin_invoke()
            part.start_ns = perf_counter_ns()
        except BaseException:
            probe.finish(failed=True)
            raise
        return probe


class Publisher(Entrance):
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
        super().__init__(bus, model, self)
        self._prepare = prepare
        self._settings: Sequence[Setting] = ()
        bus.greeters[self] = None

    def unobserved(self, duration_ns: int, *, failed: bool = False) -> None:
        """Report a request for which `admit` gave None, so that observers can compare it with theirs."""
        routing, listeners, _ = self._last
        for subscription in listeners if routing is self.bus.routing else self.bus.routing.listeners(self):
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
        probe = Probe()
        part = probe.frame = Part(outer.state, outer.audience, outer.run, outer.model, None)
        part.innermost, part.plan, part.cold = outer.innermost, outer.plan, outer.cold  # it has no `invoke`
        part.batch, part.serves = None, False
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


class Probe:
    """An engine's handle on one observed run. As a context manager it finishes on exit.

    Inside the `with` block, the program's own scopes and any other engines belong to this run.
    """

    wants = 0
    """The mask of event types that somebody hears. Producing any other is wasted work."""
    wants_live = 0
    """The mask of event types that somebody must hear of before they start. Use `begin` for those."""

    frame: Part
    """Where its events are published. Set its `model` or `subgraph` if those are not the usual ones."""

    def set_plan(self, name: str, *, cold: bool = False) -> None:
        """Name the way in which this run is executed. Statistics never mix runs of different plans."""
        self.frame.plan = name
        if not cold and self.frame.batch:
            return
        self._place().plan = name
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
        if self.frame.batch and not (self.frame.batch[0] or failed):
            self.frame.batch = steps, times_ns  # the part publishes it as it closes
            return
        place = self._place()
        if receivers := place.audience.spans:
            place.send(deliver_spans, receivers, Spans(place, place.innermost, steps, times_ns, failed))

    def spans_later(self, read: Callable[[], Timings], types: int, size: int) -> None:
        """Like `spans`, but `read()` gives the steps and times, and is called only when somebody needs them.

        If only sinks listen, that is on a writer thread. It must not raise, and may be called twice at once.
        `types` is the mask of the event types that it may give, and `size` is about how many.
        """
        place = self._place()
        if receivers := place.audience.spans:
            place.send(deliver_spans, receivers, LateSpans(place, place.innermost, read, types, size))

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
        try:
            self.frame.close(Status.ERROR if failed else 0)
        except BaseException:
            self.frame.close(Status.ERROR)  # a signal's exception may have cut the first attempt short
            raise

    def __enter__(self) -> Self:
        self.frame.thread = self.frame.state.thread.id
        self._token = self.frame.state.place.set(self.frame)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            # A generator that is closed early has not failed.
            self.finish(failed=error_type not in (None, GeneratorExit))
        finally:
            self.frame.leave(self._token)

    def _place(self) -> Place:
        """Return the caller's own place if that is in this run, as on a worker, and otherwise the part."""
        place: Place | None = self.frame.state.place.get()
        return place if place and place.pending_owner is self.frame and not place.is_closed else self.frame
