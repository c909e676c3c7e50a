"""The stepwise plan of an ONNX model: a session for each optimised kernel, run one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import EventType, Probe, Steps
from runtime.engines.onnxruntime.clock import Kernel, Value
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import KernelMap
from runtime.engines.onnxruntime.opener import CPU_PROVIDER, NAME, Opener
from runtime.engines.onnxruntime.plans import TappedPlan, as_array, feeds_of, optimised_model
from runtime.engines.onnxruntime.steps import steps_of, with_shapes
from runtime.errors import InferenceError, PlanError, engine_message
from runtime.model.graph import Array, OnnxModel
from runtime.model.onnx_reader import nested_graphs
from runtime.plans import Inputs, Plan, timing_subgraph

_OPERATOR = EventType.OPERATOR_INVOKE_EVENT
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_TYPES_NUMPY_LACKS = ("bfloat16", "float8", "float4", "int4", "int2")


class StepwisePlan(Plan):
    """Tensors come from a further run of the tapped session, so they are the same whoever else listens."""

    def __init__(self, opener: Opener, model: OnnxModel, tapped: TappedPlan | None) -> None:
        import onnx

        self._flow, self._tapped = Dataflow(model, model.subgraphs[0]), tapped
        with optimised_model(opener, model.file) as (_, proto, folder):
            graph = proto.graph
            weights = {tensor.name: tensor for tensor in graph.initializer}
            types = {value.name: value.type for value in graph.input}
            self._nodes = [
                _Node(opener.open_kernel(_saved(node, weights, types, proto, folder)), types)
                for node in graph.node
            ]
            self._answers = [value.name for value in graph.output]
            self._constant_answers = {
                name: onnx.numpy_helper.to_array(weights[name], str(folder))
                for name in weights.keys() & self._answers
            }
        self._weights = {name: Value(each.data_type, tuple(each.dims)) for name, each in weights.items()}
        self._kernels = _kernels_of(graph.node, self._flow)
        self._steps = steps_of(self._kernels, KernelMap(self._flow, self._kernels).roles, self._flow.subgraph)
        """For each kernel, the step with its time and latest shapes, and then those of the merged nodes."""
        self._all_steps: Steps | None = None
        last_users = {name: node for node in self._nodes for name in (*node.inputs, *node.outputs)}
        for name in last_users.keys() - self._answers:
            last_users[name].last_uses.append(name)

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        values = {**self._constant_answers, **feeds_of(self._flow.subgraph, request[1])}
        with timing_subgraph(probe, probe.wants if probe else 0, 0):
            self._run_kernels(values, probe)
        if probe and self._tapped:
            probe.wants &= ~EventType.DEFAULT.value
            return self._tapped.run(request, probe)
        return [as_array(values[name]).copy() for name in self._answers]

    def _run_kernels(self, values: dict[str, Any], probe: Probe | None) -> None:
        live = probe if probe and probe.wants_live & _OPERATOR else None
        times_ns: list[int] = []
        is_failed = False
        try:
            for position, node in enumerate(self._nodes):
                feeds, (step, *merged) = {name: values[name] for name in node.inputs}, self._steps[position]
                event = live.begin(step.tag, step.index, step.operator) if live else None
                is_failed, start_ns, count = True, perf_counter_ns(), len(times_ns)
                try:
                    outputs = node.run(node.outputs, feeds)
                    times_ns += start_ns, perf_counter_ns()
                    self._keep(position, feeds, outputs, values)
                    is_failed = False
                except Exception as error:
                    times_ns[count:] = start_ns, perf_counter_ns()
                    problem = f"operator {step.index} ({step.tag}) on {NAME} failed"
                    raise InferenceError(f"{problem}: {engine_message(error)}") from error
                finally:
                    if live and event:
                        event.operator = self._steps[position][0].operator
                        live.end(event, failed=is_failed)
                times_ns += times_ns[-1:] * (2 * len(merged))
                if live:
                    for other in merged:
                        live.end(live.begin(other.tag, other.index, other.operator))
        finally:
            if probe and not live:
                self._all_steps = self._all_steps or Steps(step for steps in self._steps for step in steps)
                probe.spans(self._all_steps, times_ns, failed=[len(times_ns) // 2 - 1] * is_failed)

    def _keep(self, position: int, feeds: dict[str, Any], outputs: list[Any], values: dict[str, Any]) -> None:
        """Store a kernel's outputs, free what is spent, and follow a change of shapes."""
        node, kernel, steps = self._nodes[position], self._kernels[position], self._steps[position]
        shapes = [getattr(value, "shape", ()) for value in (*feeds.values(), *outputs)]
        if shapes != node.shapes:
            read = [self._weights.get(name) or _value_of(feeds.get(name)) for name in kernel.inputs]
            steps[0] = with_shapes(steps[0], kernel, read, list(map(_value_of, outputs)), self._flow)
            node.shapes, self._all_steps = shapes, None
        values.update(zip(node.outputs, outputs, strict=True))
        for name in node.last_uses:
            del values[name]


class _Node:
    """One node of the optimised graph, in a session of its own."""

    def __init__(self, session: Any, types: dict[str, Any]) -> None:
        """The types of its outputs are added to `types`, for the nodes that read them."""
        self.run = session.run
        self.inputs = [each.name for each in session.get_inputs()]
        """Those that are fed, which weights are not."""
        self.outputs = [each.name for each in session.get_outputs()]
        self.last_uses: list[str] = []
        """The tensors that nothing needs once it has run."""
        self.shapes: object = None
        """Those of its last call."""
        for output in session.get_outputs():
            if any(name in output.type for name in _TYPES_NUMPY_LACKS):
                raise PlanError(f"{output.name!r} is a {output.type}, which onnxruntime cannot hand over")
            types[output.name] = _parse_type(output.type)


def _value_of(fed: Any) -> Value:
    from onnx.helper import np_dtype_to_tensor_dtype

    is_tensor = isinstance(fed, np.ndarray)
    return Value(np_dtype_to_tensor_dtype(fed.dtype), fed.shape) if is_tensor else Value(0, ())


def _kernels_of(nodes: Iterable[Any], flow: Dataflow) -> Sequence[Kernel]:
    """Name the saved graph's nodes as the clock does. It lacks their numbers, which their outputs tell."""
    numbers = {node: number for number, node in enumerate(flow.loaded)}
    kernels = []
    for position, node in enumerate(nodes):
        type, maker = node.op_type, flow.makers.get(next(filter(None, node.output), ""), -1)
        is_kept = maker in numbers and (flow.operators[maker].type, flow.names[maker]) == (type, node.name)
        number = numbers[maker] if is_kept else len(numbers) + position
        name = node.name or f"{type}_{number}"
        kernels.append(Kernel(name, type, number, CPU_PROVIDER, tuple(node.input), tuple(node.output)))
    return kernels


def _saved(node: Any, weights: dict[str, Any], types: dict[str, Any], whole: Any, folder: Path) -> Path:
    """Write a model of this node alone, beside the weights, which it refers to."""
    import onnx

    reads = _names_read_by(node)
    part = onnx.helper.make_graph(
        [node],
        "kernel",
        [onnx.helper.make_value_info(name, types[name]) for name in reads if name not in weights],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [weights[name] for name in reads if name in weights],
    )
    ir_version = max(whole.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    model = onnx.helper.make_model(
        part, ir_version=ir_version, opset_imports=whole.opset_import, functions=whole.functions
    )
    path = folder / "kernel.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def _names_read_by(node: Any) -> list[str]:
    """Its inputs, then what its branches or body read from the scopes around them."""
    names = list(node.input)
    for _, graph in nested_graphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _names_read_by(inner)]
        names += [name for name in (*read, *(value.name for value in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _parse_type(text: str) -> Any:
    """A TypeProto of any shape, from onnxruntime's notation, such as seq(tensor(float))."""
    from onnx import TensorProto, helper

    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), _parse_type(value.strip()))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((inner or kind).upper()), None)
