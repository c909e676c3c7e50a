"""The event bus and its observers. Knows no model format, file format or engine."""

import importlib
from typing import TYPE_CHECKING

# A name is loaded on first use, from the first of these that has it. The first line needs no numpy, because
# a request may begin before the program has imported that.
_HOMES = (
    "errors", "forking", "annotations", "core.events", "pauses", "core.requests", "core.loads",
    "bus", "core.batches", "core.observer", "core.probe", "core.publisher", "core.record",
    "core.subscription", "extremes", "observers.minmax", "observers.nonfinite",
    "observers.profilers", "observers.range_watch", "observers.tracing", "records", "sampling",
    "scopes",
)  # fmt: skip

if TYPE_CHECKING:
    from instrument.annotations import annotate
    from instrument.bus import Bus
    from instrument.core.batches import (
        Culprit,
        Scan,
        Spans,
        Step,
        Steps,
        TensorGroup,
        TensorInfo,
        Tensors,
        own_times_ns,
    )
    from instrument.core.events import (
        COSTLY_TYPES,
        DECODE,
        LAUNCH_SUFFIX,
        ONLY_SCANS,
        PREFILL,
        RANGES_CATEGORY,
        RUN_TAG,
        SCANS,
        SUBGRAPH_TAG,
        WAITING_COUNTER,
        Event,
        EventType,
        ModelInfo,
        OperatorInfo,
        Reading,
        RequestFacts,
        Run,
        Source,
        Status,
        TelemetrySource,
    )
    from instrument.core.loads import Load, function_name, is_programs_file
    from instrument.core.observer import Observer
    from instrument.core.probe import Probe, Recorder
    from instrument.core.publisher import Publisher
    from instrument.core.record import Layout, RunRecord
    from instrument.core.requests import (
        Request,
        are_requests_followed,
        carried,
        current_request,
        follow_requests,
        request,
        requests_in_flight,
    )
    from instrument.core.subscription import EndReason, Subscription
    from instrument.errors import OptapError, UsageError, raise_if_interruption
    from instrument.extremes import FloatBlock
    from instrument.forking import call_after_fork
    from instrument.observers.minmax import MinMaxRecorder
    from instrument.observers.nonfinite import Blame, Contents, NonFiniteWatch
    from instrument.observers.profilers import BufferedProfiler, ProfileObserver
    from instrument.observers.range_watch import RangeWatch
    from instrument.observers.tracing import FlightRecorder, TracingObserver
    from instrument.pauses import paused_ns, pauses_between
    from instrument.records import (
        CostKey,
        CostSink,
        EventSink,
        Extremes,
        InputSink,
        LatencyRecord,
        RangeSink,
        TensorKey,
        rounded_ns,
    )
    from instrument.sampling import Budget, Elapsed, Every, Interval, Probability, Runs, Sampler, StopRule
    from instrument.scopes import (
        ScopedDelegateOperatorProfile,
        ScopedOperatorProfile,
        ScopedProfile,
        ScopedRuntimeInstrumentationProfile,
        add_runtime_instrumentation_event,
    )
else:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'instrument' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = [
    "COSTLY_TYPES",
    "DECODE",
    "LAUNCH_SUFFIX",
    "ONLY_SCANS",
    "PREFILL",
    "RANGES_CATEGORY",
    "RUN_TAG",
    "SCANS",
    "SUBGRAPH_TAG",
    "WAITING_COUNTER",
    "Blame",
    "Budget",
    "BufferedProfiler",
    "Bus",
    "Contents",
    "CostKey",
    "CostSink",
    "Culprit",
    "Elapsed",
    "EndReason",
    "Event",
    "EventSink",
    "EventType",
    "Every",
    "Extremes",
    "FlightRecorder",
    "FloatBlock",
    "InputSink",
    "Interval",
    "LatencyRecord",
    "Layout",
    "Load",
    "MinMaxRecorder",
    "ModelInfo",
    "NonFiniteWatch",
    "Observer",
    "OperatorInfo",
    "OptapError",
    "Probability",
    "Probe",
    "ProfileObserver",
    "Publisher",
    "RangeSink",
    "RangeWatch",
    "Reading",
    "Recorder",
    "Request",
    "RequestFacts",
    "Run",
    "RunRecord",
    "Runs",
    "Sampler",
    "Scan",
    "ScopedDelegateOperatorProfile",
    "ScopedOperatorProfile",
    "ScopedProfile",
    "ScopedRuntimeInstrumentationProfile",
    "Source",
    "Spans",
    "Status",
    "Step",
    "Steps",
    "StopRule",
    "Subscription",
    "TelemetrySource",
    "TensorGroup",
    "TensorInfo",
    "TensorKey",
    "Tensors",
    "TracingObserver",
    "UsageError",
    "add_runtime_instrumentation_event",
    "annotate",
    "are_requests_followed",
    "call_after_fork",
    "carried",
    "current_request",
    "follow_requests",
    "function_name",
    "is_programs_file",
    "own_times_ns",
    "paused_ns",
    "pauses_between",
    "raise_if_interruption",
    "request",
    "requests_in_flight",
    "rounded_ns",
]
