"""The event bus and its observers. Knows no model format, file format or engine."""

from instrument.annotations import annotate
from instrument.bus import Bus
from instrument.core.batches import Spans, Step, Steps, TensorGroup, TensorInfo, Tensors, WholeRun
from instrument.core.events import (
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
    Run,
    Source,
    Status,
)
from instrument.core.facts import RequestFacts
from instrument.core.observer import Observer
from instrument.core.probe import Probe
from instrument.core.publisher import Publisher
from instrument.core.recorder import Layout, Recorder
from instrument.core.subscription import EndReason, LatencyRecord, Subscription
from instrument.errors import OptapError, UsageError, raise_if_interruption
from instrument.extremes import FloatBlock
from instrument.forking import call_after_fork
from instrument.observers.buffered import BufferedProfiler
from instrument.observers.costs import ProfileObserver
from instrument.observers.flight import FlightRecorder
from instrument.observers.minmax import MinMaxRecorder
from instrument.observers.nonfinite import NonFiniteWatch
from instrument.observers.range_watch.watch import RangeWatch
from instrument.observers.tracing import TracingObserver
from instrument.records import (
    CostKey,
    CostSink,
    EventSink,
    Extremes,
    InputSink,
    RangeSink,
    RunRecord,
    TensorKey,
)
from instrument.sampling.budget import Budget
from instrument.sampling.samplers import Every, Interval, Probability, Sampler
from instrument.sampling.stop_rules import Elapsed, Runs, StopRule
from instrument.scopes import (
    ScopedDelegateOperatorProfile,
    ScopedOperatorProfile,
    ScopedProfile,
    ScopedRuntimeInstrumentationProfile,
    add_runtime_instrumentation_event,
)
from instrument.telemetry import TelemetrySource

__all__ = [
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
    "WholeRun",
    "add_runtime_instrumentation_event",
    "annotate",
    "call_after_fork",
    "raise_if_interruption",
]
