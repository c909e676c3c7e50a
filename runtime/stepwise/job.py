"""A job is one kernel, wired to the tensors of its subgraph. A JobGraph says which job waits for which."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import attrgetter

from instrument import OperatorInfo
from runtime.errors import InferenceError, engine_message
from runtime.model.describing import Taps, computing_type, litert_multiply_adds, taps_of
from runtime.model.graph import ABSENT, Array, Operator, Subgraph
from runtime.model.region import Region
from runtime.model.state import has_side_effects
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.function_sequence import DynamicTensorContext, Function, FunctionSequence

Values = dict[int, Array]
"""A subgraph's tensors in the current run, by index."""

Around = Callable[[Callable[[], None]], object]
"""Runs in place of a job's work, which it is given to call."""

Cost = Callable[[Operator], float]

_shapes_and_backend = attrgetter("input_shapes", "output_shapes", "backend")


def describe_operator(subgraph: Subgraph, operator: Operator, backend: str, values: Values) -> OperatorInfo:
    """With the shapes in `values`, or else the declared ones."""
    tensors = subgraph.tensors
    inputs, outputs = ([i for i in side if i != ABSENT] for side in (operator.inputs, operator.outputs))
    shapes = {i: (values[i] if i in values else tensors[i]).shape for i in (*inputs, *outputs)}
    output_shapes = tuple(shapes[i] for i in outputs)
    operands = [shapes[i] for i in inputs[:1] + [i for i in inputs[1:] if not tensors[i].is_variable]]
    multiply_adds = litert_multiply_adds(operator.type, operands, output_shapes)
    input_types, output_types = ([tensors[i].element_type for i in side[:2]] for side in (inputs, outputs))
    is_hybrid = multiply_adds and input_types == ["float32", "int8"]  # it quantizes its input as it goes
    return OperatorInfo(
        name=subgraph.operator_name(operator),
        backend=backend,
        input_shapes=tuple(shapes[i] for i in inputs),
        output_shapes=output_shapes,
        size_bytes=sum(
            values[i].nbytes if i in values else tensors[i].size_bytes for i in (*inputs, *outputs)
        ),
        is_quantized=bool(inputs) and tensors[inputs[0]].quantization is not None,
        layer=subgraph.layers.get(operator, ()),
        dtype="int8" if is_hybrid else computing_type(input_types, output_types),
        multiply_adds=multiply_adds,
    )


class _KernelCall(Function):
    def __init__(self, kernel: Kernel, region: Region, values: Values) -> None:
        self._kernel = kernel
        self._region = region
        self._values = values

    def prepare(self) -> None:
        self._kernel.prepare()

    def run(self) -> None:
        outputs, values = self._kernel.run(), self._values
        if len(outputs) != len(self._region.outputs):
            raise ValueError(f"its kernel gave {len(outputs)} outputs, not {len(self._region.outputs)}")
        for position, tensor in enumerate(self._region.outputs):
            values[tensor] = outputs[position]

    def infer_shapes(self, operator: Operator) -> None:
        inputs = [self._values[tensor] for tensor in self._region.inputs]
        self._kernel.resize(inputs)
        self._kernel.load(inputs)


class _Around(Function):
    def __init__(self, around: Around, function: Function) -> None:
        self._around = around
        self._function = function

    def run(self) -> None:
        self._around(self._function.run)


class Job:
    """One operator in a stepwise plan, or a partition of several in a fused one."""

    def __init__(self, region: Region, kernel: Kernel, backend: str, values: Values) -> None:
        self.region = region
        self.kernel = kernel
        self.backend = backend
        self.operator = region.operators[0]
        self.values = values
        call = _KernelCall(kernel, region, values)
        self.sequence = FunctionSequence(call, context=DynamicTensorContext(self.operator, call.infer_shapes))
        self.sequence.prepare()
        self.info = OperatorInfo()
        self.metered: Backend | None = None
        """Its backend, in a model that has several. Otherwise the whole run is counted."""
        self.note_shapes()

    @cached_property
    def taps(self) -> Taps:
        return taps_of(self.region.subgraph, [self.operator])

    @property
    def is_plain(self) -> bool:
        """Whether its sequence is still the kernel's call alone."""
        functions: list[Function] = []
        self.sequence.iterate(functions.append)
        return [type(function) for function in functions] == [_KernelCall]

    def wrap(self, around: Around) -> None:
        self.sequence.wrap(partial(_Around, around))

    def has_new_output_shapes(self) -> bool:
        return [self.values[tensor].shape for tensor in self.region.outputs] != self._output_shapes

    def note_shapes(self) -> None:
        """Remember the shapes of the latest run, and describe the operator with them."""
        subgraph, values, outputs = self.region.subgraph, self.values, self.region.outputs
        info = describe_operator(subgraph, self.operator, self.kernel.backend or self.backend, values)
        if _shapes_and_backend(info) != _shapes_and_backend(self.info):
            self.info = info
        self._output_shapes = [values.get(i, subgraph.tensors[i]).shape for i in outputs]

    def failure(self, error: Exception) -> InferenceError:
        first, last = self.operator, self.region.operators[-1]
        what = f"operators {first.index}-{last.index}"
        if first is last:
            what = f"operator {first.index} ({first.type})"
        where = f"of subgraph {self.region.subgraph.index} on {self.backend}"
        return InferenceError(f"{what} {where} failed: {engine_message(error)}")


class JobGraph:
    """The dependencies between jobs, which are identified by their position in a runnable order."""

    def __init__(self, jobs: Sequence[Job], cost: Cost) -> None:
        producers = {tensor: position for position, job in enumerate(jobs) for tensor in job.region.outputs}
        self.followers: list[list[int]] = [[] for _ in jobs]
        self.waits: list[int] = []
        last_with_effects: list[int] = []
        for position, job in enumerate(jobs):
            before = {producers[tensor] for tensor in job.region.inputs if tensor in producers}
            if any(map(has_side_effects, job.region.operators)):
                before.update(last_with_effects)
                last_with_effects = [position]
            self.waits.append(len(before))
            for earlier in before:
                self.followers[earlier].append(position)
        self.ranks = [0.0] * len(jobs)
        """The cost of the longest path from a job to the end."""
        for position in reversed(range(len(jobs))):
            rest = max((self.ranks[follower] for follower in self.followers[position]), default=0.0)
            self.ranks[position] = sum(map(cost, jobs[position].region.operators)) + rest
        self.first = sorted((-self.ranks[i], i) for i, count in enumerate(self.waits) if not count)


class ReadyJobs:
    """One run's progress through a graph."""

    def __init__(self, graph: JobGraph) -> None:
        self._graph = graph
        self._waits = graph.waits.copy()
        self._heap = graph.first.copy()

    def __len__(self) -> int:
        return len(self._heap)

    def take(self) -> int:
        """Remove the ready job of the highest rank and return its position."""
        return heapq.heappop(self._heap)[1]

    def finish(self, position: int) -> None:
        for follower in self._graph.followers[position]:
            self._waits[follower] -= 1
            if not self._waits[follower]:
                heapq.heappush(self._heap, (-self._graph.ranks[follower], follower))
