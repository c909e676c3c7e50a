"""The steps under which a kernel is published, in every plan alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from instrument import OperatorInfo, Step
from runtime.engines.onnxruntime.fusions import LAYOUT_CHANGES
from runtime.engines.onnxruntime.mapping import Role
from runtime.engines.onnxruntime.profile import Kernel
from runtime.graph.layers import with_gaps_filled
from runtime.graph.model import Operator, Subgraph
from sinks.layer_names import layer_of_name

UNKNOWN_SUBGRAPH = -1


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
