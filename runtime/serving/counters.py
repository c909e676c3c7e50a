"""The counters of the backends that a session uses."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

from instrument.counters import BackendProfilingContext, BuiltinCounter, Counter, CounterClass, CounterService
from instrument.counters.context import Report
from runtime.engines.litert.engine import Planner
from runtime.serving.host_counters import HOST, HostCounters
from runtime.serving.package import PackageExecutor, Runner
from runtime.serving.preparation import Prepared


class BackendMeter(BackendProfilingContext):
    """One backend's calls, busy time and weights, over all the sessions of a bus."""

    def __init__(self, name: str) -> None:
        self.is_on = False
        self.weights_bytes: dict[object, int] = {}
        """By user."""
        self._category = re.sub(r"\W", "_", name, flags=re.ASCII)
        self._whole: set[Runner] = set()
        self._durations_ns: list[int] = []
        self._lock = threading.Lock()

    def count(self, duration_ns: int) -> None:
        self._durations_ns.append(duration_ns)

    def follow(self, runner: Runner, follows: bool) -> None:
        """Time the whole runs of a model that lies on this backend alone."""
        with self._lock:
            (self._whole.add if follows else self._whole.discard)(runner)
            self._time(runner, follows and self.is_on)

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
        with self._lock:
            self.is_on, self._durations_ns = flag, []
            for runner in self._whole:
                self._time(runner, flag)

    def report_counter_values(self) -> Sequence[Report]:
        taken = self._durations_ns[:]
        del self._durations_ns[: len(taken)]
        values = len(taken), sum(taken) // 1000, sum(list(self.weights_bytes.values()))
        return [(perf_counter_ns(), list(enumerate(values)))]

    def _time(self, runner: Runner, is_timed: bool) -> None:
        # Shadowing the method for a while leaves nothing to test in a run that nobody counts.
        vars(runner).pop("run", None)
        if is_timed:
            vars(runner)["run"] = self._timed(runner.run)

    def _timed(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start_ns = perf_counter_ns()
            try:
                return run(*arguments)
            finally:
                self._durations_ns.append(perf_counter_ns() - start_ns)

        return timed


class LoadedCounters:
    """One prepared model's part in a service's counts, from its load until `unload`."""

    def __init__(self, service: CounterService, prepared: Prepared) -> None:
        self._service = service
        self._meters: dict[str, BackendMeter] = {}
        self._followed: list[tuple[BackendMeter, Runner]] = []
        runners = (
            prepared.runner.runners if isinstance(prepared.runner, PackageExecutor) else [prepared.runner]
        )
        with service._lock:
            for backend in prepared.backends:
                meter = service.contexts.get(backend.name) or BackendMeter(backend.name)
                if not isinstance(meter, BackendMeter):
                    continue  # the user's own context has that name
                if not meter.weights_bytes:
                    service.add_backend(backend.name, meter)
                meter.weights_bytes[self] = sum(_weights_bytes(p, backend.name) for p in prepared.planners)
                backend.meter = self._meters[backend.name] = meter
                own_name = f"{backend.name}/own"
                if own_name not in service.contexts and (own := backend.profiling_context()):
                    service._add_context(own_name, own)
            if HOST not in service.contexts:
                service._add_context(HOST, HostCounters())
        for planner, runner in zip(prepared.planners, runners, strict=True):
            names = set(planner.backend_names().values())
            if len(names) == 1 and (whole := self._meters.get(names.pop())):
                whole.follow(runner, True)
                self._followed.append((whole, runner))
        self._networks = len(runners)
        for _ in range(self._networks):
            service.increment(BuiltinCounter.NETWORK_LOADS)

    def unload(self) -> None:
        for meter, runner in self._followed:
            meter.follow(runner, False)
        with self._service._lock:
            for name, meter in self._meters.items():
                del meter.weights_bytes[self]
                if not meter.weights_bytes:
                    self._service.remove_backend(name)
        for _ in range(self._networks):
            self._service.increment(BuiltinCounter.NETWORK_UNLOADS)


def _weights_bytes(planner: Planner, backend: str) -> int:
    names = planner.backend_names()
    weights = {
        subgraph.tensors[i]
        for subgraph, operator in planner.model.operators()
        if names.get((subgraph.index, operator.index)) == backend
        for i in operator.inputs
        if i >= 0 and i not in subgraph.producers and i not in subgraph.inputs
    }
    return sum(tensor.size_bytes for tensor in weights)
