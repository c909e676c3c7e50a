"""The event bus and its observers. Knows no model format, file format or engine."""

from instrument.core.bus import Bus
from instrument.core.events import Event, EventType, OperatorInfo, Status
from instrument.core.observer import Observer
from instrument.core.runs import Run
from instrument.core.subscription import Subscription
from instrument.errors import OptapError
from instrument.observers.buffered import BufferedProfiler
from instrument.observers.costs import ProfileObserver
from instrument.observers.flight import FlightRecorder
from instrument.observers.minmax import MinMaxRecorder
from instrument.observers.nonfinite import NonFiniteWatch
from instrument.observers.tracing import TracingObserver
from instrument.sampling.budget import Budget
from instrument.sampling.samplers import Elapsed, Every, Interval, Probability, Runs, Sampler
from instrument.scopes import (
    ScopedDelegateOperatorProfile,
    ScopedOperatorProfile,
    ScopedProfile,
    ScopedRuntimeInstrumentationProfile,
    add_runtime_instrumentation_event,
)

__all__ = [
    "Budget",
    "BufferedProfiler",
    "Bus",
    "Elapsed",
    "Event",
    "EventType",
    "Every",
    "FlightRecorder",
    "Interval",
    "MinMaxRecorder",
    "NonFiniteWatch",
    "Observer",
    "OperatorInfo",
    "OptapError",
    "Probability",
    "ProfileObserver",
    "Run",
    "Runs",
    "Sampler",
    "ScopedDelegateOperatorProfile",
    "ScopedOperatorProfile",
    "ScopedProfile",
    "ScopedRuntimeInstrumentationProfile",
    "Status",
    "Subscription",
    "TracingObserver",
    "add_runtime_instrumentation_event",
]
