"""From the records of a timed run to the steps that are published, one for each operator of the file.

`Mapper` finds the steps, and `RunShapes` the shapes that their operators had.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instrument import SUBGRAPH_TAG, EventType, OperatorInfo, Step, Steps
from runtime.engines.litert.clock import Node, Record
from runtime.engines.litert.interpreter import ENGINE_ERRORS, Interpreter, PartitionKey
from runtime.engines.litert.kernel_matching import Stretch, align
from runtime.model.graph import ABSENT, Array, Model, Operator, Shape, Subgraph
from runtime.model.region import Region
from runtime.stepwise.job import describe_operator
from sinks.layer_names import shared_start

PARTITION_TAG, DELEGATE_TAG = "TfLiteXNNPackDelegate", "DELEGATE"

_DEFAULT, _OPERATOR = EventType.DEFAULT, EventType.OPERATOR_INVOKE_EVENT
_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT
XNNPACK = OperatorInfo(backend="xnnpack")
_UNMAPPED_PER_OPERATOR = 10

Describe = Callable[[Subgraph, Operator, str], OperatorInfo]


class Layout(NamedTuple):
    steps: Steps
    positions: list[int]
    """Where on the tape each step's start and end are."""
    failed: list[int]


def partition_info(operators: Iterable[Operator]) -> OperatorInfo:
    return replace(XNNPACK, covers=tuple(f"{op.index} {op.type}" for op in operators))


def _unmapped_index(operator_index: int) -> int:
    """Return the first of the negative indexes for unmapped work that starts at this operator."""
    return -2 - operator_index * _UNMAPPED_PER_OPERATOR


def _constant_operators(subgraph: Subgraph) -> set[Operator]:
    """Return the operators that read only constants. XNNPACK computes them once, when it loads the model."""
    known = {ABSENT, *(index for index, tensor in enumerate(subgraph.tensors) if tensor.is_constant)}
    found = set()
    for operator in subgraph.operators:
        if operator.inputs and known.issuperset(operator.inputs):
            found.add(operator)
            known.update(operator.outputs)
    return found


class Mapper:
    """Lays out the runs of one model. It remembers how it aligned each partition."""

    def __init__(self, model: Model, owners: Mapping[PartitionKey, str] | None = None) -> None:
        """`owners` names the delegate behind each partition that is not XNNPACK's."""
        self.model, self.owners = model, owners or {}
        self._aligned: dict[tuple[Node, tuple[str, ...]], tuple[list[Operator], list[Stretch]]] = {}

    def aligned(self, node: Node, names: tuple[str, ...]) -> tuple[list[Operator], list[Stretch]]:
        """Return the operators of a partition that do work in a run, and their stretches."""
        if (node, names) not in self._aligned:
            subgraph = self.model.subgraphs[node.subgraph]
            constant = _constant_operators(subgraph)
            operators = [
                op for position in node.operators if (op := subgraph.operators[position]) not in constant
            ]
            self._aligned[node, names] = operators, align(operators, names)
        return self._aligned[node, names]

    def lay_out(self, records: Sequence[Record], wants: int, has_invoke: bool, describe: Describe) -> Layout:
        """Without `has_invoke`, the outermost subgraph gets no step of its own."""
        writer = _Writer(self, records, wants, describe)
        while writer.at < len(records):
            writer.add_subgraph(-1, has_invoke)
        return Layout(Steps(writer.steps), writer.positions, writer.failed)


class _Writer:
    """Walks the records once. A node is followed by what ran inside it, one level deeper."""

    def __init__(self, mapper: Mapper, records: Sequence[Record], wants: int, describe: Describe) -> None:
        self._mapper, self._records, self._wants, self._describe = mapper, records, wants, describe
        self.steps: list[Step] = []
        self.positions: list[int] = []
        self.failed: list[int] = []
        self.at = 0

    def add_subgraph(self, parent: int, has_invoke: bool = True) -> None:
        """Add one call of a subgraph: the nodes that follow one another in its plan."""
        first = self._records[self.at]
        assert isinstance(first.what, Node)
        subgraph, order, invoke = self._mapper.model.subgraphs[first.what.subgraph], -1, parent
        if has_invoke:
            invoke = self._add(Step(SUBGRAPH_TAG, 0, None, subgraph.index, _DEFAULT, parent), first)
        while (record := self._next_at(first.depth)) and isinstance(node := record.what, Node):
            if node.subgraph != subgraph.index or node.order <= order:
                break
            self.at, order = self.at + 1, node.order
            if node.partition is None:
                self._add_whole(subgraph, node, "litert", record, invoke)
            elif owner := self._mapper.owners.get((node.subgraph, node.operators)):
                self._add_whole(subgraph, node, owner, record, invoke)
            else:
                self._add_partition(subgraph, node, record, invoke)
            if invoke != parent:
                self.positions[2 * invoke + 1] = record.start_at + 1
                self.failed += [invoke] * record.has_failed

    def _add_whole(self, subgraph: Subgraph, node: Node, backend: str, record: Record, parent: int) -> None:
        """Add a node that names no kernels: a builtin operator, or a partition of the user's delegate."""
        members = [subgraph.operators[position] for position in node.operators]
        operator = members[0]
        if len(members) == 1:
            step = Step(
                operator.type, operator.index, self._describe(subgraph, operator, backend), subgraph.index
            )
        else:
            info = _unmapped_among(subgraph, members, backend)
            step = Step(DELEGATE_TAG, _unmapped_index(operator.index), info, subgraph.index)
        parent = self._add(step._replace(parent=parent), record)
        if not operator.calls:
            self._add(step._replace(type=_KERNEL, parent=parent, is_added=True), record)
        while inside := self._next_at(record.depth + 1):
            if isinstance(inside.what, Node):
                self.add_subgraph(parent)
            else:
                self.at += 1

    def _add_partition(self, subgraph: Subgraph, node: Node, record: Record, parent: int) -> None:
        first = self.at
        while self.at < len(self._records) and isinstance(self._records[self.at].what, str):
            self.at += 1
        kernels = self._records[first : self.at]
        operators, stretches = self._mapper.aligned(node, tuple(str(kernel.what) for kernel in kernels))
        if self._wants & _KERNEL:
            info = partition_info(operators)
            step = Step(PARTITION_TAG, node.partition or 0, info, subgraph.index, _DEFAULT, parent, True)
            parent = self._add(step, record)
        working = [operators[s.operators[-1]] for s in stretches if _is_mapped(s)]
        covered: dict[Operator, list[Operator]] = {operator: [] for operator in working}
        for stretch in stretches:
            members = [operators[position] for position in stretch.operators]
            for operator in members if not stretch.kernels or members[-1] in covered else ():
                if host := (members[-1] if stretch.kernels else _host_of(operator, subgraph, covered)):
                    covered[host].append(operator)
        merged = {operator for operators in covered.values() for operator in operators}
        idle_at = record.start_at  # the time of an operator that has no kernel of its own
        for stretch in stretches:
            members = [operators[position] for position in stretch.operators]
            host = members[-1] if members and members[-1] in covered else None
            for operator in members[: -1 if host else None]:
                done = [] if operator in merged else [operator]
                self._add_operator(subgraph, operator, done, parent, idle_at, idle_at)
            numbered = [(number, kernels[number]) for number in stretch.kernels]
            if numbered:
                idle_at = numbered[-1][1].start_at + 1
            if host:
                inside = self._add_operator(
                    subgraph, host, covered[host], parent, numbered[0][1].start_at, idle_at
                )
                self._add_kernels(subgraph, numbered, inside)
            elif numbered or not kernels:
                self._add_unmapped(subgraph, members, numbered or [(0, record)], parent)

    def _add_operator(
        self, subgraph: Subgraph, operator: Operator, covered: list[Operator], parent: int, *positions: int
    ) -> int:
        """`covered` are the operators whose work is in its time, and so in its multiply-adds."""
        info = self._describe(subgraph, operator, "xnnpack")
        if covered != [operator]:
            work = sum(self._describe(subgraph, each, "xnnpack").multiply_adds for each in covered)
            info = replace(info, covers=tuple(map(subgraph.operator_name, covered)), multiply_adds=work)
        return self._put(Step(operator.type, operator.index, info, subgraph.index, parent=parent), positions)

    def _add_unmapped(
        self, subgraph: Subgraph, members: list[Operator], numbered: list[tuple[int, Record]], parent: int
    ) -> None:
        """Add each kernel as itself, under a negative index, naming the operators that it may serve."""
        info = _unmapped_among(subgraph, members, "xnnpack")
        for number, kernel in numbered:
            tag = kernel.what if isinstance(kernel.what, str) else PARTITION_TAG
            index = _unmapped_index(members[0].index if members else 0) - number + numbered[0][0]
            inside = self._add(Step(tag, index, info, subgraph.index, parent=parent), kernel)
            self._add_kernels(subgraph, [(number, kernel)] * isinstance(kernel.what, str), inside)

    def _add_kernels(self, subgraph: Subgraph, numbered: list[tuple[int, Record]], parent: int) -> None:
        for number, kernel in numbered:
            self._add(Step(str(kernel.what), number, XNNPACK, subgraph.index, _KERNEL, parent, True), kernel)

    def _add(self, step: Step, record: Record) -> int:
        position = self._put(step, (record.start_at, record.start_at + 1))
        self.failed += [position] * (record.has_failed and position != step.parent)
        return position

    def _put(self, step: Step, positions: Iterable[int]) -> int:
        """Add the step if its type is wanted. Return the position of the parent for whatever is inside it."""
        if not self._wants & step.type.value:
            return step.parent
        self.steps.append(step)
        self.positions += positions
        return len(self.steps) - 1

    def _next_at(self, depth: int) -> Record | None:
        record = self._records[self.at] if self.at < len(self._records) else None
        return record if record and record.depth == depth else None


def _unmapped_among(subgraph: Subgraph, members: list[Operator], backend: str) -> OperatorInfo:
    span = f"operators {members[0].index}-{members[-1].index}" if members else "no operator"
    names = tuple(map(subgraph.operator_name, members))
    layer = shared_start(subgraph.layers[member] for member in members)
    return OperatorInfo(f"unmapped, among {span}", backend, covers=names, layer=layer)


def _is_mapped(stretch: Stretch) -> bool:
    """Whether its kernels serve one operator, or are one kernel that does the work of several."""
    return min(len(stretch.operators), len(stretch.kernels)) == 1


def _host_of(
    merged: Operator, subgraph: Subgraph, working: dict[Operator, list[Operator]]
) -> Operator | None:
    """Return the operator that took over one with no kernel: that before an activation, else that after."""
    is_activation = merged.type.startswith(("RELU", "MINIMUM", "MAXIMUM"))
    if is_activation and (before := subgraph.producers.get(merged.inputs[0])) in working:
        return before
    users = [user for output in merged.outputs for user in subgraph.consumers.get(output, [])]
    if len(users) != 1:
        return None
    return users[0] if users[0] in working else None


class RunShapes:
    """Notes the shapes at the borders of a run's nodes at once, and works out the others when asked.

    LiteRT does not update the tensors inside a partition. If the borders are not as the file declares, we
    have an interpreter without XNNPACK size them. That one shares the weights, never runs, and is dropped
    afterwards.
    """

    def __init__(self, model: Model, content: bytes | Path, wrapper: object, nodes: set[Node]) -> None:
        self._model, self._content = model, content
        self._borders: dict[int, dict[int, Shape]] = {}
        self._infos: dict[Operator, OperatorInfo] = {}
        for node in nodes:
            subgraph = model.subgraphs[node.subgraph]
            borders = self._borders.setdefault(node.subgraph, {})
            for tensor in (*subgraph.inputs, *_border_of(model, node)):
                if tensor not in borders:
                    borders[tensor] = _shape_of(wrapper, tensor, node.subgraph)

    def describe(self, subgraph: Subgraph, operator: Operator, backend: str) -> OperatorInfo:
        if operator not in self._infos:
            shapes = self._shapes[subgraph.index]
            used = {*operator.inputs, *operator.outputs} & shapes.keys()
            values = {i: _stand_in(shapes[i], subgraph.tensors[i].dtype) for i in used}
            self._infos[operator] = describe_operator(subgraph, operator, backend, values)
        return self._infos[operator]

    @cached_property
    def _shapes(self) -> dict[int, dict[int, Shape]]:
        return {
            index: self._inside(self._model.subgraphs[index]) | known
            for index, known in self._borders.items()
        }

    def _inside(self, subgraph: Subgraph) -> dict[int, Shape]:
        borders = self._borders[subgraph.index]
        if all(subgraph.tensors[tensor].shape == shape for tensor, shape in borders.items()):
            return {}
        with suppress(*ENGINE_ERRORS):
            interpreter = Interpreter(self._content, threads=1, use_xnnpack=False)
            for tensor in subgraph.inputs:
                sizes = np.array(borders[tensor], np.int32)
                interpreter.wrapper.ResizeInputTensor(tensor, sizes, False, subgraph.index)
            interpreter.wrapper.AllocateTensors(subgraph.index)
            return {i: _shape_of(interpreter.wrapper, i, subgraph.index) for i in subgraph.producers}
        return {}


def _border_of(model: Model, node: Node) -> list[int]:
    """Return the tensors that enter or leave a node, but for constants."""
    subgraph = model.subgraphs[node.subgraph]
    region = Region.around(model, subgraph, [subgraph.operators[position] for position in node.operators])
    read = {i for operator in region.operators for i in operator.inputs if i != ABSENT}
    return [*region.inputs, *region.outputs, *(i for i in read if subgraph.tensors[i].is_variable)]


def _shape_of(wrapper: Any, tensor: int, subgraph: int) -> Shape:
    return tuple(wrapper.TensorSize(tensor, subgraph).tolist())


def _stand_in(shape: Shape, dtype: np.dtype[np.generic] | None) -> Array:
    """Make an array of this shape and size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype or np.uint8), shape)
