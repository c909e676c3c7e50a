"""The one record of a call, which every sink reads, and the layout that says how to read its times."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument.annotations import NO_CONTEXT, Context
from instrument.core.batches import Spans, Step, Steps
from instrument.core.events import (
    COSTLY_TYPES,
    OPERATOR_TYPES,
    RUN_TAG,
    RUN_TYPE,
    SUBGRAPH_TAG,
    BusState,
    Event,
    EventType,
    Frame,
    ModelInfo,
    RequestFacts,
    Run,
    Shapes,
    Source,
    Status,
    TelemetrySource,
)
from instrument.core.inspection import Inspection
from instrument.core.requests import Request
from instrument.errors import raise_if_interruption

_log = logging.getLogger("optap")

new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor runs Python

Picks = NDArray[np.intp]
"""For each step a row of two: the positions of its start and of its end among some times."""


class Layout:
    """Says how to read the tapes of all the runs that did the same steps. Keep it and reuse it.

    A tape is the bytes of native 64-bit integers. `read()` returns the steps, and the position on the tape of
    each step's start and end. It is called when somebody first needs them, which a sink does on its own
    thread, so it must not touch the engine. Two threads may call it at once. `types` is the mask of the event
    types that it may give, and `size` is about how many steps.
    """

    def __init__(self, read: Callable[[], tuple[Steps, Sequence[int]]], types: int, size: int) -> None:
        self.types, self.size, self._read = types, size, read
        self._found: dict[object, tuple[Steps, Picks]] = {}

    @staticmethod
    def in_order(steps: Steps) -> Layout:
        """Return the layout of a tape that has just each step's start and end, one step after another."""
        layout = Layout(lambda: (steps, range(2 * steps.size)), steps.types, steps.size)
        return steps.cache.setdefault(Layout, layout)  # type: ignore[no-any-return]

    def decode(self, tape: bytes) -> tuple[Steps, list[int]]:
        """Return the steps of a run, and each one's start and end."""
        steps, picks = self.read()
        return steps, np.frombuffer(tape, np.int64).take(picks).ravel().tolist()

    def inside_invoke(self, subgraph: int, status: int, mask: int) -> tuple[Steps, Picks]:
        """Return all of a call's steps whose types are in `mask`: `invoke`, the engine's, and its status.

        The picks are for the call's own start and end, followed by the tape.
        """
        if (found := self._found.get(key := (subgraph, status, mask))) is None:
            steps, picks = self.read()
            invoke = Step(RUN_TAG, 0, None, status, EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
            metric = TelemetrySource.INTERPRETER.metric(status)
            report = Step(SUBGRAPH_TAG, -1, None, subgraph, EventType.TELEMETRY_EVENT, 0, True, metric)
            whole = Steps([invoke, *(step._replace(parent=step.parent + 1) for step in steps), report])
            heard, positions = whole.filtered(mask)
            all_picks = np.concatenate([[(0, 1)], picks + 2, [(1, 1)]])
            found = self._found.setdefault(key, (heard, all_picks[positions]))
        return found

    def read(self) -> tuple[Steps, Picks]:
        """Return the steps, and where their times are on a tape. They are worked out only once."""
        if (found := self._found.get(None)) is None:
            try:
                steps, picks = self._read()
                found = steps, np.array(picks, np.intp).reshape(steps.size, 2)
            except Exception as error:
                raise_if_interruption(error)
                _log.warning("some runs have no operator times, after a fault in optap: %r", error)
                found = Steps(()), np.zeros((0, 2), np.intp)
            found = self._found.setdefault(None, found)
        return found


NO_LAYOUT = Layout.in_order(Steps(()))


class RunRecord(NamedTuple):
    """One call of a model, or one `bus.run()` block, with its events if the observer's sampler took it.

    The request's thread only gathers these fields; whoever reads the record decodes them. A record may also
    stand for no call and only carry `published` events, such as settings and counters, which are in no run.
    """

    # The order lets the request's thread join tuples that it already has.
    source: Source
    state: BusState | None = None
    model: ModelInfo | None = None
    plan: str = ""
    cold: bool = False
    subgraph: int = 0
    status: int = 0
    wants: int = 0
    """The mask of the event types that were produced in this call, for any observer."""
    is_scope: bool = False
    """Whether it is a program's `bus.run()` block, as opposed to an engine's call."""
    is_request: bool = False
    """Whether its duration is a request's latency, unlike that of a training step or an abandoned block."""
    parent: Event | None = None
    """The event that it lies in."""
    run: int | None = None
    """The id of its run, or None if it has no events or is in no run."""
    layout: Layout | None = None
    """How to read `tape`. It is None if the call's own events are in `published`, or if it has none."""
    tape: bytes = b""
    thread: int = 0
    """The operating system's id of the thread that began it, or 0 if the record stands for no call."""
    start_ns: int = 0
    duration_ns: int = 0
    input_shapes: Shapes = ()
    cpu_ns: int = 0
    gc_ns: int = 0
    context: Context = NO_CONTEXT
    inspection: Inspection | None = None
    """What a closer look at it found. About one call of a model in a second has that."""
    weight: float = 0.0
    """How many runs of the traffic this one stands for, or 0 if it has no events."""
    mask: int = 0
    """The event types that the observer hears, or 0 if its sampler did not take the call."""
    published: Sequence[Event | Spans | RunRecord] = ()
    """What was published one by one, and the records of the calls inside it, in the order that they ended."""
    caller_latency_ns: int = 0
    """How long the caller waited, with the observers' hooks."""
    is_outlier: bool = False
    """Whether it is singled out for being slow, cold or failed, and so stands for no other call."""

    @property
    def request(self) -> Request | None:
        """The application's request that it was made in."""
        request: Request | None = self.context[-1]
        return request

    def without_events(self) -> RunRecord:
        """Return only its row."""
        own = 0.0, self.mask, (), self.caller_latency_ns, self.is_outlier
        row: RunRecord = new_tuple(
            RunRecord, (*self[:_RUN_AT], None, None, b"", *self[_THREAD_AT:WEIGHT_AT], *own)
        )
        return row

    @property
    def facts(self) -> RequestFacts:
        """Its shapes, CPU time, pauses and context, as the `data` of its `invoke` event has them."""
        return RequestFacts(self.input_shapes, self.cpu_ns, self.gc_ns, *self.context[:-1])

    @property
    def is_slowed(self) -> bool:
        """Whether some observer's wish for operators or tensors made it slower."""
        return bool(self.wants & COSTLY_TYPES)

    @property
    def entries(self) -> list[Event | Spans]:
        """Its single events and batches, and those of the calls inside it, as they ended."""
        if self.layout:
            return [self.spans()]
        return [
            e for part in self.published for e in (part.entries if isinstance(part, RunRecord) else [part])
        ]

    @property
    def events(self) -> list[Event]:
        """The entries as single events, in the order that they ended."""
        events = []
        for entry in self.entries:
            if isinstance(entry, Spans):
                made = entry.events()
                events += [made[position] for position in entry.steps.end_order if position < len(made)]
            else:
                events.append(entry)
        return events

    @property
    def event_count(self) -> int:
        """About how many events it has. Reading this is always quick."""
        own = self.layout.size + 2 if self.layout else 0
        return own + sum(1 if type(e) is Event else _size_of(e) for e in self.published)

    def calls(self) -> Iterator[RunRecord]:
        """Yield this record, if it stands for a call, and then those of all the calls inside it."""
        if self.thread:
            yield self
        for entry in self.published:
            if isinstance(entry, RunRecord):
                yield from entry.calls()

    def timings(self) -> tuple[Steps, Sequence[int]]:
        """Return steps that include this call's own operators and kernels, with each one's start and end.

        If the call failed, the last steps may have no times.
        """
        if self.layout:
            steps, picks = self.layout.inside_invoke(self.subgraph, self.status, self.mask)
            ends_ns = self.start_ns, self.start_ns + self.duration_ns
            return steps, np.append(ends_ns, np.frombuffer(self.tape, np.int64))[picks].ravel().tolist()
        batches = [e for e in self.published if isinstance(e, Spans) and e.types & OPERATOR_TYPES]
        events = [e for e in self.published if isinstance(e, Event) and int(e.type) & OPERATOR_TYPES]
        if len(batches) == 1 and not events:
            return batches[0].steps, batches[0].times_ns
        return _as_one_batch(events + [event for batch in batches for event in batch.events()])

    def spans(self, frame: Frame | None = None) -> Spans:
        """Return the events that `layout` and `tape` stand for, with `invoke` first if that is heard."""
        is_heard = self.mask & RUN_TYPE
        failed, facts = [0] if is_heard and self.status else (), self.facts if is_heard else None
        return Spans(frame or _FinishedRun(self), self.parent, *self.timings(), failed, self.thread, facts)


_RUN_AT, _THREAD_AT, WEIGHT_AT = map(RunRecord._fields.index, ("run", "thread", "weight"))


class _FinishedRun(Run):
    """The frame of events that are made from a record."""

    def __init__(self, record: RunRecord) -> None:
        assert record.state is not None and record.run is not None
        self.state, self.model, self.plan, self.cold = record.state, record.model, record.plan, record.cold
        self.id, self.start_ns, self.duration_ns = record.run, record.start_ns, record.duration_ns
        self.status = Status.ERROR if record.status == Status.ERROR else Status.OK
        self.innermost, self.weights, self.ended, self.deferred = None, {}, True, ()

    @property
    def run(self) -> Run:
        return self


def _size_of(entry: Any) -> int:
    size: int = entry.event_count if isinstance(entry, RunRecord) else entry.size
    return size


def _as_one_batch(events: list[Event]) -> tuple[Steps, list[int]]:
    events.sort(key=lambda event: (event.start_ns, -event.duration_ns, event.id))
    positions: dict[int, int] = {}
    steps, times_ns = list[Step](), list[int]()
    for event in events:
        outer = event.parent
        while outer and outer.id not in positions:
            outer = outer.parent
        parent = positions[outer.id] if outer else -1
        positions[event.id] = len(steps)
        steps.append(Step(event.tag, event.metadata1, event.operator, event.metadata2, event.type, parent))
        times_ns += event.start_ns, event.start_ns + event.duration_ns
    return Steps(steps), times_ns
