"""A tracer's records as calls of a model, for the sinks that show a run and not its every event."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument import (
    RUN_TAG,
    Event,
    EventType,
    ModelInfo,
    RequestFacts,
    RunRecord,
    Spans,
    Status,
    Step,
    Steps,
    WholeRun,
)

_OPERATOR, _KERNEL = EventType.OPERATOR_INVOKE_EVENT, EventType.DELEGATE_OPERATOR_INVOKE_EVENT
_TIMED = int(_OPERATOR | _KERNEL)
_NO_STEPS = Steps(())


class Call(NamedTuple):
    """One `invoke` event: a call of an engine, or a program's `bus.run()` around some."""

    model: ModelInfo | None
    plan: str
    is_cold: bool
    start_ns: int
    end_ns: int
    facts: RequestFacts
    steps: Steps
    """Its operators or kernels are among these."""
    times_ns: Sequence[int]
    """Each step's start and end. If the call failed, the last steps may have none."""
    status: int = 0
    is_request: bool = True
    """False for work whose time is no request's latency, such as a training step."""
    id: int = 0
    outer_id: int | None = None
    """The `id` of the call in the same run that this one lies in."""


class Operators(NamedTuple):
    """The operators among some steps or, if there are none, the kernels. Each list has an item for each."""

    positions: list[int]
    outer: list[int]
    """The place in these lists of the operator that it lies in, or -1."""
    types: list[str]
    names: list[str]
    layers: list[tuple[str, ...]]
    """Its layers from the outermost, less those that hold the whole model."""


def calls_of(record: RunRecord | WholeRun) -> list[Call]:
    """Return the calls of a run, each before those inside it."""
    if isinstance(record, WholeRun):
        _, model, plan, is_cold, steps = record.kind
        times_ns = array("q", record.times)
        return [Call(model, plan, is_cold, times_ns[0], times_ns[1], record.facts, steps, times_ns)]
    invokes: list[Event] = []
    timed: dict[int | None, list[Event | Spans]] = defaultdict(list)
    for entry in record.entries:
        if isinstance(entry, Event) and _is_invoke(entry):
            invokes.append(entry)
        elif isinstance(entry, Spans) and entry.steps and _is_invoke(entry.steps[0]):
            invokes.append(_first_event(entry))
            timed[invokes[-1].id].append(entry)
        elif _TIMED & (entry.types if isinstance(entry, Spans) else int(entry.type)):
            timed[_invoke_around(entry)].append(entry)
    invokes.sort(key=lambda invoke: (invoke.start_ns, invoke.id))
    return [_call(invoke, timed[invoke.id]) for invoke in invokes]


def operators_of(steps: Steps) -> Operators:
    if Operators not in steps.cache:
        wanted = _OPERATOR if steps.types & _OPERATOR else _KERNEL
        kept, positions = steps.filtered(int(wanted))
        layers = [step.operator.layer if step.operator else () for step in kept]
        shared = _shared_depth([layer for layer in layers if layer])
        steps.cache[Operators] = Operators(
            positions,
            [step.parent for step in kept],
            [step.tag for step in kept],
            [step.operator.name if step.operator else "" for step in kept],
            [layer[shared:] for layer in layers],
        )
    operators: Operators = steps.cache[Operators]
    return operators


def _shared_depth(paths: list[tuple[str, ...]]) -> int:
    """Count the outer layers that all the paths lie in. If they are all alike, the innermost is spared."""
    depth = 0
    while len({path[depth] for path in paths if len(path) > depth}) == 1 and any(
        len(path) > depth + 1 for path in paths
    ):
        depth += 1
    return depth


def _is_invoke(event: Event | Step) -> bool:
    return event.tag == RUN_TAG and event.type == EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


def _first_event(spans: Spans) -> Event:
    """This is `spans.events()[0]`, without the cost of the others."""
    step = spans.steps[0]
    event = Event.at(spans.frame, spans.first_id, step.tag, step.type, spans.thread)
    event.start_ns, event.duration_ns = spans.times_ns[0], spans.times_ns[1] - spans.times_ns[0]
    event.parent, event.data = spans.parent, spans.facts
    event.status = Status.ERROR if 0 in spans.failed else Status.OK
    return event


def _invoke_around(entry: Event | Spans) -> int | None:
    outer = entry.parent
    while outer and not _is_invoke(outer):
        outer = outer.parent
    return outer.id if outer else None


def _call(invoke: Event, timed: list[Event | Spans]) -> Call:
    if len(timed) == 1 and isinstance(timed[0], Spans):
        steps, times_ns = timed[0].steps, timed[0].times_ns
    else:
        steps, times_ns = _as_one_batch(timed) if timed else (_NO_STEPS, ())
    start_ns, end_ns = invoke.start_ns, invoke.start_ns + invoke.duration_ns
    facts = invoke.data if isinstance(invoke.data, RequestFacts) else RequestFacts()
    described = invoke.model, invoke.plan, invoke.cold, start_ns, end_ns, facts
    is_request = getattr(invoke.frame, "serves", True)
    return Call(*described, steps, times_ns, invoke.status, is_request, invoke.id, _invoke_around(invoke))


def _as_one_batch(entries: list[Event | Spans]) -> tuple[Steps, list[int]]:
    events = [e for entry in entries for e in (entry.events() if isinstance(entry, Spans) else [entry])]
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
