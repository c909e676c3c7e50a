"""Backend counters, after Arm NN's: a directory, the mapping of ids, and periodic capture."""

from instrument.counters.directory import Counter, CounterClass, CounterDirectory, Interpolation
from instrument.counters.service import (
    BackendProfilingContext,
    BuiltinCounter,
    CounterRegistrar,
    CounterService,
    Report,
)

__all__ = [
    "BackendProfilingContext",
    "BuiltinCounter",
    "Counter",
    "CounterClass",
    "CounterDirectory",
    "CounterRegistrar",
    "CounterService",
    "Interpolation",
    "Report",
]
