"""The counters of the host, and of the backends that a session uses."""

from __future__ import annotations

import mmap
import os
import re
import weakref
from collections.abc import Callable, Sequence
from io import FileIO
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from instrument.counters import (
    BackendProfilingContext,
    BuiltinCounter,
    Counter,
    CounterClass,
    CounterService,
    Report,
)

if TYPE_CHECKING:  # a tap needs only the host's counters
    from runtime.serving.package import Prepared

HOST = "host"

_LOAD_PERIOD_NS = 100_000_000  # the kernel accounts in ticks of 10 ms, so a shorter look reads 0 or 100
_MAX_STATM_BYTES = 256


class HostCounters(BackendProfilingContext):
    """This process's memory, and the load of each core."""

    def __init__(self) -> None:
        self._cores = os.cpu_count() or 1
        self._ids: Sequence[int] = ()
        self._times: list[tuple[float, float]] = []
        self._load_due_ns = 0
        self._statm: FileIO | None = None

    def register_counters(self, current_max_global_id: int) -> int:
        registrar = self.registrar(current_max_global_id)
        registrar.directory.register_category(HOST)
        shared: dict[str, Any] = {"category": HOST, "counter_class": CounterClass.ABSOLUTE}
        registrar.register_counter(
            0, Counter(name="RSS", description="Resident memory", units="bytes", **shared)
        )
        load = Counter(
            name="Core load", description="Busy share", units="percent", cores=self._cores, **shared
        )
        registrar.register_counter(1, load)
        return registrar.max_global_id

    def activate_counters(self, period_us: int, ids: Sequence[int]) -> None:
        import psutil

        self._psutil, self._process = psutil, psutil.Process()
        self._ids, self._times, self._load_due_ns = ids, [], 0
        if self._statm:
            self._statm.close()
        self._statm = FileIO("/proc/self/statm") if 0 in ids and psutil.LINUX else None

    def report_counter_values(self) -> Sequence[Report]:
        now_ns = perf_counter_ns()
        values = [(0, self._resident_bytes())] if 0 in self._ids else []
        if any(self._ids) and now_ns >= self._load_due_ns:
            self._load_due_ns = now_ns + _LOAD_PERIOD_NS
            before, cores = self._times, self._psutil.cpu_times(percpu=True)[: self._cores]
            self._times = [(sum(core), core.idle + getattr(core, "iowait", 0)) for core in cores]
            for id, ((total, idle), (old_total, old_idle)) in enumerate(
                zip(self._times, before, strict=False), 1
            ):
                if total > old_total:
                    values.append((id, round(100 * (1 - (idle - old_idle) / (total - old_total)))))
        return [(now_ns, values)]

    def _resident_bytes(self) -> int:
        if self._statm is None:
            return int(self._process.memory_info().rss)
        # psutil opens this file for each reading, which costs as much as all the rest of a capture.
        return int(os.pread(self._statm.fileno(), _MAX_STATM_BYTES, 0).split()[1]) * mmap.PAGESIZE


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


def add_host_counters(service: CounterService) -> None:
    """Safe to repeat."""
    with service.lock:
        if HOST not in service.contexts:
            service.add_backend(HOST, HostCounters(), counted=False)


def count_load(service: CounterService, prepared: Prepared) -> Callable[[], object]:
    """Give a model its part in a service's counts, until it is freed or the returned function is called."""
    meters: dict[str, BackendMeter] = {}
    user, networks = object(), len(prepared.dispatchers)
    with service.lock:
        for name, _, weights_bytes, _, own in prepared.backends:
            meter = service.contexts.get(name) or BackendMeter(name)
            if not isinstance(meter, BackendMeter):
                continue  # the user's own context has that name
            if not meter.weights_bytes:
                service.add_backend(name, meter)
            meter.weights_bytes[user], meters[name] = weights_bytes, meter
            if own and f"{name}/own" not in service.contexts:
                service.add_backend(f"{name}/own", own, counted=False)
    add_host_counters(service)
    for dispatcher, model in zip(prepared.dispatchers, prepared.descriptions, strict=True):
        if len(model.backends) == 1:
            dispatcher.meter = meters.get(model.backends[0].name)
        else:
            dispatcher.engine.use_meters(meters)
        service.increment(BuiltinCounter.NETWORK_LOADS)

    def count_unload() -> None:
        with service.lock:
            for name, meter in meters.items():
                del meter.weights_bytes[user]
                if not meter.weights_bytes:
                    service.remove_backend(name)
        for _ in range(networks):
            service.increment(BuiltinCounter.NETWORK_UNLOADS)

    unload = weakref.finalize(prepared, count_unload)
    unload.atexit = False
    return unload
