"""The shortest way through the bus: one engine, one batch, and one observer that takes whole runs.

Nobody sees such a run's `Run` or `Spans`, so they are not made, which halves what a traced run costs. As soon
as a run needs more, it opens its `Run` after all and goes on as any other.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple

from instrument.annotations import current_context
from instrument.core.batches import Steps, WholeRun
from instrument.core.events import RUN_TYPE, BusState, ModelInfo
from instrument.core.facts import Outset, new_tuple
from instrument.core.places import Place
from instrument.core.probe import NO_STEPS, Probe, inside_invoke
from instrument.core.routing import Audience, Routing
from instrument.core.runs import OpenRun, Part
from instrument.core.subscription import Subscription
from instrument.pauses import PAUSES, paused_ns

_BYTES_PER_STEP = struct.calcsize("2q")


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
        thread, context, cpu_ns = self._outset
        if thread == state.thread.id and not (self.part or failed or self._finisher):
            cpu_ns, start_ns, key = (
                thread_time_ns() - cpu_ns,
                self._start_ns,
                (self.subgraph, taker.hooks.mask),
            )
            try:
                steps, pack_times, heard = self._steps.cache.get(key) or _as_heard(self._steps, *key)
                times = pack_times(start_ns, end_ns, *self._times_ns, end_ns, end_ns)[heard]
            except struct.error:
                pass
            else:
                self._finisher, run, first_id = -1, state.runs, state.events
                state.runs, state.events = run + 1, first_id + steps.size
                if cpu_ns > end_ns - start_ns:  # as in `facts_since`, whose call would cost too much here
                    cpu_ns = end_ns - start_ns
                gc_ns = paused_ns(start_ns, end_ns, cpu_ns) if PAUSES[-1][0] > start_ns else 0
                whole = (
                    (state.source, self.model, self.plan, self.cold, steps), run, self._weight, first_id,
                    thread, start_ns, times, self.input_shapes, cpu_ns, gc_ns, context,
                )  # fmt: skip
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


def _as_heard(steps: Steps, subgraph: int, mask: int) -> tuple[Steps, Callable[..., bytes], slice]:
    """Return the steps of the whole run that are in `mask`, what packs all the times, and which are theirs.

    Only the status, which is the last step, may be left out. Otherwise the times are refused.
    """
    whole = steps.cache.get(subgraph) or inside_invoke(steps, subgraph)
    heard = whole.filtered(mask)[0] if whole.types & ~mask else whole
    pack_times = _refuse_times if (steps.types | RUN_TYPE) & ~mask else whole.pack_times
    found = steps.cache[subgraph, mask] = heard, pack_times, slice(heard.size * _BYTES_PER_STEP)
    return found


def _refuse_times(*times_ns: int) -> bytes:
    raise struct.error
