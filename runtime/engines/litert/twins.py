"""The tapped plan: fused, with every operator's outputs made outputs of the model."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

from instrument import EventType, FloatBlock, Probe
from runtime.engines.litert.clock import COUNT, IS_ON, Clock, Node
from runtime.model.describing import taps_of
from runtime.model.graph import Array, Model
from runtime.plans import Inputs, Plan, WholeModel, WholeModelPlan
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.function_sequence import Function
from runtime.stepwise.job import Job

_TENSORS = int(EventType.TENSOR_EVENT)


class Tapping:
    """`model` is the one to load. Only entry subgraphs are tapped: an engine hides what is in a branch."""

    def __init__(self, whole: Model, folded: Model) -> None:
        subgraphs = list(whole.subgraphs)
        self.routes = {}
        """For each entry subgraph: its group, their places in inputs + outputs, and how many answers."""
        for index in whole.entry_subgraphs:
            subgraph = subgraphs[index]
            taps = taps_of(subgraph, folded.subgraphs[index].operators, with_inputs=True)
            known = {*subgraph.inputs, *subgraph.outputs}
            outputs = (*subgraph.outputs, *(i for i in taps.tensors if i not in known))
            places = {tensor: place for place, tensor in enumerate((*subgraph.inputs, *outputs))}
            self.routes[index] = taps.group, [places[i] for i in taps.tensors], len(subgraph.outputs)
            subgraphs[index] = replace(subgraph, outputs=outputs)
        self.model = replace(whole, subgraphs=tuple(subgraphs), content=None)


class TappedPlan(WholeModelPlan):
    def __init__(self, whole: WholeModel, tapping: Tapping) -> None:
        super().__init__(whole)
        self._call = whole.run_borrowed
        self._routes = tapping.routes
        self._last_outputs: list[Array] = []
        self._tail: FloatBlock | None = None

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        (subgraph, inputs), outputs = request, super().run(request, probe)
        group, places, answers = self._routes[subgraph]
        if probe and probe.wants & _TENSORS:
            arrays = list(map([*inputs, *outputs].__getitem__, places))
            last = self._last_outputs
            if len(outputs) != len(last) or not all(map(is_, outputs, last)):
                self._last_outputs, self._tail = list(outputs), None
            elif self._tail is None:
                self._tail = _tail_of(arrays, places, len(inputs))
            probe.tensors(group, arrays, self._tail)
        return [output.copy() for output in outputs[:answers]]


def _tail_of(arrays: Sequence[Array], places: Sequence[int], input_count: int) -> FloatBlock:
    start = len(arrays)
    while start and places[start - 1] >= input_count and FloatBlock.takes(arrays[start - 1]):
        start -= 1
    return FloatBlock(arrays[start:])


Calls = dict[tuple[int, int], deque[tuple[list[bytes], list[Array]]]]
"""By subgraph and operator, the inputs and outputs of each call in one request."""


class Replay:
    """The twin notes each call. The serving plan takes the noted outputs wherever its inputs are the same."""

    def __init__(self) -> None:
        self.current: ContextVar[tuple[Calls, bool] | None] = ContextVar("optap replay", default=None)
        """The calls of the request at hand, and whether they are being noted."""

    @staticmethod
    def new_calls() -> Calls:
        return defaultdict(deque)

    def recording(self, calls: Calls, run: Callable[[], list[Array]], is_noting: bool = True) -> list[Array]:
        token = self.current.set((calls, is_noting))
        try:
            return run()
        finally:
            self.current.reset(token)

    def replaying(self, calls: Calls, run: Callable[[], list[Array]]) -> list[Array]:
        return self.recording(calls, run, False)

    def cover(self, job: Job) -> None:
        """Make a job of one operator take part."""
        job.sequence.wrap(lambda function: _Covered(self, job, function))


class _Covered(Function):
    def __init__(self, replay: Replay, job: Job, function: Function) -> None:
        self._current, self._function, self._region, self._values = (
            replay.current,
            function,
            job.region,
            job.values,
        )

    def run(self) -> None:
        if (current := self._current.get()) is None:
            self._function.run()
            return
        (calls, is_noting), region, values = current, self._region, self._values
        noted = calls[region.subgraph.index, region.operators[0].index]
        inputs = [values[tensor].tobytes() for tensor in region.inputs]
        if not is_noting and noted and (call := noted.popleft())[0] == inputs:
            values.update(zip(region.outputs, call[1], strict=True))
            return
        self._function.run()
        if is_noting:
            noted.append((inputs, [values[tensor].copy() for tensor in region.outputs]))


_log = logging.getLogger("optap")

_EXACT_KERNELS = ("Clamp", "Copy", "Constant Pad", "Slice", "Static ", "Fuse Dims", "Split Dims", "Transpose")
_EXACT_OPERATORS = {"DEQUANTIZE": 6, "RESHAPE": 22, "DENSIFY": 124}  # with their builtin codes
_MAX_VERDICTS = 1024

Kernels = Counter[Hashable]


def run_listing_kernels(
    plan: Plan, request: Inputs, run: Callable[[], list[Array]]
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

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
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
        request: Inputs,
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
