"""What a backend implements to offer counters, and the service that captures the selected ones onto a bus."""

from __future__ import annotations

import copy
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter_ns
from typing import TypeVar

from instrument.core.events import Reading
from instrument.counters.directory import Counter, CounterClass, CounterDirectory, CounterIdMap
from instrument.errors import UsageError
from instrument.forking import call_after_fork

Report = tuple[int, Sequence[tuple[int, int]]]
"""A time on the `time.perf_counter_ns` clock, and pairs of a backend's own id and a value."""

_log = logging.getLogger("optap")

MIN_PERIOD_US = 10_000
_CATEGORY = "Runtime"
_Tables = TypeVar("_Tables")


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


class BuiltinCounter(IntEnum):
    NETWORK_LOADS = 0
    NETWORK_UNLOADS = 1
    BACKENDS_REGISTERED = 2
    BACKENDS_UNREGISTERED = 3
    INFERENCES_RUN = 4


def _copy_of(tables: _Tables) -> _Tables:
    twin = copy.copy(tables)
    vars(twin).update({name: table.copy() for name, table in vars(tables).items()})
    return twin


class _Count:
    """Any thread may call `add`, which takes no lock. The service's lock guards the rest."""

    def __init__(self) -> None:
        self.add = itertools.count().__next__
        self._zero = 0

    def read(self, *, clears: bool) -> int:
        value = self.add() - self._zero
        self._zero += 1 + value * clears  # reading is a step of the count too
        return value


class CounterService:
    """Each bus has one, as `bus.counters`. Its thread runs only while something is selected."""

    max_global_id: int

    def __init__(self, publish: Callable[[str, Reading, int, int, int], None]) -> None:
        self._publish = publish
        self.lock = threading.RLock()
        """Hold it to make several calls that no other thread may come between."""
        self._counts = [_Count() for _ in BuiltinCounter]
        self.count_inference = self._counts[BuiltinCounter.INFERENCES_RUN].add
        """Call it for each request. It is `increment` for that counter, at a fraction of the cost."""
        self._stop: SimpleQueue[bool] | None = None
        self._thread: threading.Thread | None = None
        self._selected: dict[str | None, list[int]] = {}  # by backend, and None for the built-ins
        self._period_us = 0
        self._at_zero: set[int] = set()
        self._clear()
        call_after_fork(self._after_fork)

    def increment(self, counter: BuiltinCounter) -> None:
        self._counts[counter].add()

    def value(self, counter: BuiltinCounter) -> int:
        """Return the count since this counter was last captured."""
        with self.lock:
            return self._counts[counter].read(clears=False)

    def add_backend(self, name: str, context: BackendProfilingContext, *, counted: bool = True) -> None:
        """Register a backend's counters now. If that fails, nothing of it stays.

        Without `counted`, as for the host's counters, it is not counted among the backends registered.
        """
        with self.lock:
            self._add_context(name, context)
            if counted:
                self.increment(BuiltinCounter.BACKENDS_REGISTERED)

    def remove_backend(self, name: str) -> None:
        """Stop capturing a backend. Its ids stay reserved, and are its own again if it comes back."""
        with self.lock:
            if name in self._present:
                self._activate(name, [], 0)
                self._present.remove(name)
                self.increment(BuiltinCounter.BACKENDS_UNREGISTERED)
                if not self._selected and self._stop:
                    self._stop.put(True)

    def select(self, ids: Iterable[int] | None = None, period_us: int = MIN_PERIOD_US) -> None:
        """Capture these, by default all, instead of any before. No ids, or period 0, stops the capture.

        Unknown ids are ignored, and a period below 10 ms is raised to that.
        """
        with self.lock:
            known = self.directory.counters.keys()
            wanted = sorted(known if ids is None else known & set(ids)) if period_us else []
            period_us = max(period_us, MIN_PERIOD_US)
            owners = [self.ids.owners.get(id, (None, id)) for id in wanted]
            for name in (None, *sorted(self._present)):
                self._activate(name, [id for owner, id in owners if owner == name], period_us)
            self._period_us = period_us
            self._at_zero.clear()
            old_stop, old_thread, self._stop, self._thread = self._stop, self._thread, None, None
            if self._selected:
                self._stop = SimpleQueue()
                self._thread = threading.Thread(target=self._serve, args=[self._stop], name="optap counters")
                self._thread.daemon = True
                self._thread.start()
        if old_stop and old_thread:
            old_stop.put(True)
            if old_thread is not threading.current_thread():
                old_thread.join()

    def capture(self) -> None:
        """Publish the selected counters once, now. This zeroes the built-in ones.

        A delta that stays at 0 is not repeated.
        """
        readings = []
        with self.lock:
            counters, labels, at_zero = self.directory.counters, self.directory.labels, self._at_zero
            for name, selected in list(self._selected.items()):
                for id, value, time_ns in self._report(name, selected):
                    counter = counters[id]
                    if value:
                        at_zero.discard(id)
                    elif id in at_zero:
                        continue
                    elif counter.counter_class == CounterClass.DELTA:
                        at_zero.add(id)
                    reading = Reading(value * counter.multiplier, counter.units, counter.category)
                    readings.append((labels[id], reading, id, value, time_ns))
        for arguments in readings:
            self._publish(*arguments)

    def reset(self) -> None:
        """Stop capturing, and forget every value and backend."""
        self.select(())
        with self.lock:
            for count in self._counts:
                count.read(clears=True)
            self._clear()

    def _after_fork(self) -> None:
        """The capture does not go on in a child until it selects again."""
        self.lock, self._stop, self._thread = threading.RLock(), None, None
        for name in list(self._selected):
            self._activate(name, [], 0)

    def _add_context(self, name: str, context: BackendProfilingContext) -> None:
        if name in self._present:
            raise UsageError(f"the backend {name!r} has been added already")
        if name not in self.contexts:
            directory, ids = _copy_of(self.directory), _copy_of(self.ids)
            context.registrar = partial(CounterRegistrar, name, directory, ids)
            new_max = context.register_counters(self.max_global_id)
            if new_max < max(self.max_global_id, *directory.counters):
                raise UsageError(f"register_counters of {name!r} returned {new_max}, below an id in use")
            vars(self.directory).update(vars(directory))
            vars(self.ids).update(vars(ids))
            self.max_global_id = new_max
        self.contexts[name] = context
        self._present.add(name)

    def _clear(self) -> None:
        self.directory, self.ids = CounterDirectory(), CounterIdMap()
        self.contexts: dict[str, BackendProfilingContext] = {}
        self._present: set[str] = set()
        self.directory.register_category(_CATEGORY)
        units = "networks", "networks", "backends", "backends", "inferences"
        for id, unit in zip(BuiltinCounter, units, strict=True):
            name = id.name.replace("_", " ").capitalize()
            counter = Counter(
                category=_CATEGORY, name=name, description=f"{name} since the last capture", units=unit
            )
            self.directory.register_counter(int(id), counter)
        self.max_global_id = int(max(BuiltinCounter))

    def _activate(self, name: str | None, ids: list[int], period_us: int) -> None:
        before = self._selected.pop(name, [])
        if ids:
            self._selected[name] = ids
        if name is not None and (ids != before or (ids and period_us != self._period_us)):
            context = self.contexts[name]
            if not before:
                context.enable_profiling(True)
            context.activate_counters(period_us if ids else 0, ids)
            if not ids:
                context.enable_profiling(False)

    def _report(self, name: str | None, selected: list[int]) -> list[tuple[int, int, int]]:
        """Each counter's global id, value and time."""
        if name is None:
            now_ns = perf_counter_ns()
            return [(id, self._counts[id].read(clears=True), now_ns) for id in selected]
        try:
            reports = self.contexts[name].report_counter_values()
            return [
                (self.ids.global_id(name, id), int(value), int(time_ns))
                for time_ns, values in reports
                for id, value in values
                if id in selected
            ]
        except Exception as error:
            _log.error("no longer capturing the counters of %s: %r", name, error, exc_info=error)
            del self._selected[name]
            return []

    def _serve(self, stop: SimpleQueue[bool]) -> None:
        while self._selected:
            try:
                stop.get(timeout=self._period_us / 1e6)  # unlike an Event, it waits without running Python
            except Empty:
                self.capture()
            else:
                return
