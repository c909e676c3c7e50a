"""What a backend implements to offer counters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from instrument.counters.directory import Counter, CounterDirectory
from instrument.counters.id_map import CounterIdMap
from instrument.errors import UsageError

Report = tuple[int, Sequence[tuple[int, int]]]
"""A time on the `time.perf_counter_ns` clock, and pairs of a backend's own id and a value."""


class CounterRegistrar:
    """Gives a backend's counters the global ids that follow `max_global_id`."""

    def __init__(
        self, backend: str, directory: CounterDirectory, ids: CounterIdMap, max_global_id: int
    ) -> None:
        self.directory = directory
        """For categories, devices and counter sets."""
        self.max_global_id = max_global_id
        self._backend = backend
        self._ids = ids

    def register_counter(self, local_id: int, counter: Counter) -> None:
        local_ids = self.directory.ids_for(local_id, counter)
        if any((self._backend, id) in self._ids.global_ids for id in local_ids):
            raise UsageError(f"{self._backend} already has a counter {local_id}")
        global_ids = self.directory.register_counter(self.max_global_id + 1, counter)
        for global_id, id in zip(global_ids, local_ids, strict=True):
            self._ids.register(global_id, self._backend, id)
        self.max_global_id = global_ids[-1]


class BackendProfilingContext(ABC):
    """The service calls it from one thread at a time."""

    registrar: Callable[[int], CounterRegistrar]
    """Takes the current maximum id. The service sets it before it calls `register_counters`."""

    @abstractmethod
    def register_counters(self, current_max_global_id: int) -> int:
        """Register through `self.registrar(current_max_global_id)`, and return its new `max_global_id`."""

    @abstractmethod
    def activate_counters(self, period_us: int, ids: Sequence[int]) -> None:
        """These, by the backend's own ids, are now the selected ones. Period 0 and no ids mean none."""

    @abstractmethod
    def report_counter_values(self) -> Sequence[Report]: ...

    def enable_profiling(self, flag: bool) -> None:  # noqa: B027
        """Called with True before its first counter is selected, and False after its last is not."""
