"""Which counters exist, under Arm NN's rules, and how a backend's own ids map to the global ones."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import IntEnum

from instrument.errors import UsageError

MAX_ID = 2**16 - 1


class CounterClass(IntEnum):
    DELTA = 0
    ABSOLUTE = 1


class Interpolation(IntEnum):
    LINEAR = 0
    STEP = 1


@dataclass(frozen=True, kw_only=True)
class Counter:
    """One with `cores` takes that many consecutive ids. Its values are shown times `multiplier`."""

    category: str
    name: str
    description: str
    counter_class: CounterClass = CounterClass.DELTA
    interpolation: Interpolation = Interpolation.LINEAR
    multiplier: float = 1.0
    units: str = ""
    cores: int | None = None
    """By default its device's, or else 0."""
    device: str | None = None
    counter_set: str | None = None

    def __post_init__(self) -> None:
        _require_ascii("a counter's name", self.name)
        _require_ascii("a counter's description", self.description)
        if self.units:
            _require_word("units", self.units)
        if self.counter_class not in (0, 1) or self.interpolation not in (0, 1):
            raise UsageError(f"the class and the interpolation of {self.name!r} must each be 0 or 1")
        if not self.multiplier or not math.isfinite(self.multiplier) or (self.cores or 0) < 0:
            raise UsageError(f"{self.name!r} needs a finite multiplier other than 0, and no negative cores")


class CounterDirectory:
    def __init__(self) -> None:
        self.categories: set[str] = set()
        self.devices: dict[str, int] = {}
        """Each one's cores."""
        self.counter_sets: set[str] = set()
        self.counters: dict[int, Counter] = {}
        self.labels: dict[int, str] = {}
        """A counter's name, with the core's number if it has several."""

    def register_category(self, name: str) -> None:
        self.categories.add(_new(_require_word("a category's name", name), self.categories))

    def register_device(self, name: str, cores: int = 0) -> None:
        self.devices[_new(_require_ascii("a device's name", name), set(self.devices))] = cores

    def register_counter_set(self, name: str) -> None:
        self.counter_sets.add(_new(_require_word("a counter set's name", name), self.counter_sets))

    def ids_for(self, first_id: int, counter: Counter) -> range:
        cores = self.devices.get(counter.device or "", 0) if counter.cores is None else counter.cores
        return range(first_id, first_id + max(1, cores))

    def register_counter(self, first_id: int, counter: Counter) -> range:
        references = (
            (counter.category, self.categories),
            (counter.device, self.devices),
            (counter.counter_set, self.counter_sets),
        )
        for name, known in references:
            if name is not None and name not in known:
                raise UsageError(f"{counter.name!r} refers to {name!r}, which is not registered")
        _new(counter.name, {c.name for c in self.counters.values() if c.category == counter.category})
        ids = self.ids_for(first_id, counter)
        if first_id < 0 or ids[-1] > MAX_ID or self.counters.keys() & ids:
            raise UsageError(
                f"{counter.name!r} cannot have the id {first_id}: it is taken, or outside 16 bits"
            )
        for core, id in enumerate(ids):
            self.counters[id] = counter
            self.labels[id] = f"{counter.name} {core}" if len(ids) > 1 else counter.name
        return ids


def _new(name: str, taken: set[str]) -> str:
    if name in taken:
        raise UsageError(f"{name!r} is already registered")
    return name


def _require_word(what: str, text: str) -> str:
    if not re.fullmatch(r"\w+", text, re.ASCII):
        raise UsageError(f"{what} may hold only letters, digits and _, unlike {text!r}")
    return text


def _require_ascii(what: str, text: str) -> str:
    if not text or not text.isascii():
        raise UsageError(f"{what} must be ASCII and not empty, unlike {text!r}")
    return text


class CounterIdMap:
    def __init__(self) -> None:
        self.owners: dict[int, tuple[str, int]] = {}
        self.global_ids: dict[tuple[str, int], int] = {}

    def register(self, global_id: int, backend: str, local_id: int) -> None:
        self.owners[global_id] = backend, local_id
        self.global_ids[backend, local_id] = global_id

    def global_id(self, backend: str, local_id: int) -> int:
        if (backend, local_id) not in self.global_ids:
            raise UsageError(f"{backend} has no counter {local_id}")
        return self.global_ids[backend, local_id]

    def local_id(self, global_id: int) -> tuple[str, int]:
        """The backend, and its own id."""
        if global_id not in self.owners:
            raise UsageError(f"no backend has the counter {global_id}")
        return self.owners[global_id]
