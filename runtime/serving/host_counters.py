"""The counters of the host: this process's memory, and the load of each core."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from io import FileIO
from time import perf_counter_ns
from typing import Any

from instrument.counters import BackendProfilingContext, Counter, CounterClass, Report

HOST = "host"

_LOAD_PERIOD_NS = 100_000_000  # the kernel accounts in ticks of 10 ms, so a shorter look reads 0 or 100
_MAX_STATM_BYTES = 256


class HostCounters(BackendProfilingContext):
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
