"""Lets a twin give the answer only once it is shown to do the serving plan's arithmetic.

XNNPACK merges some neighbouring operators into kernels that round differently, and equal outputs on a few
inputs prove nothing. So for each shape of input, the first request runs on both plans with their clocks on.
If the two used the same kernels, apart from exact ones, the twin answers from then on. Otherwise both always
run.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from instrument import Probe
from runtime.engines.litert.clock import COUNT, IS_ON, Clock, Node
from runtime.engines.litert.replay import Replay
from runtime.model.graph import Array, Model
from runtime.plans import Plan, Request, WholeModelPlan
from runtime.stepwise.executor_plan import ExecutorPlan

_log = logging.getLogger("optap")

_EXACT_KERNELS = ("Clamp", "Copy", "Constant Pad", "Slice", "Static ", "Fuse Dims", "Split Dims", "Transpose")
_EXACT_OPERATORS = {"DEQUANTIZE": 6, "RESHAPE": 22, "DENSIFY": 124}  # with their builtin codes
_MAX_VERDICTS = 1024

Kernels = Counter[Hashable]


def run_listing_kernels(
    plan: Plan, request: Request, run: Callable[[], list[Array]]
) -> tuple[list[Array], Kernels]:
    """Call `run`, which runs the request on `plan`.

    Return its outputs, and the kernels that may have rounded.
    """
    clocks, kernels = list[Clock](), Kernels()
    if isinstance(plan, WholeModelPlan) and (clock := getattr(plan.whole, "clock", None)):
        clocks.append(clock)
    elif isinstance(plan, ExecutorPlan):
        for job in plan.executors[request[0]].jobs:
            indexes = [operator.index for operator in job.region.operators]
            if clock := getattr(job.kernel, "clock", None):
                clocks.append(clock)
            else:  # numpy computes each operator on its own; another backend may merge those that it is given
                kernels.update(
                    (job.backend, i) for i in (indexes if job.backend == "numpy" else [tuple(indexes)])
                )
    else:
        kernels[plan] = 1
    try:
        for clock in clocks:
            clock.tape[COUNT], clock.tape[IS_ON] = 0, 1
        outputs = run()
    finally:
        for clock in clocks:
            clock.tape[IS_ON] = 0
    for what in (record.what for clock in clocks for record in clock.records()):
        if not isinstance(what, Node):
            kernels[what] += not what.startswith(_EXACT_KERNELS)
        elif what.partition is None and what.code not in _EXACT_OPERATORS.values():
            kernels[what.code] += 1
    return outputs, +kernels


def can_be_proved(model: Model, folded: Model | None) -> bool:
    """Whether its kernels depend on shapes alone, and the constants of a `folded` twin are exact."""
    kept = {(subgraph.index, operator.index) for subgraph, operator in (folded or model).operators()}
    return not any(
        operator.calls
        or ((subgraph.index, operator.index) not in kept and operator.type not in _EXACT_OPERATORS)
        for subgraph, operator in model.operators()
    )


def are_identical(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return [(a.shape, a.tobytes()) for a in first] == [(b.shape, b.tobytes()) for b in second]


class ProvingPlan(Plan):
    """Wraps a twin of a model without state.

    All its instances share `verdicts`, which is None if none can be had.
    """

    def __init__(
        self, twin: Plan, title: str, verdicts: dict[Hashable, bool] | None, replay: Replay | None
    ) -> None:
        self._twin, self._title, self._verdicts, self._replay = twin, title, verdicts, replay
        self.publishes = twin.publishes

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        key = request[0], *[array.shape for array in request[1]]
        verdict = False if self._verdicts is None else self._verdicts.get(key)
        self.gives_answer, self.witness = bool(verdict), None
        if verdict:
            outputs: list[Array] = self._twin.run(request, probe)
            return outputs
        run: Callable[[], list[Array]] = partial(self._twin.run, request, probe)
        calls = Replay.new_calls()
        if self._replay:
            run = partial(self._replay.recording, calls, run)
        outputs, kernels = (
            (run(), None) if verdict is False else run_listing_kernels(self._twin, request, run)
        )
        self.witness = partial(self._serve, key, outputs, kernels, calls)
        return outputs

    def _serve(
        self,
        key: Hashable,
        outputs: list[Array],
        kernels: Kernels | None,
        calls: Any,
        serving: Plan,
        request: Request,
    ) -> list[Array]:
        run: Callable[[], list[Array]] = partial(serving.run, request, None)
        if self._replay:
            run = partial(self._replay.replaying, calls, run)
        if kernels is None or self._verdicts is None:
            return run()
        answer, served_by = run_listing_kernels(serving, request, run)
        is_same = kernels == served_by and are_identical(answer, outputs)
        if not is_same and all(self._verdicts.values()):
            _log.warning(
                "%s rounds differently from the fused plan, or may: each observed run will run twice",
                self._title,
            )
        if len(self._verdicts) >= _MAX_VERDICTS:
            self._verdicts.clear()
        self._verdicts[key] = is_same
        return answer
