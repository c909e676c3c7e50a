"""The event bus and its observers. Knows no model format, file format or engine."""

from instrument.annotations import annotate
from instrument.bus import Bus
from instrument.core.batches import Spans, Step, Steps, TensorGroup, TensorInfo, Tensors, own_times_ns
from instrument.core.events import (
    COSTLY_TYPES,
    LAUNCH_SUFFIX,
    RANGES_CATEGORY,
    RUN_TAG,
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
from instrument.core.observer import Observer
from instrument.core.probe import Probe, Recorder
from instrument.core.publisher import Publisher
from instrument.core.record import Layout, RunRecord
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import OptapError, UsageError, raise_if_interruption
from instrument.extremes import FloatBlock
from instrument.forking import call_after_fork
from instrument.histogram import rounded_ns
from instrument.observers.minmax import MinMaxRecorder
from instrument.observers.nonfinite import NonFiniteWatch
from instrument.observers.profilers import BufferedProfiler, ProfileObserver
from instrument.observers.range_watch.watch import RangeWatch
from instrument.observers.tracing import FlightRecorder, TracingObserver
from instrument.records import (
    CostKey,
    CostSink,
    EventSink,
    Extremes,
    InputSink,
    LatencyRecord,
    RangeSink,
    TensorKey,
)
from instrument.requests import Request, current_request, request
from instrument.sampling import Budget, Elapsed, Every, Interval, Probability, Runs, Sampler, StopRule
from instrument.scopes import (
    ScopedDelegateOperatorProfile,
    ScopedOperatorProfile,
    ScopedProfile,
    ScopedRuntimeInstrumentationProfile,
    add_runtime_instrumentation_event,
)

__all__ = [
    "COSTLY_TYPES",
    "LAUNCH_SUFFIX",
    "RANGES_CATEGORY",
    "RUN_TAG",
    "SUBGRAPH_TAG",
    "WAITING_COUNTER",
    "Budget",
    "BufferedProfiler",
    "Bus",
    "CostKey",
    "CostSink",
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
    "call_after_fork",
    "current_request",
    "own_times_ns",
    "raise_if_interruption",
    "request",
    "rounded_ns",
]
