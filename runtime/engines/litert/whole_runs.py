"""Publishes the calls of a LiteRT object as whole runs, which needs no knowledge of its model."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, cast

from instrument import Bus, EventType, Probe, Publisher, raise_if_interruption
from runtime.engines.adoption import Adoption
from runtime.engines.description import ModelDescription
from runtime.engines.litert.input_shapes import Shapes, compiled_model_shapes
from runtime.engines.litert.stand_in import StandIn
from runtime.errors import PlanError
from runtime.executors.base import timing_subgraph
from runtime.planning.plans import FUSED
from runtime.tapping.twin import TENSORS

_log = logging.getLogger("optap")

TIMES = int(EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT)


class WholeRunAdoption(Adoption):
    """Puts a stand-in for the native object that the target keeps under `attribute`."""

    _ask_shapes: Callable[..., Shapes] = staticmethod(compiled_model_shapes)

    def __init__(self, target: object, attribute: str, why_opaque: str) -> None:
        self._target, self._attribute = weakref.ref(target), attribute
        self._name, self._hash = "model", ""
        self._why_untimed = self._why_no_tensors = why_opaque
        self._has_warned = self._is_cold = self._is_resized = False
        self._shapes: dict[tuple[Any, ...], Shapes] = {}
        """Those of each entry point's inputs, until one is resized."""

    def identify(self) -> tuple[str, str]:
        return self._name, self._hash

    def describe(self) -> ModelDescription:
        return ModelDescription(self._name, self._hash, notes=self._notes())

    def install(self, publisher: Publisher) -> None:
        self._publisher, target = publisher, self._target()
        inner = getattr(target, self._attribute)
        stand_in = StandIn(inner, self._overrides(inner))
        self._stand_in = weakref.ref(stand_in)
        setattr(target, self._attribute, stand_in)

    def ready_for(self, wants: int, wants_live: int) -> None:
        if wants & TENSORS and not wants & TIMES and self._why_no_tensors:
            raise self._no_tensors()
        if wants & TIMES and self._why_untimed:
            problem = f"the operators of {self._name} are not timed, only whole runs: {self._why_untimed}"
            if not wants & ~TIMES:
                raise PlanError(problem)
            if not self._has_warned:
                self._has_warned = True
                _log.warning("%s", problem)

    def remove(self) -> None:
        if stand_in := self._stand_in():
            inner, target = stand_in.retire(), self._target()
            if getattr(target, self._attribute, None) is stand_in:
                setattr(target, self._attribute, inner)

    def _overrides(self, inner: Any) -> dict[str, Callable[..., Any]]:
        runs = {name: self._publishing(inner, name) for name in dir(inner) if name.startswith("Run")}
        return runs | {name: self._resizing(inner, name) for name in dir(inner) if name.startswith("Resize")}

    def _resizing(self, inner: Any, name: str) -> Callable[..., Any]:
        owner = weakref.ref(inner)

        def resize(*arguments: Any) -> Any:
            self._is_resized, self._shapes = True, {}
            return getattr(owner(), name)(*arguments)

        return resize

    def _shapes_of(self, owner: Callable[[], Any], entry: tuple[Any, ...]) -> Shapes:
        """`entry` holds the argument that says which entry point runs, if there is one."""
        try:
            return self._shapes.get(entry) or self._shapes.setdefault(
                entry, self._ask_shapes(owner(), *entry)
            )
        except Exception as error:  # the call itself tells the application what is wrong
            raise_if_interruption(error)
            return ()

    def _publishing(self, inner: Any, name: str) -> Callable[..., Any]:
        owner = weakref.ref(inner)
        publisher, observe = self._publisher, self._observe
        bus, admit, unobserved = publisher.bus, publisher.admit, publisher.unobserved
        count_inference = cast(Bus, bus).counters.count_inference

        def call(*arguments: Any) -> Any:
            return getattr(owner(), name)(*arguments)

        def run(*arguments: Any) -> Any:
            count_inference()
            is_cold, self._is_cold = self._is_cold, False
            if bus.idle:
                return getattr(owner(), name)(*arguments)
            if probe := admit():
                try:
                    probe.cold, probe.input_shapes = is_cold, self._shapes_of(owner, arguments[:1])
                    return observe(probe, call, arguments)
                except BaseException:
                    probe.finish(failed=True)
                    raise
            start_ns, failed = perf_counter_ns(), True
            try:
                result, failed = call(*arguments), False
                return result
            finally:
                unobserved(perf_counter_ns() - start_ns, failed=failed)

        return run

    def _observe(self, probe: Probe, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Serve one observed call, and finish the probe if it succeeds."""
        if probe.wants & TENSORS:
            probe.refuse(TENSORS, self._no_tensors())
        probe.set_plan(FUSED, cold=probe.cold)
        with probe, timing_subgraph(probe, probe.wants, probe.subgraph):
            return call(*arguments)

    def _no_tensors(self) -> PlanError:
        return PlanError(f"the tensors of {self._name} cannot be read through a tap: {self._why_no_tensors}")

    def _notes(self) -> list[str]:
        notes = {
            "Its operators are not timed": self._why_untimed,
            "Its tensors cannot be read": self._why_no_tensors,
        }
        return [f"{what}: {why}." for what, why in notes.items() if why]
