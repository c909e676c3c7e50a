"""The event bus and its observers. Knows no model format, file format or engine."""

from instrument.budget import Budget
from instrument.bus import Bus
from instrument.errors import OptapError
from instrument.events import Event, EventType, OperatorInfo, Status
from instrument.observer import Observer
from instrument.observers.buffered import BufferedProfiler
from instrument.observers.flight import FlightRecorder
from instrument.observers.minmax import MinMaxRecorder
from instrument.observers.nonfinite import NonFiniteWatch
from instrument.observers.profile import ProfileObserver
from instrument.observers.tracing import TracingObserver
from instrument.runs import Run
from instrument.sampling import Elapsed, Every, Interval, Probability, Runs, Sampler
from instrument.scopes import (
    ScopedDelegateOperatorProfile,
    ScopedOperatorProfile,
    ScopedProfile,
    ScopedRuntimeInstrumentationProfile,
    add_runtime_instrumentation_event,
)
from instrument.subscription import Subscription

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
