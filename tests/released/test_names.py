"""The names that commit a5cf341 released. This list never changes."""

import importlib

import pytest

RELEASED = {
    "instrument": """Budget BufferedProfiler Bus Elapsed Event EventType Every FlightRecorder Interval
        MinMaxRecorder NonFiniteWatch Observer OperatorInfo OptapError Probability ProfileObserver Run Runs
        Sampler ScopedDelegateOperatorProfile ScopedOperatorProfile ScopedProfile
        ScopedRuntimeInstrumentationProfile Status Subscription TracingObserver
        add_runtime_instrumentation_event""",
    "instrument.counters": """BackendProfilingContext BuiltinCounter Counter CounterClass CounterDirectory
        CounterRegistrar CounterService Interpolation""",
    "sinks": """ArrowSink ChromeTraceSink ExecTimeSink MinMaxSink ReplaySink Selection diff export
        read_counters read_event_batches read_events read_ranges report summarize""",
    "runtime": """Backend BackendRegistry Config FunctionSequence Kernel PrepareConfig RunConfig Session
        calibrate""",
    "runtime.quantization": """OnDeviceQuantization QuantizationError Report State quantize
        quantize_on_device verify""",
    "runtime.sample": "MODEL digits",
    "runtime.training": "Trainer",
}


@pytest.mark.parametrize("package", RELEASED)
def test_every_released_name_is_still_there(package):
    module = importlib.import_module(package)
    assert [n for n in RELEASED[package].split() if n not in module.__all__ or not hasattr(module, n)] == []
