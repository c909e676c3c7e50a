"""Gives each run the cheapest plan that serves its audience, and sees that the answer stays the same."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import partial
from time import perf_counter_ns

from instrument.errors import UsageError
from instrument.events import COSTLY_TYPES, ModelInfo
from instrument.runs import Frame
from runtime.errors import InferenceError, PlanError
from runtime.graph.model import Array
from runtime.planning.agreement import Agreement
from runtime.planning.planner import Planner
from runtime.planning.plans import Plan
from runtime.planning.pool import PlanPool
from runtime.planning.state_keeper import StateKeeper

# A plan is cold after this long at rest, or after this many runs in a row on another plan.
_COLD_AFTER_NS = 1_000_000_000
_COLD_AFTER_RUNS = 2


class Dispatcher:
    """Serves a stateless model: runs go side by side, each on an instance of its own."""

    def __init__(
        self, planner: Planner, info: ModelInfo, max_instances: int = max(8, os.cpu_count() or 1)
    ) -> None:
        self.info = info
        self._plan_names: dict[int, str] = {}
        self.planner = planner
        self._max_instances = max_instances
        self._fused = self._new_pool(planner.serving_plan)
        self._pools: dict[str, PlanPool | PlanError] = {self._fused.name: self._fused}
        self._agreements: dict[str, Agreement] = {}
        self._building = threading.Lock()
        self._last_pool = self._fused
        self._runs_in_a_row = 0

    def ready_for(self, mask: int) -> PlanPool:
        """The plan for an audience with this mask, built now if it is new. Raises PlanError."""
        name = self._plan_names.get(mask) or self._plan_names.setdefault(mask, self.planner.plan_for(mask))
        if name not in self._pools:
            with self._building:
                if name not in self._pools:
                    self._pools[name] = self._new_observed_pool(name)
        pool = self._pools[name]
        if isinstance(pool, PlanError):
            raise pool.with_traceback(None)
        return pool

    def run(self, subgraph: int, inputs: Sequence[Array], frame: Frame | None = None) -> list[Array]:
        if frame is None or not frame.mask:
            # `_run_fused`, written out: nearly all runs come this way, and on a small model each call shows.
            pool = self._fused
            if pool is not self._last_pool:
                return self._run_fused(subgraph, inputs)
            self._runs_in_a_row += 1
            try:
                plan = pool.idle.pop()
            except IndexError:
                plan = pool.take()
            try:
                return plan.run(subgraph, inputs, 0)
            finally:
                pool.give_back(plan)
        try:
            pool = self.ready_for(frame.mask)
            if pool is not self._fused:
                return self._run_observed(pool, subgraph, inputs, frame)
        except PlanError as error:
            self._turn_away(frame, error)
            frame.mask &= ~COSTLY_TYPES
        return self._run_fused(subgraph, inputs, frame)

    def reset_state(self) -> None:
        """There is none."""

    def _new_pool(self, name: str) -> PlanPool:
        return PlanPool(name, partial(self.planner.build, name), self._max_instances)

    def _new_observed_pool(self, name: str) -> PlanPool | PlanError:
        try:
            pool = self._new_pool(name)
        except PlanError as error:
            return error
        if self._fused.first.is_repeatable:
            agreement = self._agreements[name] = Agreement(self.planner.model, name)
            agreement.rehearse(self.planner.build(self._fused.name), pool.first)
        return pool

    def _run_fused(self, subgraph: int, inputs: Sequence[Array], frame: Frame | None = None) -> list[Array]:
        plan = self._take(self._fused, frame)
        try:
            self._hand_state_to(plan, False)
            return plan.run(subgraph, inputs, frame.mask if frame else 0)
        finally:
            self._fused.give_back(plan)

    def _run_observed(
        self, pool: PlanPool, subgraph: int, inputs: Sequence[Array], frame: Frame
    ) -> list[Array]:
        agreement = self._agreements.get(pool.name)
        plan = self._take(pool, frame)
        is_trial = agreement is not None and agreement.wants_trial(frame.cold)
        try:
            self._hand_state_to(plan, is_trial)
            outputs = plan.run(subgraph, inputs, frame.mask)
        except InferenceError as error:
            if agreement is None or (self.planner.is_stateful and not is_trial):
                raise  # the run has had effects, and cannot be repeated
            answer = self._run_fused(subgraph, inputs)  # raises if the request itself is at fault
            broken = PlanError(f"the {pool.name} plan fails where the fused plan runs: {error}")
            self._pools[pool.name] = broken
            self._turn_away(frame, broken)
            return answer
        finally:
            pool.give_back(plan)
        if agreement is None or not is_trial:
            return outputs
        answer = self._run_fused(subgraph, inputs)
        agreement.compare(answer, outputs)
        return answer

    def _turn_away(self, frame: Frame, error: PlanError) -> None:
        """Give the error to those in this run who wanted what the serving plan cannot give."""
        assert frame.run is not None
        for subscription in frame.run.weights:
            if self.planner.plan_for(subscription.mask) != self._fused.name:
                subscription.fail(error)

    def _take(self, pool: PlanPool, frame: Frame | None) -> Plan:
        plan = pool.take()
        was_displaced = False
        if pool is self._last_pool:
            self._runs_in_a_row += 1
        else:
            was_displaced = self._runs_in_a_row >= _COLD_AFTER_RUNS
            self._last_pool, self._runs_in_a_row = pool, 1
        if frame is not None:
            frame.plan = pool.name
            frame.cold = was_displaced or perf_counter_ns() - plan.last_run_ns > _COLD_AFTER_NS
        return plan

    def _hand_state_to(self, plan: Plan, as_copy: bool) -> None:
        """There is none."""


class StatefulDispatcher(Dispatcher):
    """Serves a model with state: one run at a time, and the state follows the runs from plan to plan."""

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
