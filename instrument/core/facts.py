"""What is recorded about each observed request, so that a slow one can be explained."""

from __future__ import annotations

from collections.abc import Mapping
from time import thread_time_ns
from typing import Any, NamedTuple

from instrument.annotations import NO_CONTEXT, Context, Value
from instrument.pauses import PAUSES, paused_ns

Shapes = tuple[tuple[int, ...], ...]

Outset = tuple[int, Context, int]
"""How a request began: on which thread, in which context, and at what reading of that thread's CPU clock."""

new_tuple: Any = tuple.__new__  # a NamedTuple's own constructor runs Python


class RequestFacts(NamedTuple):
    """The `data` of a run's `invoke` event, once that has ended."""

    input_shapes: Shapes = ()
    cpu_ns: int = 0
    """The CPU time of the thread that served it. It is 0, for unknown, if it ended on another thread."""
    gc_ns: int = 0
    """How long Python's garbage collector held it up, from whichever thread."""
    attributes: Mapping[str, Value] = NO_CONTEXT[0]
    """Those of the `annotate` blocks around it."""
    trace_id: str = ""
    """This and `span_id` name the OpenTelemetry span that was current at its start, in hexadecimal."""
    span_id: str = ""
    trace_flags: int = 0
    trace_state: str = ""
    """That span's `tracestate` header. It is passed on to spans, and kept out of logs."""


def facts_since(outset: Outset, thread: int, start_ns: int, end_ns: int, shapes: Shapes) -> RequestFacts:
    """Return the facts of a request that has just ended on `thread`, the calling one."""
    first_thread, context, start_cpu_ns = outset
    cpu_ns = thread_time_ns() - start_cpu_ns if thread == first_thread else 0
    if cpu_ns > end_ns - start_ns:  # the CPU clock is read just outside the run, so as not to lengthen it
        cpu_ns = end_ns - start_ns
    gc_ns = paused_ns(start_ns, end_ns, cpu_ns) if PAUSES[-1][0] > start_ns else 0
    facts: RequestFacts = new_tuple(RequestFacts, (shapes, cpu_ns, gc_ns) + context)  # noqa: RUF005
    return facts
