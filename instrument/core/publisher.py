"""The one path of a call: everything that an engine, or an executor of your own, calls on a bus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from time import perf_counter_ns, thread_time_ns
from typing import Any

from instrument.annotations import CURRENT_BLOCK, current_context
from instrument.core.bus import BaseBus
from instrument.core.events import EventType, ModelInfo, Status
from instrument.core.inspection import FIRST_GAP_NS, LONGEST_GAP_NS, Inspection
from instrument.core.loads import Load
from instrument.core.places import Place
from instrument.core.probe import Probe, Recorder, give_up
from instrument.core.record import RunRecord, new_tuple
from instrument.core.routing import Audience, Listeners, deliver
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import raise_if_interruption
from instrument.pauses import PAUSES, paused_ns

_ERROR = int(Status.ERROR)
_LONG_CALL_NS = 2_000_000  # two system calls for the CPU clock, on cold caches, add under 1% to such a call

Setting = tuple[str, EventType, Any]
"""The tag, type and data of an event that describes an engine."""


class BasePublisher:
    """Opens the probes of an engine's calls, and those of a program's own `bus.run()` alike."""

    def __init__(self, bus: BaseBus, model: ModelInfo | None, identity: object) -> None:
        self.bus, self._identity = bus, identity
        self.model = model

    @property
    def model(self) -> ModelInfo | None:
        """The model that its events name. Set it when another model takes over."""
        return self._model

    @model.setter
    def model(self, model: ModelInfo | None) -> None:
        self._model = model
        self._find_listeners()

    def _find_listeners(self) -> Listeners:
        listeners = self._listeners = Listeners(self.bus.routing, self.bus.state, self._identity, self._model)
        # Another thread may have set the model meanwhile.
        return listeners if listeners.model is self._model else self._find_listeners()

    def open_probe(
        self, start_ns: int, *, is_needed: bool = False, serves: bool = True, is_scope: bool = False
    ) -> Probe | None:
        """Begin a call. It joins the run that the caller is in, or else begins one and asks the samplers.

        If nobody takes it, its `weights` are empty, or there is no probe unless one `is_needed`.
        """
        bus, listeners = self.bus, self._listeners
        if listeners.routing is not bus.routing:
            listeners = self._find_listeners()
        probe = Probe(listeners, start_ns) if is_needed else None
        try:
            outer = listeners.state.has_entered_runs and listeners.state.place.get() and bus.current_place()
            if outer and outer.run and outer.run.admits_or_expires():
                probe = probe or Probe(listeners, start_ns)
                if probe.join(outer):
                    probe.run.joined += (self._identity,)
            if not (probe and probe.first):
                is_taken_by_all = True
                for subscription in listeners.subscriptions:
                    if subscription.skips:
                        subscription.skips -= 1  # nothing is called since the test, so no thread came between
                        is_taken_by_all = False
                    elif not subscription.offer(probe := probe or Probe(listeners, start_ns)):
                        is_taken_by_all = False
                if probe is None:
                    return None
                if not is_taken_by_all:
                    probe.is_taken_by_all = False
            if is_needed:
                probe.serves, probe.is_scope = serves, is_scope
            if probe.weights:
                audience = listeners.everyone
                if not probe.is_taken_by_all:
                    audience = probe.run.listeners.routing.audience(tuple(probe.weights), self._identity)
                probe.audience, probe.wants = audience, audience.wants
                if not probe.first:
                    ids = listeners.state.ids
                    probe.id, ids.run = ids.run, ids.run + 1
                    if audience.run_begins:
                        deliver(audience.run_begins, probe)
                        probe.start_ns = perf_counter_ns()
                if audience.needs_events or not serves:
                    probe.wants_live = audience.live_mask
                    probe.open()
            probe.start_cpu_ns = thread_time_ns()
        except BaseException:
            if probe:
                probe.close(_ERROR)
            raise
        return probe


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
        self._has_long_calls = True
        self._inspect_at_ns, self._inspection_gap_ns = 0, FIRST_GAP_NS
        self._count_inference = bus.counters.count_inference  # type: ignore[attr-defined]
        if part_of is None:
            bus.publishers[self] = None

    def observe(self, recorder: Recorder, inputs: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        """Return `function(*args)`, as one call of the model. It also counts the inference.

        `inputs` goes to the recorder. A fault of optap's never fails the call, and a signal's exception
        always reaches the caller. While `bus.idle`, an engine may count the inference and skip this.
        """
        call = self.begin(recorder, inputs)
        try:
            result = function(*args)
            self.end(call, result, None)
        except BaseException as error:
            self.end(call, None, error)
            raise
        return result

    def begin(self, recorder: Recorder, inputs: Any, inspected: Any = None) -> Any:
        """Do the first half of `observe`, and give the result to `end`.

        That result is a `Probe` if some observer takes the call, and opaque otherwise.
        `inspected` goes to the recorder's `inspect`, if `inputs` will not do for that.
        """
        probe = None
        try:
            start_ns = perf_counter_ns()
            self._count_inference()
            if is_cold := recorder.is_cold:
                recorder.is_cold = False
            if self.bus.idle or recorder.is_off:
                return None
            inspection = None
            if start_ns >= self._inspect_at_ns:
                inspection = self._inspect(recorder, inspected or inputs, start_ns)
            if is_cold or inspection:
                if probe := self.open_probe(start_ns, is_needed=True):
                    probe.inspection = inspection
            else:
                probe = self.open_probe(start_ns)
            shapes = recorder.input_shapes(inputs)
            if probe is None:
                cpu_ns, listeners = thread_time_ns() if self._has_long_calls else 0, self._listeners
                context = CURRENT_BLOCK.get()[2] or current_context()
                return [recorder, listeners, listeners.state.thread.id, shapes, context, cpu_ns, start_ns]
            probe.input_shapes, probe.cold = shapes, is_cold
            if not probe.weights:
                if recorder.has_phases and probe.context[5]:
                    probe.plan = probe.context[5].phase
                return recorder, probe
            if probe.place or not recorder.is_sealed:
                probe.__enter__()
            probe.recorder = recorder
            probe.token = recorder.start(probe, inputs)
            if probe.place:
                probe.set_plan(probe.plan, cold=probe.cold)
        except BaseException as fault:
            self._abandon(recorder, probe, fault, Status.CANCELLED)
            return None
        return probe

    def end(self, call: Any, result: Any, error: BaseException | None) -> None:
        """Do the second half of `observe`. A sealed recorder's call may end on another thread.

        A signal's exception may come before its first line, so call it again then, as `observe` does.
        """
        recorder = probe = None
        try:
            if type(call) is Probe:
                probe, recorder = call, call.recorder
                if recorder and recorder.has_stop:
                    recorder.stop(probe, probe.token, result, error)
                    probe.recorder = probe.token = None
                probe.close(0 if error is None else _ERROR)
            elif type(call) is tuple:
                recorder, probe = call
                probe.close(0 if error is None else _ERROR)
            elif call:  # every sampler skipped it, which is the most common case and so needs no probe
                end_ns = perf_counter_ns()
                recorder, listeners, thread, shapes, context, cpu_ns, start_ns = call
                del call[:]
                duration_ns = end_ns - start_ns
                self._has_long_calls = duration_ns > _LONG_CALL_NS
                if cpu_ns:
                    is_same_thread = thread == listeners.state.thread.id
                    cpu_ns = min(thread_time_ns() - cpu_ns, duration_ns) if is_same_thread else 0
                gc_ns = paused_ns(start_ns, end_ns, cpu_ns) if PAUSES[-1][0] > start_ns else 0
                if request := context[5]:
                    request.add_call(start_ns, end_ns)
                own = (
                    thread, start_ns, duration_ns, shapes, cpu_ns, gc_ns, context, None,
                    0.0, 0, (), perf_counter_ns() - start_ns, False,
                )  # fmt: skip
                record = new_tuple(RunRecord, listeners.unsampled_fields + own)
                if request and request.phase and recorder.has_phases:
                    record = record._replace(plan=request.phase)
                if error is not None:
                    record = record._replace(status=_ERROR)
                for subscription, hook in listeners.records:
                    if subscription.reason is None:
                        try:
                            hook(record)
                        except Exception as failure:
                            subscription.fail(failure)
        except BaseException as fault:
            self._abandon(recorder or Recorder(), probe, fault, 0 if error is None else _ERROR)

    def admit(self, *, serves: bool = True) -> Probe | None:
        """Join the run that the caller is in, or else ask the samplers. Return None if nobody takes it.

        Pass `serves=False` for work whose duration is no request's latency, such as a training step.
        """
        probe = self.open_probe(perf_counter_ns(), is_needed=not serves, serves=serves)
        if probe is None or probe.weights:
            return probe
        probe.discard()
        return None

    def unobserved(self, duration_ns: int, *, failed: bool = False) -> None:
        """Report a request for which `admit` gave None, so that observers can compare it with theirs."""
        end_ns, is_current = perf_counter_ns(), self._listeners.routing is self.bus.routing
        probe = Probe(self._listeners if is_current else self._find_listeners(), end_ns - duration_ns)
        probe.is_taken_by_all = False
        probe.join(self.bus.current_place())
        probe.close(_ERROR if failed else 0, end_ns)

    def ask_for_detail(self) -> None:
        """Have the observers that keep to a budget take the next call too, because it is of a rare kind."""
        for subscription in self.bus.routing.listeners(self._identity):
            subscription.take_one_more()

    def report_load(self, step: str, start_ns: int, end_ns: int) -> None:
        """Tell the observers of a step in loading its model, which the calling thread has just done."""
        if (model := self.model) and not self.bus.idle:
            load = Load.of_now(model.name, model.properties.get("path", ""), step, start_ns, end_ns)
            load._replace(source=self.bus.state.source, model=model.index).report()

    def keep_run_open(self) -> Probe | None:
        """Keep the caller's run open for work that another thread will do. Return None outside a run.

        That thread works inside `with probe:`. If it never does, call `probe.finish()`.
        """
        outer, probe = self.bus.current_place(), Probe(self._find_listeners(), perf_counter_ns())
        probe.audience, probe.wants, probe.row = outer.audience, outer.audience.wants, ()
        probe.model, probe.plan, probe.cold = outer.model, outer.plan, outer.cold
        if not probe.join(outer):
            return None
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
        self._find_listeners()  # and its own hold the subscriptions

    def _inspect(self, recorder: Recorder, inputs: Any, start_ns: int) -> Inspection | None:
        """Look closely at a call, and set the time for the next look."""
        try:
            if (facts := recorder.inspect(inputs)) is None:
                return None
        except Exception as error:  # the call itself tells the application of inputs that are wrong
            raise_if_interruption(error)
            facts = {}
        self._inspect_at_ns = start_ns + self._inspection_gap_ns
        self._inspection_gap_ns = min(2 * self._inspection_gap_ns, LONGEST_GAP_NS)
        return Inspection(facts)

    def _abandon(self, recorder: Recorder, probe: Probe | None, fault: BaseException, status: int) -> None:
        """Let go of all that the call holds. Raise `fault` only if it is the application's business."""
        try:
            give_up(recorder, fault, self.bus, self.model)
        except BaseException:
            status = _ERROR
            raise
        finally:
            if probe:
                started, token, probe.recorder, probe.token = probe.recorder, probe.token, None, None
                with suppress(Exception):
                    if started:
                        started.stop(probe, token, None, fault)
                with suppress(Exception):
                    probe.close(status)

    def _publish_settings(self, to: Sequence[Subscription] | None) -> None:
        with self.announcing(to) as place:
            for tag, type, data in self._settings:
                place.publish(tag, type, data=data)
