"""Carries a model's state from plan to plan."""

from __future__ import annotations

from collections.abc import Sequence

from instrument.core.events import Shape
from runtime.graph.model import Array, Model
from runtime.graph.state import VariableKey
from runtime.planning.plans import Plan


class StateKeeper:
    """Knows which plan holds the current state. Its caller lets one run through at a time."""

    def __init__(self, model: Model, fresh_plan: Plan) -> None:
        self._holder = fresh_plan
        self._initial = fresh_plan.read_state()
        self._shapes: dict[int, list[Shape]] = {
            s.index: [s.tensors[i].shape for i in s.inputs] for s in model.subgraphs
        }

    def move_to(self, plan: Plan) -> None:
        if plan is not self._holder:
            self.copy_to(plan)
            self._holder = plan

    def copy_to(self, plan: Plan) -> None:
        plan.write_state(self._holder.read_state())

    def reset(self) -> None:
        self._holder.write_state(self._initial)

    def follow_shapes(self, subgraph: int, inputs: Sequence[Array]) -> None:
        """Clear the subgraph's variable tensors when its input shapes change, as LiteRT does."""
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes[subgraph]:
            self._shapes[subgraph] = shapes
            self._holder.write_state(
                {
                    k: v
                    for k, v in self._initial.items()
                    if isinstance(k, VariableKey) and k.subgraph == subgraph
                }
            )
