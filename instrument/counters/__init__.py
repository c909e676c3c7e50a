"""Backend counters, after Arm NN's: a directory, the mapping of ids, and periodic capture."""

from instrument.counters.context import BackendProfilingContext, CounterRegistrar, Report
from instrument.counters.directory import Counter, CounterClass, CounterDirectory, Interpolation
from instrument.counters.service import BuiltinCounter, CounterService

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
