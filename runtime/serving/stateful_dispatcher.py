"""Serves a model that remembers something between runs."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from instrument.core.events import ModelInfo
from instrument.core.runs import Frame
from instrument.errors import UsageError
from runtime.engines.litert.engine import Planner
from runtime.graph.model import Array
from runtime.planning.plans import Plan
from runtime.serving.dispatcher import Dispatcher
from runtime.serving.state_keeper import StateKeeper


class StatefulDispatcher(Dispatcher):
    """One run at a time, and the state follows the runs from plan to plan."""

    def __init__(self, planner: Planner, info: ModelInfo) -> None:
        super().__init__(planner, info, max_instances=1)
        self._state = StateKeeper(planner.model, self._fused.first)
        self._turn = threading.RLock()
        self._is_running = False

    def run(self, subgraph: int, inputs: Sequence[Array], frame: Frame | None = None) -> list[Array]:
        with self._turn:
            self._refuse_inside_run()
            self._is_running = True
            try:
                self._state.follow_shapes(subgraph, inputs)
                if frame is None or not frame.mask:
                    return self._run_fused(subgraph, inputs)
                return super().run(subgraph, inputs, frame)
            finally:
                self._is_running = False

    def reset_state(self) -> None:
        with self._turn:
            self._refuse_inside_run()
            if self.planner.why_state_is_fixed:
                self._pools[self._fused.name] = self._fused = self._new_pool(self._fused.name)
                self._state = StateKeeper(self.planner.model, self._fused.first)
            else:
                self._state.reset()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._turn, self._is_running = threading.RLock(), False

    def _refuse_inside_run(self) -> None:
        if self._is_running:
            raise UsageError(
                "a model with state cannot be run or reset from inside its own run; use on_run_end"
            )

    def _hand_state_to(self, plan: Plan, as_copy: bool) -> None:
        if as_copy:
            self._state.move_to(self._fused.first)
            self._state.copy_to(plan)
        else:
            self._state.move_to(plan)
