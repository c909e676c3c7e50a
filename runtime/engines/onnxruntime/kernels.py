"""Splits the optimised graph into one session for each of its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from instrument import Step
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import KernelMap
from runtime.engines.onnxruntime.naming import steps_of
from runtime.engines.onnxruntime.opener import CPU_PROVIDER, Opener
from runtime.engines.onnxruntime.optimised import names_read_by, optimised_model
from runtime.engines.onnxruntime.profile import Kernel
from runtime.engines.onnxruntime.work import Work
from runtime.errors import PlanError
from runtime.graph.model import Array, OnnxModel, Tensor

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_TYPES_NUMPY_LACKS = ("bfloat16", "float8", "float4", "int4", "int2")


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
    """Map the saved graph as a profile is mapped. It lacks the nodes' numbers, which their outputs tell."""
    numbers = {node: number for number, node in enumerate(flow.loaded)}
    kernels = []
    for position, node in enumerate(nodes):
        maker = flow.makers.get(next(filter(None, node.output), ""), -1)
        is_kept = maker in numbers and (flow.operators[maker].type, flow.names[maker]) == (
            node.op_type,
            node.name,
        )
        number = numbers[maker] if is_kept else len(numbers) + position
        kernels.append(Kernel(node.name or f"{node.op_type}_{number}", node.op_type, number, CPU_PROVIDER))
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
