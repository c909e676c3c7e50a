"""The steps under which a kernel is published, in every plan alike."""

from __future__ import annotations

from instrument import OperatorInfo, Step
from runtime.engines.onnxruntime.fusions import LAYOUT_CHANGES
from runtime.engines.onnxruntime.mapping import Role
from runtime.engines.onnxruntime.profile import Kernel
from runtime.graph.model import Subgraph

UNKNOWN_SUBGRAPH = -1


def steps_of(kernel: Kernel, role: Role | None, subgraph: Subgraph | None) -> list[Step]:
    """Return the step that gets the kernel's time, without shapes, and then one for each merged node."""
    is_quantized = kernel.type.startswith(("QLinear", "QGemm", "DynamicQuantize")) or "Integer" in kernel.type
    if role is None or subgraph is None:
        name = f"{'layout change' if kernel.type in LAYOUT_CHANGES else 'unmapped'} {kernel.name}"
        info = OperatorInfo(name, kernel.provider, is_quantized=is_quantized)
        # An index of -1 means that an event has none.
        return [
            Step(kernel.type, -2 - kernel.node_index, info, subgraph.index if subgraph else UNKNOWN_SUBGRAPH)
        ]
    names = {i: subgraph.operator_name(subgraph.operators[i]) for i in sorted([role.node, *role.merged])}
    covers = tuple(names.values()) if role.merged else ()
    info = OperatorInfo(names[role.node], kernel.provider, covers=covers, is_quantized=is_quantized)
    merged = (
        Step(subgraph.operators[i].type, i, OperatorInfo(names[i], kernel.provider), subgraph.index)
        for i in role.merged
    )
    return [Step(kernel.type, role.node, info, subgraph.index), *merged]
