"""The Publisher interface: everything that an engine, or an executor of your own, calls on a bus."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import repeat
from time import perf_counter_ns
from typing import Any

from instrument.core.bus import BaseBus
from instrument.core.direct import DirectProbe, Lane
from instrument.core.events import EventType, ModelInfo, Status
from instrument.core.places import Place
from instrument.core.probe import Probe
from instrument.core.recorder import Recorder
from instrument.core.routing import Audience, Routing, deliver
from instrument.core.runs import OpenRun, Part
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import raise_if_interruption

_log = logging.getLogger("optap")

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
        self._lane: Lane | None = None

    def admit(self, *, serves: bool = True) -> Probe | None:
        """Join the run that the caller is in, or else ask the samplers. Return None if nobody takes it.

        Pass `serves=False` for work whose duration is no request's latency, such as a training step.
        """
        bus, (routing, asked, skips) = self.bus, self._last
        state = bus.state
        if state.place.get() is not None:
            outer = bus.current_place()
            if isinstance(outer.run, OpenRun) and outer.run.admits_or_expires():
                return self._join(outer, outer.run, serves)
        if routing is not bus.routing:
            routing = bus.routing
            asked = routing.listeners(self._identity)
            self._last = routing, asked, _NO_SKIPS
            self._lane = None if self.is_scope else Lane.of(routing, self._identity)
        elif next(skips, False):
            return None
        lane = self._lane
        if lane and serves and lane.routing is routing:
            taker = lane.taker
            weight = taker.offer()
            if taker.skips is not skips:
                self._last = routing, asked, taker.skips
            if not weight:
                return None
            direct = DirectProbe(state, lane, self.model, weight)
            try:
                if taker.enter(direct):
                    return direct
            except BaseException:
                taker.leave_whole(direct, None)
                raise
            taker.give_back(weight)
            return None
        weights = {}
        for subscription in asked:
            if weight := subscription.offer():
                weights[subscription] = weight
            if subscription.skips is not skips and len(asked) == 1:
                self._last = routing, asked, subscription.skips
        if not (weights or self.is_scope):
            return None
        run = OpenRun(routing, asked, weights, self._identity)
        try:
            for subscription in asked:
                if subscription in weights and not subscription.enter(run):
                    subscription.give_back(weights.pop(subscription))
            if weights:
                run.id, state.runs = state.runs, state.runs + 1
            audience = routing.audience(tuple(weights), self._identity)
            probe = Probe(state, run, audience, self.model, self._identity)
            if audience.run_begins:
                deliver(audience.run_begins, run)
                run.start_ns = perf_counter_ns()
            if audience.live_mask or self.is_scope or not serves:
                probe.open_part(None, is_scope=self.is_scope, serves=serves)
        except BaseException:
            run.status, run.ended = Status.ERROR, True
            run.end(perf_counter_ns(), bus.outside)
            raise
        return probe

    def _join(self, outer: Place, run: OpenRun, serves: bool) -> Probe | None:
        run.publishers.append(self._identity)
        if not (run.weights or self.is_scope):
            return None
        audience = run.routing.audience(tuple(run.weights), self._identity)
        probe = Probe(outer.state, run, audience, self.model, self._identity)
        try:
            probe.open_part(outer, is_scope=self.is_scope, serves=serves)
        except BaseException:
            probe.finish(failed=True)
            raise
        # Its last part may have closed on another thread just now.
        return self.admit(serves=serves) if run.ended else probe


class Publisher(Entrance):
    """Speaks for one engine on a bus. Any number of threads may use it.

    For each request, call `admit`. If that gives a probe, serve the request, publish what it `wants`, and
    finish it. If it gives None, serve the request plainly and call `unobserved`.
    """

    def __init__(
        self,
        bus: BaseBus,
        model: ModelInfo | None = None,
        *,
        prepare: Callable[[int, int], object] | None = None,
        part_of: Publisher | None = None,
    ) -> None:
        """`prepare(wants, wants_live)` is called at each attach; if it raises, that subscription ends.

        For a part of a model that is called alone, give `part_of`: its runs reach that one's listeners.
        """
        super().__init__(bus, model, part_of or self)
        self._prepare = prepare
        self._settings: Sequence[Setting] = ()
        if part_of is None:
            bus.greeters[self] = None

    def observe(self, recorder: Recorder, inputs: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        """Return `function(*args)`, as one call of the model. It also counts the inference.

        `inputs` goes to the recorder. A fault of optap's never fails the call, and a signal's exception
        always reaches the caller. While `bus.idle`, an engine may count the inference and skip this.
        """
        call = self.begin(recorder, inputs)
        try:
            result = function(*args)
        except BaseException as error:
            self.end(call, None, error)
            raise
        self.end(call, result, None)
        return result

    def begin(self, recorder: Recorder, inputs: Any) -> Any:
        """Do the first half of `observe`. Give the result, which is opaque, to `end` once."""
        if recorder.is_off:
            return None
        probe = token = None
        try:
            self.bus.counters.count_inference()  # type: ignore[attr-defined]
            if self.bus.idle:
                return None
            if probe := self.admit():
                probe.input_shapes = recorder.input_shapes(inputs)
                if probe.wants_live or not recorder.is_sealed:
                    probe.__enter__()
                token = recorder.start(probe, inputs)
            return recorder, probe, token, perf_counter_ns()
        except BaseException as error:
            self._give_up(recorder, probe, token, error)
            return None

    def end(self, call: Any, result: Any, error: BaseException | None) -> None:
        """Do the second half of `observe`. A sealed recorder's call may end on another thread."""
        if call is None:
            return
        recorder, probe, token, start_ns = call
        try:
            if probe is None:
                self.unobserved(perf_counter_ns() - start_ns, failed=error is not None)
                return
            if probe.part:
                probe.set_plan(probe.plan, cold=probe.cold)
            recorder.stop(probe, token, result, error)
            probe.finish(failed=error is not None)
        except BaseException as fault:
            self._give_up(recorder, probe, token, fault)

    def _give_up(self, recorder: Recorder, probe: Probe | None, token: Any, fault: BaseException) -> None:
        """Let go of all that the call holds. Raise `fault` only if it is the application's business."""
        if probe:
            with suppress(Exception):
                recorder.stop(probe, token, None, fault)
            with suppress(Exception):
                probe.finish(failed=True)
        if self.bus.strict or not isinstance(fault, Exception):
            raise fault
        raise_if_interruption(fault)
        if not recorder.is_off:
            recorder.is_off = True
            name = self.model.name if self.model else "a model"
            _log.warning("%s is no longer observed, after a fault in optap: %r", name, fault)

    def unobserved(self, duration_ns: int, *, failed: bool = False) -> None:
        """Report a request for which `admit` gave None, so that observers can compare it with theirs."""
        routing, listeners, _ = self._last
        for subscription in (
            listeners if routing is self.bus.routing else self.bus.routing.listeners(self._identity)
        ):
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
        probe = Probe(outer.state, outer.run, outer.audience, outer.model, self)
        part = probe.part = Part(outer.state, outer.audience, outer.run, outer.model, outer)
        part.innermost, part.plan, part.cold, part.serves = outer.innermost, outer.plan, outer.cold, False
        outer.run.open_parts[part] = None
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
