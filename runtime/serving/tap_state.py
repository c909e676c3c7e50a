"""What optap keeps for each tapped object, and for the model that it is an instance of.

A program may load a model many times, even for each request. Each object has a `TapState`, and those of one
model share a `TappedModel`, which outlives them. So observers, samplers and logs meet that model once.

A state is released when its object is freed, which may be in the middle of any code. So nothing here takes a
lock. At worst, two threads that race give two objects of one kind the same model.
"""

from __future__ import annotations

import logging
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
    raise_if_interruption,
)
from instrument.counters import BuiltinCounter
from runtime.engines.base import Adoption, Warnings
from runtime.serving.counters import add_host_counters
from sinks.delivery.resources import start_thread, unpatched

__all__ = ["TapState"]

_log = logging.getLogger("optap")

OTHER_MODELS = "(other models)"
MANY_UNUSED_MODELS, MAX_UNUSED_MODELS = 100, 256
NEW_MODEL_PERIOD_S = 60.0
MAX_UNUSED_PARSED = 8
UNUSED_PARSED_S = 60.0


class _Link(weakref.ref[object]):
    """A weak reference to the object by which its state can be found, so that no table is needed."""

    state: TapState


class TapState:
    """What all the taps on one object share. It lasts until `release` or the object's end."""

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
        self.model = self._models.find(self, name, may_be_other=not is_alone)
        adoption.publisher = self.model.publisher
        try:
            adoption.install(self.model.publisher)
        except BaseException:
            self._models.leave(self)
            raise
        self._link = _Link(target, lambda _: self.release())
        self._link.state = self
        self.model.add_instance(adoption)

    @property
    def is_installed(self) -> bool:
        return self._link is not None

    @staticmethod
    def on(target: object) -> TapState | None:
        """Return the state on an object that is tapped already."""
        return next((link.state for link in weakref.getweakrefs(target) if isinstance(link, _Link)), None)

    def release(self) -> None:
        """Leave the object and the bus. Safe to repeat."""
        was_released, self.is_released, self._link = self.is_released, True, None
        if was_released:
            return
        self.adoption.remove()
        if self.adoption.twin:
            self.adoption.twin.close()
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

    def __init__(self, bus: Bus, key: Hashable | None, info: ModelInfo, shared: dict[str, Any]) -> None:
        self.key, self.name, self.shared = key, info.name, shared
        self.instances: dict[TapState, None] = {}
        self.loads = 0
        self._bus, self._info = bus, info
        self._announced_loads = 0
        self._prepared_for: tuple[Subscription, ...] = ()
        self._wanted: set[tuple[int, int]] = set()
        """What those subscriptions want."""
        self.publisher = Publisher(bus, info, prepare=None if self.is_mixed else self._ready_for)
        add_host_counters(bus.counters)

    @property
    def is_mixed(self) -> bool:
        """Whether it stands for all the models that came too fast to be told apart."""
        return self.key is OTHER_MODELS

    def add_instance(self, adoption: Adoption) -> None:
        """Get a new instance ready for the observers that are present."""
        self.loads += 1
        self._bus.counters.increment(BuiltinCounter.NETWORK_LOADS)
        listeners = self._bus.routing.listeners(self.publisher)
        if listeners == self._prepared_for and self.loads < 2 * self._announced_loads:
            try:  # preparing for each observer takes longer than loading a small model
                for wants in list(self._wanted):
                    adoption.ready_for(*wants)
                return
            except Exception as error:  # the longer way will tell those whom it concerns
                raise_if_interruption(error)
        self._prepared_for, self._wanted = (), set()
        for subscription in () if self.is_mixed else listeners:
            self.publisher.prepare_for(subscription)
        self._prepared_for = listeners

    def free_parsed(self) -> None:
        """Let go of all that the instances share, but for their parts' publishers and what was warned of."""
        shared = self.shared.copy().items()
        self.shared = {key: kept for key, kept in shared if isinstance(kept, Publisher | Warnings)}

    def _ready_for(self, wants: int, wants_live: int) -> None:
        self._wanted.add((wants, wants_live))
        adoptions = [state.adoption for state in list(self.instances) if state.is_installed]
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
    """The tapped models of one bus. Of those that have no instance left, it remembers the latest.

    A log describes each model for good. So once many have come and gone, new ones are told apart only rarely.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[TappedModel]] = {}
        self._unused: dict[TappedModel, None] = {}
        self._parsed_until_s: dict[TappedModel, float] = {}
        """The unused models whose `shared` is kept, since they will probably be loaded again."""
        self._is_sweeping = False
        self._others: TappedModel | None = None
        self._next_new_s = 0.0
        call_after_fork(self._after_fork)

    def find(self, state: TapState, name: str | None, *, may_be_other: bool) -> TappedModel:
        """Add the state to the model that it is an instance of, which may be a new one."""
        adoption, key, bus = state.adoption, state.adoption.model_key, state.bus
        if key is not None:
            key = type(adoption), key, name, *adoption.properties.items()
        adoption.shared = {}
        if model := next((known for known in self._by_key.get(key, ()) if _has_room(known, state)), None):
            adoption.shared = model.shared
        elif may_be_other and len(self._unused) >= MANY_UNUSED_MODELS and time.monotonic() < self._next_new_s:
            model = self._others = self._others or _other_models(bus)
        else:
            own_name, hash = adoption.identify()
            properties = {**adoption.properties, **({"path": path} if (path := adoption.path()) else {})}
            info = bus.describe_model(name or own_name, hash, properties)
            model = TappedModel(bus, key, info, adoption.shared)
            self._next_new_s = time.monotonic() + NEW_MODEL_PERIOD_S
            if key is not None:
                self._by_key.setdefault(key, []).append(model)
        model.instances[state] = None
        self._unused.pop(model, None)
        self._parsed_until_s.pop(model, None)
        return model

    def leave(self, state: TapState) -> None:
        model = state.model
        model.instances.pop(state, None)
        if model.instances or model.is_mixed:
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
            model.free_parsed()

    def _forget(self, model: TappedModel) -> None:
        self._unused.pop(model, None)
        if model.instances:
            return
        if remaining := [other for other in self._by_key.pop(model.key, ()) if other is not model]:
            self._by_key[model.key] = remaining
        model.free_parsed()
        model.publisher.close()

    def _free_parsed(self) -> None:
        """A parsed model may hold its weights, which the program has let go of."""
        now_s, deadlines = time.monotonic(), list(self._parsed_until_s.items())
        for position, (model, deadline_s) in enumerate(deadlines):
            is_surplus = position < len(deadlines) - MAX_UNUSED_PARSED
            if (is_surplus or deadline_s <= now_s) and self._parsed_until_s.pop(model, None) is not None:
                model.free_parsed()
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


def _has_room(model: TappedModel, state: TapState) -> bool:
    others = list(model.instances)
    return not others or not (state.is_alone or others[0].is_alone)


def _other_models(bus: Bus) -> TappedModel:
    _log.warning(
        "%d models have come and gone; most further ones count as %s", MANY_UNUSED_MODELS, OTHER_MODELS
    )
    return TappedModel(bus, OTHER_MODELS, bus.describe_model(OTHER_MODELS), {})
