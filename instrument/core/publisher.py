"""The one path of a call: everything that an engine, or an executor of your own, calls on a bus."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from time import perf_counter_ns, thread_time_ns
from typing import Any

from instrument.core.bus import BaseBus
from instrument.core.events import EventType, ModelInfo, Shapes, Status
from instrument.core.places import Place
from instrument.core.probe import Probe
from instrument.core.routing import NOBODY, Audience, Routing, deliver
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import raise_if_interruption

_log = logging.getLogger("optap")

_ERROR = int(Status.ERROR)

Setting = tuple[str, EventType, Any]
"""The tag, type and data of an event that describes an engine."""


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

    def input_shapes(self, inputs: Any) -> Shapes:
        """Return the shapes of a call's inputs. It is asked of every call, so it must be quick."""
        return ()

    def start(self, probe: Probe, inputs: Any) -> Any:
        """Get ready for a call that some observer takes, and return a token for `stop`.

        Set `probe.plan`, and switch the clock on if `probe.wants` times. `probe.input_shapes` is set already.
        """

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        """Switch the clock off, and publish through the probe, as a rule with `probe.tape`.

        `token` is None if `start` did not return. It must not finish the probe.
        """


class BasePublisher:
    """Opens the probes of an engine's calls, and those of a program's own `bus.run()` alike."""

    def __init__(self, bus: BaseBus, model: ModelInfo | None, identity: object) -> None:
        self.bus = bus
        self.model = model
        """The model that its events name. Set it when another model takes over."""
        self._identity = identity
        self._cached: tuple[Routing | None, tuple[Subscription, ...], Audience] = None, (), NOBODY
        """The routing at the last call, its listeners in that, and their audience if all take a run."""

    def open_probe(self, serves: bool = True, is_scope: bool = False) -> Probe:
        """Begin a call. It joins the run that the caller is in, or else begins one and asks the samplers.

        If nobody takes it, the probe's `weights` are empty.
        """
        bus, identity = self.bus, self._identity
        routing, listeners, audience = self._cached
        if routing is not bus.routing:
            routing = bus.routing
            listeners = routing.listeners(identity)
            audience = routing.audience(listeners, identity)
            self._cached = routing, listeners, audience
        state = bus.state
        probe = Probe(state, routing, listeners, self.model, identity)
        probe.serves, probe.is_scope = serves, is_scope
        try:
            if state.has_entered_runs and _join(probe, bus.current_place()):
                audience = probe.run.routing.audience(tuple(probe.weights), identity)
            else:
                is_taken_by_all = True
                for subscription in listeners:
                    is_taken_by_all &= subscription.offer(probe)
                if not probe.weights:
                    return probe
                if not is_taken_by_all:
                    audience = routing.audience(tuple(probe.weights), identity)
                probe.id, state.ids.run = state.ids.run, state.ids.run + 1
                if audience.run_begins:
                    deliver(audience.run_begins, probe)
                    probe.start_ns = perf_counter_ns()
            if probe.weights:
                probe.audience, probe.wants, probe.wants_live = audience, audience.wants, audience.live_mask
                probe.start_cpu_ns = thread_time_ns()
                if audience.needs_events or not serves:
                    probe.open()
        except BaseException:
            probe.close(_ERROR)
            raise
        return probe


def _join(probe: Probe, outer: Place) -> bool:
    """Put a probe in the run of the place around it. Return False if there is no run to join."""
    run: Probe | None = outer.run
    if run is None or not run.admits_or_expires() or run.ended:  # another thread may have ended it just now
        return False
    probe.first, probe.outer, probe.weights, run.open_calls[probe] = run, outer, run.weights, None
    probe.open_calls = {}
    run.publishers += probe.publishers
    return True


class Publisher(BasePublisher):
    """Speaks for one model on a bus. Any number of threads may use it.

    Give each call to `observe`, with a `Recorder`. Or do its steps yourself: call `admit`, and if that gives
    a probe, serve the request, publish what it `wants`, and finish it. If it gives None, serve the request
    plainly and call `unobserved`.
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
        self._count_inference = bus.counters.count_inference  # type: ignore[attr-defined]
        if part_of is None:
            bus.publishers[self] = None

    def observe(self, recorder: Recorder, inputs: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        """Return `function(*args)`, as one call of the model. It also counts the inference.

        `inputs` goes to the recorder. A fault of optap's never fails the call, and a signal's exception
        always reaches the caller. While `bus.idle`, an engine may count the inference and skip this.
        """
        probe = self.begin(recorder, inputs)
        try:
            result = function(*args)
            self.end(probe, result, None)
        except BaseException as error:
            self.end(probe, None, error)
            raise
        return result

    def begin(self, recorder: Recorder, inputs: Any) -> Probe | None:
        """Do the first half of `observe`. Give the result to `end`."""
        if recorder.is_off:
            return None
        probe = None
        try:
            self._count_inference()
            if self.bus.idle:
                return None
            probe = self.open_probe()
            probe.recorder, probe.input_shapes = recorder, recorder.input_shapes(inputs)
            if probe.weights:
                if probe.place or not recorder.is_sealed:
                    probe.__enter__()
                probe.is_recording = True
                probe.token = recorder.start(probe, inputs)
                if probe.place:
                    probe.set_plan(probe.plan, cold=probe.cold)
        except BaseException as fault:
            self._give_up(recorder, probe, fault, Status.CANCELLED)
            return None
        return probe

    def end(self, probe: Probe | None, result: Any, error: BaseException | None) -> None:
        """Do the second half of `observe`. A sealed recorder's call may end on another thread.

        A signal's exception may come before its first line, so call it again then, as `observe` does.
        """
        if probe is None:
            return
        recorder, status = probe.recorder, 0 if error is None else _ERROR
        try:
            if probe.is_recording:
                recorder.stop(probe, probe.token, result, error)
                probe.is_recording, probe.token = False, None
            probe.close(status)
        except BaseException as fault:
            self._give_up(recorder, probe, fault, status)

    def admit(self, *, serves: bool = True) -> Probe | None:
        """Join the run that the caller is in, or else ask the samplers. Return None if nobody takes it.

        Pass `serves=False` for work whose duration is no request's latency, such as a training step.
        """
        probe = self.open_probe(serves)
        if probe.weights:
            return probe
        probe.discard()
        return None

    def unobserved(self, duration_ns: int, *, failed: bool = False) -> None:
        """Report a request for which `admit` gave None, so that observers can compare it with theirs."""
        bus = self.bus
        probe = Probe(
            bus.state, bus.routing, bus.routing.listeners(self._identity), self.model, self._identity
        )
        if bus.current_place().run is not None:  # the samplers were asked about that run, and not this call
            probe.ended = True
        probe.entered_ns = probe.start_ns = probe.start_ns - duration_ns
        probe.close(_ERROR if failed else 0, probe.start_ns + duration_ns)

    def keep_run_open(self) -> Probe | None:
        """Keep the caller's run open for work that another thread will do. Return None outside a run.

        That thread works inside `with probe:`. If it never does, call `probe.finish()`.
        """
        outer = self.bus.current_place()
        if (run := outer.run) is None:
            return None
        probe = Probe(outer.state, run.routing, (), outer.model, self)
        probe.audience, probe.wants, probe.wants_live = outer.audience, outer.audience.wants, 0
        probe.plan, probe.cold, probe.row, probe.open_calls = outer.plan, outer.cold, (), {}
        if run.ended:
            return None
        probe.first, probe.outer, probe.weights, run.open_calls[probe] = run, outer, run.weights, None
        probe.open()
        return probe

    def announcing(self, to: Sequence[Subscription] | None = None) -> AbstractContextManager[Place]:
        """Events published in this `with` block are in no run, and reach listeners whatever they sample."""
        audience = Audience(self.bus.routing.listeners(self) if to is None else to)
        return Place(self.bus.state, audience, self.model).entered()

    def announce(self, settings: Sequence[Setting]) -> None:
        """Publish the engine's settings now, and again to each observer that attaches later."""
        self._settings = settings
        self._publish_settings(None)

    def prepare_for(self, subscription: Subscription) -> None:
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
        self.bus.publishers.pop(self, None)
        for subscription in self.bus.subscriptions:
            if subscription.publisher is self:
                subscription.detach(EndReason.CLOSED)
        self.bus.refresh()  # the old routing's caches hold this publisher

    def _give_up(self, recorder: Recorder, probe: Probe | None, fault: BaseException, status: int) -> None:
        """Let go of all that the call holds. Raise `fault` only if it is the application's business."""
        try:
            if self.bus.strict or not isinstance(fault, Exception):
                raise fault
            raise_if_interruption(fault)
        except BaseException:
            status = _ERROR
            raise
        finally:
            if probe:
                with suppress(Exception):
                    if probe.is_recording:
                        probe.is_recording = False
                        recorder.stop(probe, probe.token, None, fault)
                probe.token = None
                with suppress(Exception):
                    probe.close(status)
        if not recorder.is_off:
            recorder.is_off = True
            name = self.model.name if self.model else "a model"
            _log.warning("%s is no longer observed, after a fault in optap: %r", name, fault)

    def _publish_settings(self, to: Sequence[Subscription] | None) -> None:
        for tag, type, data in self._settings:
            place = Place(
                self.bus.state, Audience(self.bus.routing.listeners(self) if to is None else to), self.model
            )
            event = place.new_event(tag, type, 0, 0, None)
            event.data = data
            place.add(event)
