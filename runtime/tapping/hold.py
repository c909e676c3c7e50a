"""One object's place on a bus, which all the taps on that object share."""

from __future__ import annotations

import weakref

from instrument import Bus, EventType, ModelInfo, Publisher, TelemetrySource
from instrument.counters import BuiltinCounter
from runtime.engines.adoption import Adoption
from runtime.serving.host_counters import HOST, HostCounters


class _Link(weakref.ref[object]):
    """A weak reference to the object by which its hold can be found, so that no table of holds is needed."""

    hold: Hold


class Hold:
    """Lasts until `release`, or until the object is freed."""

    def __init__(self, target: object, adoption: Adoption, bus: Bus | None, name: str | None) -> None:
        self.adoption, self.bus, self._owns_bus = adoption, bus or Bus(), bus is None
        self.taps, self.is_released = 0, False
        adoption.shared = {}
        own_name, hash = adoption.identify()
        self.name = name or own_name
        self._identity = {"name": self.name, "hash": hash}
        model = self.bus.describe_model(self.name, hash, adoption.properties)
        # The adoption holds the publisher, and this method holds the rest.
        self.publisher = Publisher(self.bus, model, prepare=self._ready_for)
        with self.bus.counters.lock:
            if HOST not in self.bus.counters.contexts:
                self.bus.counters.add_backend(HOST, HostCounters(), counted=False)
        adoption.install(self.publisher)
        self._link: _Link | None = _Link(target, lambda _: self.release())
        self._link.hold = self
        for subscription in self.bus.routing.listeners(self.publisher):
            self.publisher.greet(subscription)
        self.bus.counters.increment(BuiltinCounter.NETWORK_LOADS)
        settings = {"source": TelemetrySource.INTERPRETER, **adoption.properties, "models": [self._identity]}
        self.publisher.announce([("Prepare", EventType.TELEMETRY_REPORT_SETTINGS, settings)])

    @staticmethod
    def on(target: object) -> Hold | None:
        """Return the hold on an object that is tapped already."""
        return next((link.hold for link in weakref.getweakrefs(target) if isinstance(link, _Link)), None)

    def release(self) -> None:
        """Leave the object and the bus. Safe to repeat."""
        was_released, self.is_released, self._link = self.is_released, True, None
        if not was_released:
            self.adoption.remove()
            self.bus.counters.increment(BuiltinCounter.NETWORK_UNLOADS)
            if self._owns_bus:
                self.bus.counters.capture()  # the last counts
                self.bus.counters.select(())
            self.publisher.close()

    def _ready_for(self, wants: int, wants_live: int) -> None:
        self.adoption.ready_for(wants, wants_live)
        if (model := self.publisher.model) and not model.hash and (hash := self.adoption.identify()[1]):
            self._identity["hash"] = hash
            self.publisher.model = ModelInfo(model.index, model.name, hash, model.properties)
