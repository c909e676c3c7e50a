"""The places that tapped objects have on a bus.

A program may load a model many times, even for each request. Each object has a `Hold`, and the holds of one
model share a `TappedModel`, which outlives them. So observers, samplers and logs meet that model once.

A hold is released when its object is freed, which may be in the middle of any code. So nothing here takes a
lock. At worst, two threads that race give two objects of one kind the same model.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from instrument import (
    Bus,
    EndReason,
    EventType,
    ModelInfo,
    Publisher,
    Subscription,
    TelemetrySource,
    call_after_fork,
)
from instrument.counters import BuiltinCounter
from runtime.engines.adoption import Adoption
from runtime.serving.host_counters import HOST, HostCounters
from sinks.process.threads import start_thread, unpatched

MAX_UNUSED_MODELS = 256
MAX_UNUSED_PARSED = 8
UNUSED_PARSED_S = 60.0


class _Link(weakref.ref[object]):
    """A weak reference to the object by which its hold can be found, so that no table of holds is needed."""

    hold: Hold


class Hold:
    """One object's place, which all the taps on it share. It lasts until `release` or the object's end."""

    def __init__(
        self, target: object, adoption: Adoption, bus: Bus | None, name: str | None, *, is_alone: bool
    ) -> None:
        """With `is_alone`, it shares its model with no other object that is alive."""
        self.adoption, self.bus, self._owns_bus = adoption, bus or Bus(), bus is None
        self.is_alone = is_alone or not adoption.is_key_exact
        self.taps, self.is_released = 0, False
        self.subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()
        """Those that end with it."""
        self._models = self.bus.cache.get(_Models) or self.bus.cache.setdefault(_Models, _Models())
        self._link: _Link | None = None
        self.model = self._models.find(self, name)
        try:
            adoption.install(self.model.publisher)
        except BaseException:
            self._models.leave(self)
            raise
        self._link = _Link(target, lambda _: self.release())
        self._link.hold = self
        self.model.welcome()

    @staticmethod
    def on(target: object) -> Hold | None:
        """Return the hold on an object that is tapped already."""
        return next((link.hold for link in weakref.getweakrefs(target) if isinstance(link, _Link)), None)

    def release(self) -> None:
        """Leave the object and the bus. Safe to repeat."""
        was_released, self.is_released, self._link = self.is_released, True, None
        if was_released:
            return
        self.adoption.remove()
        self.bus.counters.increment(BuiltinCounter.NETWORK_UNLOADS)
        if self._owns_bus:
            self.bus.counters.capture()  # the last counts
            self.bus.counters.select(())
            self.model.key = None
        for subscription in list(self.subscriptions):
            subscription.detach(EndReason.CLOSED)
        self._models.leave(self)


class TappedModel:
    """One model on a bus, with any number of objects that are instances of it."""

    def __init__(self, bus: Bus, key: Hashable | None, adoption: Adoption, name: str | None) -> None:
        self.key = key
        self.holds: dict[Hold, None] = {}
        self.shared: dict[str, Any] = {}
        self.loads = 0
        self.is_new = True
        """Whether no `Tap` has been made for it yet."""
        adoption.shared = self.shared
        own_name, hash = adoption.identify()
        self.name = name or own_name
        self._bus, self._info = bus, bus.describe_model(self.name, hash, adoption.properties)
        self._announced_loads = 0
        self.publisher = Publisher(bus, self._info, prepare=self._ready_for)
        with bus.counters.lock:
            if HOST not in bus.counters.contexts:
                bus.counters.add_backend(HOST, HostCounters(), counted=False)

    def welcome(self) -> None:
        """Get a new instance ready for the observers that are present."""
        self.loads += 1
        self._bus.counters.increment(BuiltinCounter.NETWORK_LOADS)
        for subscription in self._bus.routing.listeners(self.publisher):
            self.publisher.greet(subscription)

    def _ready_for(self, wants: int, wants_live: int) -> None:
        adoptions = [hold.adoption for hold in list(self.holds) if hold._link and not hold.is_released]
        try:
            for adoption in adoptions:
                adoption.ready_for(wants, wants_live)
        finally:
            # A log learns of loads 1, 2, 4, 8 and so on: enough to show that they recur.
            if adoptions and self.loads >= 2 * self._announced_loads:
                self._announce(adoptions[-1])

    def _announce(self, adoption: Adoption) -> None:
        info, self._announced_loads = self._info, max(1, self.loads)
        if not info.hash and (hash := adoption.identify()[1]):
            info = self._info = self.publisher.model = ModelInfo(info.index, info.name, hash, info.properties)
        settings = {"source": TelemetrySource.INTERPRETER, **info.properties, "loads": self.loads}
        settings["models"] = [{"name": info.name, "hash": info.hash}]
        self.publisher.announce([("Prepare", EventType.TELEMETRY_REPORT_SETTINGS, settings)])


class _Models:
    """The tapped models of one bus. Of those that have no instance left, it remembers the latest."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[TappedModel]] = {}
        self._unused: dict[TappedModel, None] = {}
        self._parsed_until_s: dict[TappedModel, float] = {}
        """The unused models whose `shared` is kept, since they will probably be loaded again."""
        self._is_sweeping = False
        call_after_fork(self._after_fork)

    def find(self, hold: Hold, name: str | None) -> TappedModel:
        """Add the hold to the model that it is an instance of, which may be a new one."""
        adoption, key = hold.adoption, hold.adoption.model_key
        if key is not None:
            key = type(adoption), key, name, *adoption.properties.items()
        for model in self._by_key.get(key, ()):
            others = list(model.holds)
            if not others or not (hold.is_alone or others[0].is_alone):
                break
        else:
            model = TappedModel(hold.bus, key, adoption, name)
            if key is not None:
                self._by_key.setdefault(key, []).append(model)
        model.holds[hold], adoption.shared = None, model.shared
        self._unused.pop(model, None)
        self._parsed_until_s.pop(model, None)
        return model

    def leave(self, hold: Hold) -> None:
        model = hold.model
        model.holds.pop(hold, None)
        if model.holds:
            return
        if model.key is None:
            self._forget(model)
            return
        self._unused[model] = None
        if len(self._unused) > MAX_UNUSED_MODELS:
            self._forget(next(iter(self._unused.copy())))
        if model.loads > 1:
            self._parsed_until_s[model] = time.monotonic() + UNUSED_PARSED_S
            self._free_parsed()
        else:
            model.shared = {}

    def _forget(self, model: TappedModel) -> None:
        self._unused.pop(model, None)
        if model.holds:
            return
        if remaining := [other for other in self._by_key.pop(model.key, ()) if other is not model]:
            self._by_key[model.key] = remaining
        model.shared = {}
        model.publisher.close()

    def _free_parsed(self) -> None:
        """A parsed model may hold its weights, which the program has let go of."""
        now_s, deadlines = time.monotonic(), list(self._parsed_until_s.items())
        for position, (model, deadline_s) in enumerate(deadlines):
            is_surplus = position < len(deadlines) - MAX_UNUSED_PARSED
            if (is_surplus or deadline_s <= now_s) and self._parsed_until_s.pop(model, None):
                model.shared = {}
        if self._parsed_until_s and not self._is_sweeping:
            self._is_sweeping = True
            with suppress(RuntimeError):  # Python is shutting down
                start_thread(self._sweep)

    def _sweep(self) -> None:
        unpatched("time", "sleep")(UNUSED_PARSED_S)
        self._is_sweeping = False
        self._free_parsed()

    def _after_fork(self) -> None:
        self._is_sweeping = False
