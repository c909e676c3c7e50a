"""Gives each run the cheapest plan that serves its audience, and sees that the answer stays the same."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from functools import partial
from time import perf_counter_ns

from instrument.core.events import COSTLY_TYPES, EventType, ModelInfo
from instrument.core.runs import Frame
from instrument.forking import renew_after_fork
from runtime.engines.litert.engine import Planner
from runtime.errors import InferenceError, PlanError
from runtime.graph.model import Array
from runtime.planning.agreement import Agreement
from runtime.planning.plans import KERNELS, Plan, engine_failure
from runtime.serving.pool import PlanPool

_log = logging.getLogger("optap")

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)
_KERNELS = int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TENSORS = int(EventType.TENSOR_EVENT)
_TRIALS = int(EventType.TRIAL_EVENT)

# A plan is cold after this long at rest, or after this many runs in a row on another plan.
_COLD_AFTER_NS = 1_000_000_000
_COLD_AFTER_RUNS = 2


class Dispatcher:
    """Serves a stateless model: runs go side by side, each on an instance of its own."""

    def __init__(
        self, planner: Planner, info: ModelInfo, max_instances: int = max(8, os.cpu_count() or 1)
    ) -> None:
        self.info = info
        self.planner = planner
        self._max_instances = max_instances
        self._fused = self._new_pool(planner.serving_plan)
        self._pools: dict[str, PlanPool | PlanError] = {self._fused.name: self._fused}
        self._plan_names: dict[int, str] = {}  # by mask
        self._agreements: dict[str, Agreement] = {}
        self._building = threading.Lock()
        self._last_pool = self._fused
        self._runs_in_a_row = 0
        self._warm_pools = {self._fused}
        self._is_kernels_turn = False
        self._has_kernels = True
        renew_after_fork(self)

    def ready_for(self, mask: int) -> None:
        """Build the plans for an audience with this mask, if they are new. Raises PlanError."""
        if mask & _KERNELS:
            self._kernels_pool()
        self._pool_for(mask)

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
            call = plan.callers.get(subgraph)
            try:
                return call(inputs) if call else plan.run(subgraph, inputs, 0)
            except Exception as error:
                if call:
                    raise engine_failure(error) from error
                raise
            finally:
                plan.last_run_ns = perf_counter_ns()
                pool.idle.append(plan)
                if pool.waiting:
                    pool.wake()
        try:
            pool = self._pool_for(frame.mask)
            if (
                frame.mask & _KERNELS
                and self._is_for_kernels(frame.mask)
                and (kernels := self._kernels_pool())
            ):
                return self._run_kernels(kernels, subgraph, inputs, frame)
            if pool is not self._fused:
                return self._run_observed(pool, subgraph, inputs, frame)
        except PlanError as error:
            self._turn_away(frame, error)
            frame.mask &= ~COSTLY_TYPES
        return self._run_fused(subgraph, inputs, frame)

    def reset_state(self) -> None:
        """There is none."""

    def _after_fork(self) -> None:
        # An engine's worker threads do not come along, and one that is called without them may hang.
        config, self._building = self.planner.config, threading.Lock()
        has_threads = max(config.threads, config.xnnpack_threads or 1, config.litert_threads or 1) > 1
        for pool in self._pools.values():
            if isinstance(pool, PlanPool):
                pool.after_fork(drops_instances=has_threads)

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

    def _pool_for(self, mask: int) -> PlanPool:
        name = self._plan_names.get(mask) or self._plan_names.setdefault(mask, self.planner.plan_for(mask))
        pool = self._pools.get(name)
        return pool if isinstance(pool, PlanPool) else self._pool_named(name)

    def _pool_named(self, name: str) -> PlanPool:
        if name not in self._pools:
            with self._building:
                if name not in self._pools:
                    self._pools[name] = self._new_observed_pool(name)
        pool = self._pools[name]
        if isinstance(pool, PlanError):
            raise pool.with_traceback(None)
        return pool

    def _kernels_pool(self) -> PlanPool | None:
        try:
            return self._pool_named(KERNELS) if self._has_kernels else None
        except PlanError as error:
            self._give_up_kernels(error)
            return None

    def _give_up_kernels(self, error: PlanError) -> None:
        """Kernels are an extra: those who asked keep their subscriptions, and their other events."""
        if self._has_kernels:
            self._has_kernels = False
            _log.warning("carrying on without delegate kernel events: %s", error)

    def _is_for_kernels(self, mask: int) -> bool:
        """Operators and kernels take turns, and trials come before both."""
        if mask & _OPERATORS:
            self._is_kernels_turn = not self._is_kernels_turn
        return not mask & _TRIALS and (self._is_kernels_turn or not mask & _OPERATORS)

    def _run_kernels(
        self, pool: PlanPool, subgraph: int, inputs: Sequence[Array], frame: Frame
    ) -> list[Array]:
        mask = frame.mask
        if mask & _TENSORS:  # a partition hides them, and a range must not miss a run
            frame.mask = _TENSORS
            try:
                self._run_observed(self._pool_for(_TENSORS), subgraph, inputs, frame)
            finally:
                frame.mask = mask
        try:
            return self._run_observed(pool, subgraph, inputs, frame)
        except PlanError as error:  # one more instance could not be built
            self._give_up_kernels(error)
            return self._run_fused(subgraph, inputs, frame)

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
            if pool.name == KERNELS:
                self._give_up_kernels(broken)
            else:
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
            if self._runs_in_a_row >= _COLD_AFTER_RUNS:
                self._warm_pools = {self._last_pool}
            was_displaced = pool not in self._warm_pools
            self._warm_pools.add(pool)
            self._last_pool, self._runs_in_a_row = pool, 1
        if frame is not None:
            frame.plan = pool.name
            frame.cold = was_displaced or perf_counter_ns() - plan.last_run_ns > _COLD_AFTER_NS
        return plan

    def _hand_state_to(self, plan: Plan, as_copy: bool) -> None:
        """There is none."""
