"""The shortest way through the bus: one engine, one batch, and one observer that takes whole runs.

Nobody sees such a run's `Run` or `Spans`, so they are not made, which halves what a traced run costs. As soon
as a run needs more, it opens its `Run` after all and goes on as any other.
"""

from __future__ import annotations

import struct
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple

from instrument.annotations import current_context
from instrument.core.batches import WholeRun
from instrument.core.events import BusState, ModelInfo
from instrument.core.facts import Outset, facts_since, new_tuple
from instrument.core.places import Place
from instrument.core.probe import NO_STEPS, Probe, inside_invoke
from instrument.core.routing import Audience, Routing
from instrument.core.runs import OpenRun, Part
from instrument.core.subscription import Subscription


class Lane(NamedTuple):
    """What all the direct runs of one publisher share, for as long as the routing stays the same."""

    taker: Subscription
    routing: Routing
    audience: Audience
    publisher: object
    wants: int

    @classmethod
    def of(cls, routing: Routing, publisher: object) -> Lane | None:
        """Return the lane, if this publisher's only listener takes whole runs."""
        listeners = routing.listeners(publisher)
        if len(listeners) != 1 or not listeners[0].hooks.whole_run:
            return None
        audience = routing.audience(listeners, publisher)
        is_plain = audience.spans and not (audience.live_mask or audience.run_begins or audience.tensors)
        return cls(listeners[0], routing, audience, publisher, audience.wants) if is_plain else None


class DirectProbe(Probe):
    """Stands in for its own run in the subscription's books, until it has a real one."""

    def __init__(self, state: BusState, lane: Lane, model: ModelInfo | None, weight: float) -> None:
        self._taker, self._routing, self.audience, self.publisher, self.wants = lane
        self.state, self.model, self._weight = state, model, weight
        self.subgraph = self.wants_live = self._finisher = 0
        self.plan, self.cold, self.part, self._steps, self._times_ns = "", False, None, NO_STEPS, ()
        self.input_shapes = ()
        self._outset: Outset = state.thread.id, current_context(), thread_time_ns()
        self._start_ns = perf_counter_ns()

    def open_part(self, outer: Place | None, *, is_scope: bool = False, serves: bool = True) -> Part:
        self._open_run()
        return super().open_part(outer, is_scope=is_scope, serves=serves)

    def _finish(self, failed: bool) -> None:
        end_ns, state, taker = perf_counter_ns(), self.state, self._taker
        if self._finisher < 0 or state is not state.bus.state:  # it is done, or this is a forked child
            taker.leave_whole(self, None)
            return
        if not (self.part or failed or self._finisher):
            steps = self._steps.cache.get(self.subgraph) or inside_invoke(self._steps, self.subgraph)
            if not steps.types & ~taker.hooks.mask:
                try:
                    times = steps.pack_times(self._start_ns, end_ns, *self._times_ns, end_ns, end_ns)
                except struct.error:
                    pass
                else:
                    self._finisher, run, first_id = -1, state.runs, state.events
                    state.runs, state.events = run + 1, first_id + steps.size
                    kind = state.source, self.model, self.plan, self.cold, steps
                    thread, start_ns = state.thread.id, self._start_ns
                    facts = facts_since(self._outset, thread, start_ns, end_ns, self.input_shapes)
                    whole = kind, run, self._weight, first_id, thread, start_ns, times, facts
                    taker.leave_whole(self, new_tuple(WholeRun, whole))
                    return
        self._open_run()
        super()._finish(failed)

    def _open_run(self) -> None:
        if not hasattr(self, "run"):
            run = OpenRun(self._routing, (self._taker,), {self._taker: self._weight}, self.publisher)
            run.start_ns, self.innermost = self._start_ns, None
            self.run, run.id, self.state.runs = run, self.state.runs, self.state.runs + 1
        self._taker.transfer(self, self.run)
