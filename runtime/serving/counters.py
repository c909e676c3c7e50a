"""The counters of the backends that a session uses."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from time import perf_counter_ns

from instrument.counters import (
    BackendProfilingContext,
    BuiltinCounter,
    Counter,
    CounterClass,
    CounterService,
    Report,
)
from runtime.serving.host_counters import HOST, HostCounters
from runtime.serving.preparation import Prepared


class BackendMeter(BackendProfilingContext):
    """One backend's calls, busy time and weights, over all the sessions of a bus."""

    def __init__(self, name: str) -> None:
        self.is_on = False
        self.weights_bytes: dict[object, int] = {}
        """By user."""
        self._category = re.sub(r"\W", "_", name, flags=re.ASCII)
        self._durations_ns: list[int] = []

    def count(self, duration_ns: int) -> None:
        self._durations_ns.append(duration_ns)

    def register_counters(self, current_max_global_id: int) -> int:
        registrar, category = self.registrar(current_max_global_id), self._category
        registrar.directory.register_category(category)
        counters = (
            ("calls", "Models, partitions or operators run", "calls", CounterClass.DELTA),
            ("busy time", "Time spent in those calls", "us", CounterClass.DELTA),
            ("bytes held", "The weights of the operators placed on it", "bytes", CounterClass.ABSOLUTE),
        )
        for id, (name, text, units, kind) in enumerate(counters):
            name = f"{category} {name}"
            registrar.register_counter(
                id, Counter(category=category, name=name, description=text, units=units, counter_class=kind)
            )
        return registrar.max_global_id

    def activate_counters(self, period_us: int, ids: Sequence[int]) -> None:
        """All three are at hand whichever is selected."""

    def enable_profiling(self, flag: bool) -> None:
        self.is_on, self._durations_ns = flag, []

    def report_counter_values(self) -> Sequence[Report]:
        taken = self._durations_ns[:]
        del self._durations_ns[: len(taken)]
        values = len(taken), sum(taken) // 1000, sum(list(self.weights_bytes.values()))
        return [(perf_counter_ns(), list(enumerate(values)))]


class LoadedCounters:
    """One prepared model's part in a service's counts, from its load until `unload` or until it is freed."""

    def __init__(self, service: CounterService, prepared: Prepared) -> None:
        self._service = service
        self._meters: dict[str, BackendMeter] = {}
        self._networks = len(prepared.dispatchers)
        with service.lock:
            for name, _, weights_bytes, _, own in prepared.backends:
                meter = service.contexts.get(name) or BackendMeter(name)
                if not isinstance(meter, BackendMeter):
                    continue  # the user's own context has that name
                if not meter.weights_bytes:
                    service.add_backend(name, meter)
                meter.weights_bytes[self], self._meters[name] = weights_bytes, meter
                if own and f"{name}/own" not in service.contexts:
                    service.add_backend(f"{name}/own", own, counted=False)
            if HOST not in service.contexts:
                service.add_backend(HOST, HostCounters(), counted=False)
        for dispatcher, model in zip(prepared.dispatchers, prepared.descriptions, strict=True):
            if len(model.backends) == 1:
                dispatcher.meter = self._meters.get(model.backends[0].name)
            else:
                dispatcher.engine.use_meters(self._meters)
            service.increment(BuiltinCounter.NETWORK_LOADS)
        self.unload = weakref.finalize(prepared, self._unload)
        self.unload.atexit = False

    def _unload(self) -> None:
        with self._service.lock:
            for name, meter in self._meters.items():
                del meter.weights_bytes[self]
                if not meter.weights_bytes:
                    self._service.remove_backend(name)
        for _ in range(self._networks):
            self._service.increment(BuiltinCounter.NETWORK_UNLOADS)
