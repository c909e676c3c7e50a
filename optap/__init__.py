"""Tap a neural network while it serves.

This package has the names of `instrument`, `sinks` and `runtime` that the manual explains. Each is loaded on
first use, so `import optap` itself loads no engine, no pyarrow and no numpy.
"""

import importlib
from typing import TYPE_CHECKING

_PACKAGES = "instrument", "sinks", "runtime"  # the lightest first, so that a name loads only what it needs

__all__ = [
    "AccuracyError", "Adoption", "Advice", "ArrowSink", "Backend", "BackendDescription", "BackendRegistry",
    "Budget", "BufferedProfiler", "Bus", "ChromeTraceSink", "Comparison", "Config", "Diff",
    "DynamicTensorContext", "Elapsed", "EndReason", "Engine", "EngineRegistry", "Event", "EventSink",
    "EventType", "Every", "ExecTimeSink", "FlightRecorder", "FormatError", "Function", "FunctionSequence",
    "InferenceError", "InputError", "InputFiles", "Interval", "Kernel", "LatencyRecord", "Load", "LogView",
    "MinMaxRecorder", "MinMaxSink", "ModelDescription", "ModelError", "ModelFile", "ModelInfo",
    "NonFiniteWatch", "Observer", "OpenTelemetrySink", "OperatorDescription", "OperatorInfo", "OptapError",
    "OutputExistsError", "Plan", "PlanError", "PrepareConfig", "Probability", "Probe", "Profile",
    "ProfileObserver", "PrometheusSink", "Publisher", "RangeSink", "RangeWatch", "Recorder", "Recording",
    "Region", "ReplaySink", "Request", "RequestFacts", "Run", "RunConfig", "RunRecord", "Runs", "Sampler",
    "ScopedDelegateOperatorProfile", "ScopedOperatorProfile", "ScopedProfile",
    "ScopedRuntimeInstrumentationProfile", "Selection", "Session", "SessionClosedError", "Setup", "Signature",
    "Spans", "Status", "Step", "Steps", "StopRule", "Subscription", "Summary", "Tap", "TelemetrySource",
    "TensorGroup", "TensorInfo", "TensorSpec", "Tensors", "TracingObserver", "Tuning", "UsageError",
    "WholeModel", "add_runtime_instrumentation_event", "annotate", "calibrate", "call_after_fork", "compare",
    "diff", "export", "export_onnx", "listen", "profile", "quantize", "read_calls", "read_counters",
    "read_event_batches", "read_events", "read_loads", "read_ranges", "read_requests", "read_samples",
    "report", "request", "summarize", "tap", "tune", "verify",
]  # fmt: skip

if TYPE_CHECKING:
    # isort: off
    from instrument import (
        Budget, BufferedProfiler, Bus, Elapsed, EndReason, Event, EventSink, EventType, Every,
        FlightRecorder, Interval, LatencyRecord, Load, MinMaxRecorder, ModelInfo, NonFiniteWatch, Observer,
        OperatorInfo, OptapError, Probability, Probe, ProfileObserver, Publisher, RangeSink, RangeWatch,
        Recorder, Request, RequestFacts, Run, RunRecord, Runs, Sampler, ScopedDelegateOperatorProfile,
        ScopedOperatorProfile, ScopedProfile, ScopedRuntimeInstrumentationProfile, Spans, Status, Step,
        Steps, StopRule, Subscription, TelemetrySource, TensorGroup, TensorInfo, Tensors, TracingObserver,
        UsageError, add_runtime_instrumentation_event, annotate, call_after_fork, request,
    )  # fmt: skip
    from optap.profiling import Profile, profile
    from runtime import (
        Adoption, Backend, BackendDescription, BackendRegistry, Comparison, Config, DynamicTensorContext,
        Engine, EngineRegistry, Function, FunctionSequence, InferenceError, InputError, Kernel,
        ModelDescription, ModelError, ModelFile, OperatorDescription, Plan, PlanError, PrepareConfig,
        Region, RunConfig, Session, SessionClosedError, Setup, Signature, Tap, TensorSpec, WholeModel,
        AccuracyError, Tuning, calibrate, compare, export_onnx, quantize, tap, tune, verify,
        InputFiles, read_samples,
    )  # fmt: skip
    from sinks import (
        Advice, ArrowSink, ChromeTraceSink, Diff, ExecTimeSink, FormatError, LogView, MinMaxSink,
        OpenTelemetrySink, OutputExistsError, PrometheusSink, Recording, ReplaySink, Selection, Summary, diff,
        export, read_calls, read_counters, read_event_batches, read_events, read_loads, read_ranges,
        read_requests, report, summarize,
    )  # fmt: skip

    __version__: str
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _installed_version()
        if name in ("Profile", "profile"):
            return getattr(importlib.import_module("optap.profiling"), name)
        for package in map(importlib.import_module, _PACKAGES if name in __all__ else ()):
            if name in package.__all__:
                return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'optap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def listen() -> None:
    """Let `optap ps`, `optap record` and `optap top` reach this process, and the children that it forks.

    Every model that exists or is made later is tapped, and idles until it is asked. Only the same user can
    connect. It is safe to repeat, and a socket that cannot be made is a warning on the "optap" logger.
    """
    importlib.import_module("optap.live.control").listen()
    with importlib.import_module("optap.live.safeguards").forks_held_back():
        importlib.import_module("optap.live.agent").agent()
        importlib.import_module("optap.live.boot").load_with_the_program()


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("optap")
    except metadata.PackageNotFoundError:
        return "(not installed, so its version is unknown)"
