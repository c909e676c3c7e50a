"""The twin that gives tensors, and the check that lets any twin give the answer.

A twin answers only once it is shown to do the serving plan's arithmetic. XNNPACK merges some neighbouring
operators into kernels that round differently, and equal outputs on a few inputs prove nothing. So for each
shape of input, the first request runs on both plans with their clocks on. If the two used the same kernels,
apart from exact ones, the twin answers from then on. Otherwise both always run.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import is_

from instrument import EventType, FloatBlock, Probe
from runtime.engines.litert.clock import COUNT, IS_ON, Clock, Node
from runtime.model.describing import taps_of
from runtime.model.graph import Array, Model
from runtime.model.region import Region
from runtime.plans import Inputs, Plan, WholeModel, WholeModelPlan
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.job import Job, Values

_TENSORS = int(EventType.TENSOR_EVENT)
Calls = dict[tuple[int, int], deque[tuple[list[bytes], list[Array]]]]
"""By subgraph and operator, the inputs and outputs of each call in one request."""
_log = logging.getLogger("optap")

_EXACT_KERNELS = ("Clamp", "Copy", "Constant Pad", "Slice", "Static ", "Fuse Dims", "Split Dims", "Transpose")
_EXACT_OPERATORS = {"DEQUANTIZE": 6, "RESHAPE": 22, "DENSIFY": 124}  # with their builtin codes
_MAX_VERDICTS = 1024

Kernels = Counter[Hashable]


class TappedPlan(WholeModelPlan):
    """Fused, with every operator's outputs made outputs of the model.

    Only entry subgraphs are tapped: an engine hides what is in a branch.
    """

    def __init__(self, model: Model, folded: Model, load: Callable[[Model], WholeModel | None]) -> None:
        subgraphs = list(model.subgraphs)
        self._routes = {}
        """For each entry subgraph: its group, their places in inputs + outputs, and how many answers."""
        for index in model.entry_subgraphs:
            subgraph = subgraphs[index]
            taps = taps_of(subgraph, folded.subgraphs[index].operators, with_inputs=True)
            known = {*subgraph.inputs, *subgraph.outputs}
            outputs = (*subgraph.outputs, *(i for i in taps.tensors if i not in known))
            places = {tensor: place for place, tensor in enumerate((*subgraph.inputs, *outputs))}
            self._routes[index] = taps.group, [places[i] for i in taps.tensors], len(subgraph.outputs)
            subgraphs[index] = replace(subgraph, outputs=outputs)
        whole = load(replace(model, subgraphs=tuple(subgraphs), content=None))
        assert whole is not None
        super().__init__(whole)
        self._call = whole.run_borrowed
        self._last_outputs: list[Array] = []
        self._tail: FloatBlock | None = None

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        return self._run(request, probe, None)

    def run_if_accepted(self, request: Inputs, probe: Probe, accepts: Callable[[list[Array]], bool]) -> None:
        self._run(request, probe, accepts)

    def _run(
        self, request: Inputs, probe: Probe | None, accepts: Callable[[list[Array]], bool] | None
    ) -> list[Array]:
        (subgraph, inputs), outputs = request, super().run(request, probe)
        group, places, answers = self._routes[subgraph]
        if probe and probe.wants & _TENSORS and (not accepts or accepts(outputs[:answers])):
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


class SharedCalls:
    """Calls a user's kernel once for a request, even if both a twin and the serving plan run that request.

    The twin notes each call. The serving plan takes the noted outputs wherever its inputs are the same.
    """

    def __init__(self) -> None:
        self._current: ContextVar[tuple[Calls, bool] | None] = ContextVar("optap calls", default=None)
        """The calls of the request at hand, and whether they are being noted."""

    def run(self, calls: Calls, run: Callable[[], list[Array]], *, is_noting: bool) -> list[Array]:
        """Call `run`, whose jobs note their calls in `calls` or else take them from there."""
        token = self._current.set((calls, is_noting))
        try:
            return run()
        finally:
            self._current.reset(token)

    def cover(self, job: Job) -> None:
        """Make a job of one operator take part."""
        job.wrap(partial(self._call, job.region, job.values))

    def _call(self, region: Region, values: Values, run: Callable[[], None]) -> None:
        if (current := self._current.get()) is None:
            run()
            return
        calls, is_noting = current
        noted = calls[region.subgraph.index, region.operators[0].index]
        inputs = [values[tensor].tobytes() for tensor in region.inputs]
        if not is_noting and noted and (call := noted.popleft())[0] == inputs:
            values.update(zip(region.outputs, call[1], strict=True))
            return
        run()
        if is_noting:
            noted.append((inputs, [values[tensor].copy() for tensor in region.outputs]))


def run_listing_kernels(
    plan: Plan, request: Inputs, run: Callable[[], list[Array]]
) -> tuple[list[Array], Kernels]:
    """Call `run`, which runs the request on `plan`. Return its outputs, and the kernels that may round."""
    clocks, kernels = list[Clock](), Kernels()
    if isinstance(plan, WholeModelPlan) and (clock := getattr(plan.whole, "clock", None)):
        clocks.append(clock)
    elif isinstance(plan, ExecutorPlan):
        for job in plan.executors[request[0]].jobs:
            indexes = [operator.index for operator in job.region.operators]
            if clock := getattr(job.kernel, "clock", None):
                clocks.append(clock)
            elif job.backend == "numpy":  # it computes each operator on its own
                kernels.update((job.backend, index) for index in indexes)
            else:  # it may merge those that it is given
                kernels[job.backend, tuple(indexes)] += 1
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


def can_be_checked(model: Model, folded: Model | None) -> bool:
    """Whether its kernels depend on shapes alone, and the constants of a `folded` twin are exact."""
    kept = {(subgraph.index, operator.index) for subgraph, operator in (folded or model).operators()}
    return not any(
        operator.calls
        or ((subgraph.index, operator.index) not in kept and operator.type not in _EXACT_OPERATORS)
        for subgraph, operator in model.operators()
    )


def are_identical(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return [(a.shape, a.tobytes()) for a in first] == [(b.shape, b.tobytes()) for b in second]


class CheckedTwin(Plan):
    """Wraps a twin of a model without state.

    All its instances share `verdicts`, which is None if none can be had.
    """

    def __init__(
        self, twin: Plan, title: str, verdicts: dict[Hashable, bool] | None, shared_calls: SharedCalls | None
    ) -> None:
        self._twin, self._title, self._verdicts, self._shared_calls = twin, title, verdicts, shared_calls
        self.publishes = twin.publishes

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        key = request[0], *[array.shape for array in request[1]]
        verdict = False if self._verdicts is None else self._verdicts.get(key)
        self.gives_answer, self.witness = bool(verdict), None
        if verdict:
            outputs: list[Array] = self._twin.run(request, probe)
            return outputs
        run: Callable[[], list[Array]] = partial(self._twin.run, request, probe)
        calls: Calls = defaultdict(deque)
        if self._shared_calls:
            run = partial(self._shared_calls.run, calls, run, is_noting=True)
        if verdict is None:
            outputs, kernels = run_listing_kernels(self._twin, request, run)
        else:
            outputs, kernels = run(), None
        self.witness = partial(self._serve, key, outputs, kernels, calls)
        return outputs

    def _serve(
        self,
        key: Hashable,
        outputs: list[Array],
        kernels: Kernels | None,
        calls: Calls,
        serving: Plan,
        request: Inputs,
    ) -> list[Array]:
        run: Callable[[], list[Array]] = partial(serving.run, request, None)
        if self._shared_calls:
            run = partial(self._shared_calls.run, calls, run, is_noting=False)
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
