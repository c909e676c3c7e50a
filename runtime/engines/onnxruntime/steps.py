"""Turns the kernels of a run into steps, with the file's nodes, their shapes and their work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Generic, NamedTuple, TypeVar

from instrument import SUBGRAPH_TAG, EventType, Layout, OperatorInfo, Step, Steps
from runtime.engines.base import Warnings
from runtime.engines.onnxruntime.clock import (
    CALL_END,
    CALL_START,
    FIRST_TIME,
    Kernel,
    Value,
    kernel_of,
    values_of,
)
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import LAYOUT_CHANGES, KernelMap, Role
from runtime.model.describing import Shapes, computing_type, onnx_multiply_adds
from runtime.model.graph import OnnxModel, Operator, Shape, Subgraph, Tensor, with_gaps_filled
from sinks.layer_names import layer_of_name

_Entry = TypeVar("_Entry")

INVOKE = Step(SUBGRAPH_TAG, 0, type=EventType.DEFAULT)
_KEPT_KERNELS = 30_000
_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)
_ELEMENT_TYPES = {
    1: ("float32", 32), 2: ("uint8", 8), 3: ("int8", 8), 4: ("uint16", 16), 5: ("int16", 16),
    6: ("int32", 32), 7: ("int64", 64), 8: ("string", 0), 9: ("bool", 8), 10: ("float16", 16),
    11: ("float64", 64), 12: ("uint32", 32), 13: ("uint64", 64), 14: ("complex64", 64),
    15: ("complex128", 128), 16: ("bfloat16", 16), 17: ("float8_e4m3fn", 8), 18: ("float8_e4m3fnuz", 8),
    19: ("float8_e5m2", 8), 20: ("float8_e5m2fnuz", 8), 21: ("uint4", 4), 22: ("int4", 4),
    23: ("float4_e2m1fn", 4),
}  # fmt: skip
"""The name and the bits of each of ONNX's element types, by its number."""
UNKNOWN_SUBGRAPH = -1
_QUANTIZING_TYPES = "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"


class Call(NamedTuple):
    """One row of a tape. It holds no address, so it is the same in every session of a model."""

    names: bytes
    shapes: bytes
    depth: int
    """How many kernels, such as a Loop, enclose it."""
    is_failed: int


class Reading(NamedTuple):
    """How to read the tapes that have the same calls."""

    operators: Layout
    inside_invoke: Layout
    """It has the event of the whole call first, and the operators inside that."""
    failed: list[int]
    """The positions of the operators that failed."""


class KernelCache(dict[Hashable, _Entry], Generic[_Entry]):
    """Forgets its oldest entries when all together describe too many kernels. Any thread may use it."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, int] = {}

    def keep(self, key: Hashable, entry: _Entry, kernels: int) -> _Entry:
        """Store an entry about this many kernels, and return it."""
        self._sizes[key], self[key] = max(kernels, 16), entry
        sizes = self._sizes.copy()
        excess = sum(sizes.values()) - _KEPT_KERNELS
        for old_key, size in sizes.items():
            if excess <= 0:
                break
            if old_key != key:
                self.pop(old_key, None)
                self._sizes.pop(old_key, None)
                excess -= size
        return entry


class TapeReader:
    """Reads the tapes of all the sessions of one model. Any number of threads may use it."""

    def __init__(self, name: str, read_model: Callable[[], OnnxModel | None]) -> None:
        """The model is asked for when steps are first read. Without one, every kernel stays unmapped."""
        self.read_model, self.warnings = read_model, Warnings(f"{name}: ")
        self._flows: list[Dataflow] | None = None
        self._readings: KernelCache[Reading] = KernelCache()
        self._maps: KernelCache[list[list[Step]]] = KernelCache()

    def reading(self, calls: tuple[Call, ...]) -> Reading:
        """Return the same for the same calls. It is quick, unless one of them failed."""
        if reading := self._readings.get(calls):
            return reading
        read, size = partial(self._read, calls), len(calls)
        failed = []
        if any(call.is_failed for call in calls):
            starts = {FIRST_TIME + 2 * row for row, call in enumerate(calls) if call.is_failed}
            failed = [position for position, start in enumerate(read()[1][::2]) if start in starts]
        inside_invoke = Layout(partial(_inside_invoke, read), _OPERATOR | int(INVOKE.type), size + 1)
        return self._readings.keep(calls, Reading(Layout(read, _OPERATOR, size), inside_invoke, failed), size)

    def _read(self, calls: Sequence[Call]) -> tuple[Steps, list[int]]:
        steps, picks, flows = list[Step](), list[int](), self._dataflows()
        kernels = {names: kernel_of(names) for names in {call.names for call in calls}}
        is_whole = not any(call.is_failed for call in calls)
        bodies = _bodies(calls)
        shaped: dict[Hashable, Step] = {}  # the turns of a loop share their OperatorInfos

        def add(rows: list[int], graphs: tuple[int, ...], parent: int) -> None:
            distinct = list(dict.fromkeys(calls[row].names for row in rows))
            named = self._named(tuple(kernels[names] for names in distinct), graphs, is_whole)
            steps_by_names = dict(zip(distinct, named, strict=True))
            for row in rows:
                names, shapes, _, _ = calls[row]
                step, *merged = steps_by_names[names]
                if (key := (names, shapes, parent)) not in shaped:
                    flow = flows[step.subgraph] if flows else None
                    described = with_shapes(step, kernels[names], *values_of(shapes), flow)
                    shaped[key] = described._replace(parent=parent)
                place, start = len(steps), FIRST_TIME + 2 * row
                steps.append(shaped[key])
                picks.extend((start, start + 1))
                if row in bodies:
                    node = flows[step.subgraph].operators[step.index] if step.index >= 0 else None
                    add(bodies[row], tuple(node.called_subgraphs) if node else (), place)
                steps.extend(other._replace(parent=parent) for other in merged)
                picks.extend([start + 1] * (2 * len(merged)))

        add(bodies.get(-1, []), (0,) if flows else (), -1)
        return Steps(steps), picks

    def _dataflows(self) -> list[Dataflow]:
        if self._flows is None:
            model = self.read_model()
            self._flows = [Dataflow(model, subgraph) for subgraph in model.subgraphs] if model else []
        return self._flows

    def _named(
        self, kernels: tuple[Kernel, ...], graphs: tuple[int, ...], is_whole: bool
    ) -> list[list[Step]]:
        """Return the steps of each kernel of one run of one of these graphs."""
        if named := self._maps.get(key := (kernels, graphs, is_whole)):
            return named
        flows = self._dataflows()
        maps = {graph: KernelMap(flows[graph], kernels, is_whole=is_whole) for graph in graphs}
        if (graph := _graph_that_ran(maps)) is None:
            named = steps_of(kernels, [None] * len(kernels), None)
        else:
            named = steps_of(kernels, maps[graph].roles, flows[graph].subgraph)
        return self._maps.keep(key, named, len(kernels))


def _inside_invoke(read: Callable[[], tuple[Steps, list[int]]]) -> tuple[Steps, list[int]]:
    steps, picks = read()
    inner = (step._replace(parent=step.parent + 1) for step in steps)
    return Steps([INVOKE, *inner]), [CALL_START, CALL_END, *picks]


def _bodies(calls: Sequence[Call]) -> dict[int, list[int]]:
    """Return the rows directly inside each row that has any, and the outermost ones under -1."""
    bodies: dict[int, list[int]] = {}
    enclosing = [-1]
    for row, call in enumerate(calls):
        del enclosing[call.depth + 1 :]
        bodies.setdefault(enclosing[-1], []).append(row)
        enclosing.append(row)
    return bodies


def _graph_that_ran(maps: dict[int, KernelMap]) -> int | None:
    """A tape does not name the branch of an If. Return the one that alone fits best, if any does."""
    if len(maps) == 1:
        return next(iter(maps))
    misfits = {graph: found.misfit() for graph, found in maps.items() if not found.is_contradicted}
    best = [graph for graph, misfit in misfits.items() if misfit == min(misfits.values())]
    return best[0] if len(best) == 1 else None


def with_shapes(
    step: Step, kernel: Kernel, inputs: Sequence[Value], outputs: Sequence[Value], flow: Dataflow | None
) -> Step:
    """Return the step that has a kernel's time, with the shapes and the work of one call of it."""
    assert step.operator is not None
    node, packed, filters = None, {}, None
    if flow and step.index >= 0:
        node, packed = flow.operators[step.index], _packed_weights(kernel, inputs, flow, step.index)
        filters = _filters_of(flow.subgraph, node)
    held, written = ([value for value in side if value.element_type] for side in (inputs, outputs))
    held_shapes, output_shapes = (tuple(value.shape for value in side) for side in (held, written))
    operands = [packed.get(i, value) for i, value in enumerate(inputs) if value.element_type or i in packed]
    input_bytes = sum(map(_size_bytes, held)) + sum(tensor.size_bytes for tensor in packed.values())
    output_bytes = sum(map(_size_bytes, written))
    dtype = computing_type(list(map(_type_name, held)), list(map(_type_name, written)))
    info = replace(
        step.operator,
        input_shapes=tuple(operand.shape for operand in operands),
        output_shapes=output_shapes,
        size_bytes=input_bytes + output_bytes,
        dtype="int8" if kernel.type in _QUANTIZING_TYPES else dtype,
        multiply_adds=_multiply_adds(kernel, node, filters, held_shapes, output_shapes),
        memory_bytes=output_bytes,
    )
    return step._replace(operator=info)


def _packed_weights(kernel: Kernel, inputs: Sequence[Value], flow: Dataflow, node: int) -> dict[int, Tensor]:
    """Return by their places the weights that a kernel has packed away, which only the file shows."""
    places = [
        i
        for i, value in enumerate(inputs[: len(kernel.inputs)])
        if kernel.inputs[i] and not value.element_type
    ]
    shown = [value.shape for value in inputs[1:] if value.element_type]
    matrices = flow.matrices(node)
    missing = matrices if len(matrices) == len(places) else [t for t in matrices if t.shape not in shown]
    return dict(zip(places, missing, strict=False))


def _type_name(value: Value) -> str:
    return _ELEMENT_TYPES.get(value.element_type, ("", 0))[0]


def _size_bytes(value: Value) -> int:
    return prod(value.shape) * _ELEMENT_TYPES.get(value.element_type, ("", 0))[1] // 8


def steps_of(
    kernels: Sequence[Kernel], roles: Sequence[Role | None], subgraph: Subgraph | None
) -> list[list[Step]]:
    """Return the steps of each kernel of a run.

    One that onnxruntime added, such as a change of layout, lies in the layer of the kernels around it.
    """
    named = [_steps_of(kernel, role, subgraph) for kernel, role in zip(kernels, roles, strict=True)]
    infos = [steps[0].operator or OperatorInfo() for steps in named]
    before = [[position - 1] if position else [] for position in range(len(named))]
    layers = with_gaps_filled([info.layer for info in infos], before)
    return [
        [first if role else first._replace(operator=replace(info, layer=layer)), *merged]
        for (first, *merged), role, info, layer in zip(named, roles, infos, layers, strict=True)
    ]


def _steps_of(kernel: Kernel, role: Role | None, subgraph: Subgraph | None) -> list[Step]:
    """Return the step that gets the kernel's time, without shapes, and then one for each merged node."""
    is_quantized = kernel.type.startswith(("QLinear", "QGemm", "DynamicQuantize")) or "Integer" in kernel.type
    if role is None or subgraph is None:
        name = f"{'layout change' if kernel.type in LAYOUT_CHANGES else 'unmapped'} {kernel.name}"
        info = OperatorInfo(
            name, kernel.provider, is_quantized=is_quantized, layer=layer_of_name(kernel.name)
        )
        # An index of -1 means that an event has none.
        return [
            Step(kernel.type, -2 - kernel.node_index, info, subgraph.index if subgraph else UNKNOWN_SUBGRAPH)
        ]
    nodes = {i: subgraph.operators[i] for i in sorted([role.node, *role.merged])}
    infos = {
        i: OperatorInfo(_name_of(subgraph, node), kernel.provider, layer=subgraph.layers[node])
        for i, node in nodes.items()
    }
    covers = tuple(info.name for info in infos.values()) if role.merged else ()
    info = replace(infos[role.node], covers=covers, is_quantized=is_quantized)
    merged = (Step(nodes[i].type, i, infos[i], subgraph.index) for i in role.merged)
    return [Step(kernel.type, role.node, info, subgraph.index), *merged]


def _name_of(subgraph: Subgraph, node: Operator) -> str:
    """PyTorch's exporter names tensors `val_115` or `linear_4`, so say which module and call made them."""
    tensor_name = subgraph.operator_name(node)
    if node.torch_origin is None:
        return tensor_name
    module, call = node.torch_origin
    is_whole_call = tensor_name == call
    return "/".join(filter(None, (module, call, "" if is_whole_call else node.type)))


def _multiply_adds(
    kernel: Kernel, node: Operator | None, filters: Shape | None, inputs: Shapes, outputs: Shapes
) -> int:
    """The zeros with which the blocked layout pads the channels are not counted."""
    if "Conv" in kernel.type and inputs and outputs:
        if filters and "_nchwc" in kernel.name:
            return outputs[0][0] * prod(outputs[0][2:]) * prod(filters)
        inputs = [inputs[0], *([filters] if filters else inputs[_filters_position(kernel.type) :][:1])]
    return onnx_multiply_adds(kernel.type, inputs, outputs, node.options.get("equation", "") if node else "")


def _filters_of(subgraph: Subgraph, node: Operator) -> Shape | None:
    """Return the shape of a convolution's weights if the file fixes it, since a kernel may pack them."""
    for index in node.inputs[_filters_position(node.type) :][:1] if "Conv" in node.type else ():
        tensor = subgraph.tensors[index]
        if tensor.has_rank and tensor.shape_signature is None:
            return tensor.shape
    return None


def _filters_position(type: str) -> int:
    return 3 if type.startswith("QLinear") else 1
