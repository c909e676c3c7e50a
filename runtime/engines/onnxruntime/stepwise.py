"""The stepwise plan of an ONNX model: a session for each optimised kernel, run one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import EventType, OperatorInfo, Probe, Step, Steps
from runtime.engines.onnxruntime.clock import Kernel
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import KernelMap
from runtime.engines.onnxruntime.opener import CPU_PROVIDER, NAME, Opener
from runtime.engines.onnxruntime.plans import TappedPlan, as_array, feeds_of, names_read_by, optimised_model
from runtime.engines.onnxruntime.steps import Work, steps_of
from runtime.errors import InferenceError, PlanError, engine_message
from runtime.model.graph import Array, OnnxModel, Subgraph, Tensor
from runtime.plans import Inputs, Plan, timing_subgraph

_OPERATOR = EventType.OPERATOR_INVOKE_EVENT
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_TYPES_NUMPY_LACKS = ("bfloat16", "float8", "float4", "int4", "int2")


class StepwisePlan(Plan):
    """Tensors come from a further run of the tapped session, so they are the same whoever else listens."""

    def __init__(self, sequence: KernelSequence, source: Subgraph, tapped: TappedPlan | None) -> None:
        self._kernels = sequence.kernels
        self._constant_outputs = sequence.constant_outputs
        self._source = source
        self._tapped = tapped
        self._output_names = [source.tensors[tensor].name for tensor in source.outputs]
        self._infos = [kernel.step.operator for kernel in self._kernels]
        self._shapes: list[object] = [None] * len(self._kernels)
        self._steps: Steps | None = None

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        values = {**self._constant_outputs, **feeds_of(self._source, request[1])}
        with timing_subgraph(probe, probe.wants if probe else 0, 0):
            self._run_kernels(values, probe)
        if probe and self._tapped:
            probe.wants &= ~EventType.DEFAULT.value
            return self._tapped.run(request, probe)
        return [as_array(values[name]).copy() for name in self._output_names]

    def _run_kernels(self, values: dict[str, Any], probe: Probe | None) -> None:
        live = probe if probe and probe.wants_live & _OPERATOR else None
        times_ns: list[int] = []
        is_failed = False
        try:
            for position, kernel in enumerate(self._kernels):
                feeds, step = {name: values[name] for name in kernel.inputs}, kernel.step
                event = live.begin(step.tag, step.index, self._infos[position]) if live else None
                is_failed, start_ns, count = True, perf_counter_ns(), len(times_ns)
                try:
                    outputs = kernel.run(kernel.outputs, feeds)
                    times_ns += start_ns, perf_counter_ns()
                    self._keep(position, feeds, outputs, values)
                    is_failed = False
                except Exception as error:
                    times_ns[count:] = start_ns, perf_counter_ns()
                    raise _failure(step, error) from error
                finally:
                    if live and event:
                        event.operator = self._infos[position]
                        live.end(event, failed=is_failed)
                times_ns += times_ns[-1:] * (2 * len(kernel.merged))
                if live:
                    for merged in kernel.merged:
                        live.end(live.begin(merged.tag, merged.index, merged.operator))
        finally:
            if probe and not live:
                probe.spans(self._current_steps(), times_ns, failed=[len(times_ns) // 2 - 1] * is_failed)

    def _keep(self, position: int, feeds: dict[str, Any], outputs: list[Any], values: dict[str, Any]) -> None:
        """Store a kernel's outputs, free what is spent, and follow a change of shapes."""
        kernel = self._kernels[position]
        shapes = [getattr(value, "shape", ()) for value in (*feeds.values(), *outputs)]
        if shapes != self._shapes[position]:
            self._shapes[position], self._steps = shapes, None
            self._infos[position] = _describe(kernel, feeds, outputs)
        values.update(zip(kernel.outputs, outputs, strict=True))
        for name in kernel.last_uses:
            del values[name]

    def _current_steps(self) -> Steps:
        if self._steps is None:
            pairs = zip(self._kernels, self._infos, strict=True)
            self._steps = Steps(
                step
                for kernel, info in pairs
                for step in (kernel.step._replace(operator=info), *kernel.merged)
            )
        return self._steps


def _describe(kernel: OptimisedKernel, feeds: Mapping[str, Any], outputs: Sequence[Any]) -> OperatorInfo:
    read = [item if isinstance(item, Tensor) else as_array(feeds[item]) for item in kernel.operands]
    written = list(map(as_array, outputs))
    input_shapes, output_shapes = (tuple(item.shape for item in side) for side in (read, written))
    assert kernel.step.operator is not None
    return replace(
        kernel.step.operator,
        input_shapes=input_shapes,
        output_shapes=output_shapes,
        dtype=kernel.work.dtype(list(map(_element_type, read[:1])), list(map(_element_type, written[:1]))),
        multiply_adds=kernel.work.multiply_adds(input_shapes, output_shapes),
        size_bytes=sum(array.nbytes for array in written)
        + sum(item.nbytes if isinstance(item, np.ndarray) else item.size_bytes for item in read),
    )


def _element_type(item: Tensor | Array) -> str:
    return item.element_type if isinstance(item, Tensor) else item.dtype.name


def _failure(step: Step, error: Exception) -> InferenceError:
    return InferenceError(f"operator {step.index} ({step.tag}) on {NAME} failed: {engine_message(error)}")


@dataclass(frozen=True)
class OptimisedKernel:
    step: Step
    """Without what depends on the request's shapes."""
    merged: list[Step]
    """The steps of the other nodes whose work it does."""
    work: Work
    run: Callable[[list[str], dict[str, Any]], list[Any]]
    inputs: list[str]
    """Those that are fed, which weights are not."""
    outputs: list[str]
    operands: list[str | Tensor]
    """Everything that it reads: the name of what is fed, or the description of a weight."""
    last_uses: list[str]
    """The tensors that nothing needs once it has run."""


@dataclass(frozen=True)
class KernelSequence:
    kernels: Sequence[OptimisedKernel]
    constant_outputs: Mapping[str, Array]


def split_into_kernels(opener: Opener, model: OnnxModel) -> KernelSequence:
    import onnx

    with optimised_model(opener, model.file) as (_, proto, folder):
        graph = proto.graph
        weights = {tensor.name: tensor for tensor in graph.initializer}
        types = {value.name: value.type for value in graph.input}
        answers = {value.name for value in graph.output}
        last_users = {
            name: position
            for position, node in enumerate(graph.node)
            for name in (*names_read_by(node), *node.output)
            if name not in answers
        }
        steps = _steps_of_nodes(graph.node, Dataflow(model, model.subgraphs[0]))
        kernels = []
        for position, node in enumerate(graph.node):
            reads = names_read_by(node)
            inputs = [name for name in reads if name not in weights]
            outputs = [name for name in node.output if name]
            part = onnx.helper.make_graph(
                [node],
                "kernel",
                [onnx.helper.make_value_info(name, types[name]) for name in inputs],
                [onnx.ValueInfoProto(name=name) for name in outputs],
                [weights[name] for name in reads if name in weights],
            )
            session = opener.open_kernel(_saved(part, proto, folder))
            for output in session.get_outputs():
                if any(name in output.type for name in _TYPES_NUMPY_LACKS):
                    raise PlanError(f"{output.name!r} is a {output.type}, which onnxruntime cannot hand over")
                types[output.name] = _parse_type(output.type)
            kernels.append(
                OptimisedKernel(
                    steps[position][0],
                    steps[position][1:],
                    Work(node.op_type, node.name, model.subgraphs[0], steps[position][0].index),
                    session.run,
                    inputs,
                    outputs,
                    [_described(weights[name]) if name in weights else name for name in reads],
                    [name for name in (*inputs, *outputs) if last_users.get(name) == position],
                )
            )
        constants = {n: onnx.numpy_helper.to_array(weights[n], str(folder)) for n in answers & weights.keys()}
    return KernelSequence(kernels, constants)


def _steps_of_nodes(nodes: Sequence[Any], flow: Dataflow) -> list[list[Step]]:
    """Map the saved graph as a timed run is mapped. It lacks the nodes' numbers, which their outputs tell."""
    numbers = {node: number for number, node in enumerate(flow.loaded)}
    kernels = []
    for position, node in enumerate(nodes):
        maker = flow.makers.get(next(filter(None, node.output), ""), -1)
        is_kept = maker in numbers and (flow.operators[maker].type, flow.names[maker]) == (
            node.op_type,
            node.name,
        )
        number = numbers[maker] if is_kept else len(numbers) + position
        name = node.name or f"{node.op_type}_{number}"
        kernels.append(
            Kernel(name, node.op_type, number, CPU_PROVIDER, tuple(node.input), tuple(node.output))
        )
    return steps_of(kernels, KernelMap(flow, kernels).roles, flow.subgraph)


def _saved(part: Any, whole: Any, folder: Path) -> Path:
    """Beside the weights, which it refers to."""
    import onnx

    ir_version = max(whole.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    model = onnx.helper.make_model(
        part, ir_version=ir_version, opset_imports=whole.opset_import, functions=whole.functions
    )
    path = folder / "kernel.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def _described(weight: Any) -> Tensor:
    import onnx

    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(weight.data_type))
    return Tensor(weight.name, dtype.name, tuple(weight.dims))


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
