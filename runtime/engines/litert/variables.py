"""Clears variable tensors as LiteRT does, whichever plan runs a request."""

from __future__ import annotations

from instrument import Probe
from runtime.model.graph import Array, Model, Shape
from runtime.model.state import State, VariableKey
from runtime.plans import Plan, Request

Shapes = dict[int, list[Shape]]


class ClearingPlan(Plan):
    """Wraps a new plan. When a subgraph's input shapes change, its variable tensors start again.

    The last shapes are part of the state, since the run before may have been on another plan.
    """

    def __init__(self, plan: Plan, model: Model) -> None:
        self.inner = plan
        self._initial: State = plan.read_state()
        self._shapes: Shapes = {s.index: [s.tensors[i].shape for i in s.inputs] for s in model.subgraphs}

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        subgraph, shapes = request[0], [array.shape for array in request[1]]
        if shapes != self._shapes[subgraph]:
            own = [key for key in self._initial if isinstance(key, VariableKey) and key.subgraph == subgraph]
            self.inner.write_state({key: self._initial[key] for key in own})
            self._shapes[subgraph] = shapes
        outputs: list[Array] = self.inner.run(request, probe)
        return outputs

    def read_state(self) -> tuple[State, Shapes]:
        return self.inner.read_state(), dict(self._shapes)

    def write_state(self, state: tuple[State, Shapes]) -> None:
        self.inner.write_state(state[0])
        self._shapes = dict(state[1])
