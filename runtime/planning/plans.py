"""A plan is one way to run a model, built and ready. It serves one run at a time."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from instrument import Bus, EventType, Status
from instrument.core.events import SUBGRAPH_TAG
from runtime.backends.base import Engine
from runtime.errors import InferenceError
from runtime.graph.model import Array
from runtime.graph.state import State

FUSED = "fused"
TAPPED = "tapped"
STEPWISE = "stepwise"
PROFILING = "profiling"
KERNELS = "kernels"

_DEFAULT = int(EventType.DEFAULT)


class Plan(ABC):
    is_repeatable: bool = False
    """Running a request twice has no effect but on the plan's state: it calls none of the user's code."""

    last_run_ns: float = -math.inf

    callers: Mapping[int, Callable[[Sequence[Array]], list[Array]]] = MappingProxyType({})
    """By subgraph, a quicker `run` with no events, whose exceptions are the engine's own."""

    @abstractmethod
    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        """The outputs, which the caller owns. `mask` holds the event types to publish."""

    @abstractmethod
    def read_state(self) -> State: ...

    @abstractmethod
    def write_state(self, state: State) -> None: ...


class EnginePlan(Plan):
    """The fused plan of a model that lies on one backend: one call into its engine."""

    def __init__(self, engine: Engine, bus: Bus, *, is_repeatable: bool, entries: Sequence[int] = ()) -> None:
        """`entries` are the subgraphs to have `callers` for."""
        self.callers = {subgraph: engine.caller_of(subgraph) for subgraph in entries}
        self.is_repeatable = is_repeatable
        self._engine = engine
        self._call = engine.run
        self._bus = bus

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        handle = (
            self._bus.begin_event(SUBGRAPH_TAG, EventType.DEFAULT, 0, subgraph) if mask & _DEFAULT else None
        )
        try:
            outputs = self._call(subgraph, inputs)
        except BaseException as error:
            self._bus.end_event(handle, status=Status.ERROR)
            if isinstance(error, Exception):
                raise engine_failure(error) from error
            raise
        if handle:
            self._bus.end_event(handle)
        return outputs

    def read_state(self) -> State:
        return self._engine.read_state()

    def write_state(self, state: State) -> None:
        self._engine.write_state(state)


def engine_failure(error: Exception) -> InferenceError:
    return InferenceError(f"the run failed: {error}")
