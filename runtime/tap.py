"""The second way in: observe a model that the application runs itself."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from instrument import Bus, EndReason, Observer, Sampler, StopRule, Subscription, UsageError
from runtime.engines.base import ModelDescription
from runtime.engines.registry import EngineRegistry
from runtime.serving.tap_state import TapState

_log = logging.getLogger("optap")

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def tap(
    target: object, *, bus: Bus | None = None, name: str | None = None, engines: EngineRegistry | None = None
) -> Tap:
    """Put an InferenceSession, an Interpreter or a torch.nn.Module on a bus. Its calls stay as they were.

    `name` is the model's name in logs. An object is on one bus at a time: a second tap shares the first
    one's, unless it names another, which closes the first.
    """
    state, earlier_taps = TapState.on(target), 0
    if state and bus not in (None, state.bus):
        _log.warning("%s was tapped already; it moves to the new bus", state.model.name)
        state.release()
    elif state and (len(state.model.instances) > 1 or state.model.is_mixed):
        earlier_taps, bus = state.taps, state.bus
        state.release()  # its observers must hear no other object
    if not state or state.is_released:
        state = TapState(target, (engines or EngineRegistry()).adopt(target), bus, name, is_alone=True)
        state.taps = earlier_taps
    state.is_alone = True
    return Tap(state)


class Tap:
    """What `tap` returns. It does not keep the object alive, and as a context manager it closes on exit."""

    def __init__(self, state: TapState) -> None:
        self.bus = state.bus
        self.publisher = state.model.publisher
        """That of its model, which the model's other instances share."""
        self._state, self._is_closed = state, False
        self._subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()
        self.has_cheap_kernels = state.adoption.has_cheap_kernels
        """Whether kernel events tell more than operator events do, for little more cost, as in PyTorch."""
        state.taps += 1

    @classmethod
    def on_instance(cls, target: object, bus: Bus, arguments: Arguments = ((), {})) -> Tap:
        """Tap an object as it is tapped already, or else as one of its model's instances on this bus.

        `arguments` are the positional and the named ones that it was constructed with, if they are known.
        """
        if not (state := TapState.on(target)):
            adoption = EngineRegistry().adopt(target)
            adoption.arguments = arguments
            try:
                state = TapState(target, adoption, bus, None, is_alone=False)
            finally:
                del adoption.arguments
        return cls(state)

    @staticmethod
    def bus_of(target: object) -> Bus | None:
        """Return the bus that an object is on, or None if it is not tapped."""
        state = TapState.on(target)
        return state.bus if state else None

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or its object is gone."""
        return self._is_closed or self._state.is_released

    @property
    def skipped_runs(self) -> int:
        """How many runs the tensor observers missed because their twin was behind or could not be fed."""
        twin = self._state.adoption.twin
        return twin.skipped_runs if twin else 0

    def attach(
        self,
        observer: Observer,
        *,
        sample: Sampler | None = None,
        until: StopRule | Sequence[StopRule] | None = None,
    ) -> Subscription:
        """As `Session.attach`: the observer hears this object alone, and leaves when the tap closes."""
        if self.closed:
            raise UsageError("the tap is closed")
        subscription = self.bus.attach(observer, sample=sample, until=until, publisher=self.publisher)
        self._state.subscriptions.add(subscription)
        self._subscriptions.add(subscription)
        if self.closed:  # meanwhile
            subscription.detach(EndReason.CLOSED)
        return subscription

    def describe(self) -> ModelDescription:
        """Describe the model. Its notes say what cannot be observed, and why."""
        return replace(self._state.adoption.describe(), name=self._state.model.name)

    def close(self) -> None:
        """Detach this tap's observers and, if it is the last, leave the object as it was. Safe to repeat.

        The runs that are waiting for the twin are finished first.
        """
        was_closed, self._is_closed = self._is_closed, True
        self._state.taps -= not was_closed
        if not self._state.taps:
            self._state.release()
        elif not was_closed and (twin := self._state.adoption.twin):
            twin.drain()
        for subscription in list(self._subscriptions):
            subscription.detach(EndReason.CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
