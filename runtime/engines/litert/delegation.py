"""Says which operators XNNPACK takes and, as far as that can be known, why it leaves the others."""

from __future__ import annotations

from runtime.engines.litert.alignment import KERNELS_OF
from runtime.engines.litert.backend import XnnpackBackend
from runtime.engines.litert.building import PlanBuilder
from runtime.engines.litert.timed import TimedPlan
from runtime.engines.litert.whole_model import LiteRtModel
from runtime.model.graph import ABSENT, Operator, Subgraph
from runtime.model.region import Region
from runtime.plans import FUSED
from runtime.stepwise.placement import OperatorKey

_TYPES = ("float32", "float16", "int8", "uint8")
_WITH_WEIGHTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "PRELU")
_WITH_PARAMETERS = ("MEAN", "PAD", "RESHAPE", "RESIZE_BILINEAR", "SLICE", "STRIDED_SLICE", "SUM", "TRANSPOSE")
_MAX_RANK = 6


def delegated_operators(plans: PlanBuilder, has_clock: bool) -> set[OperatorKey]:
    """Return the operators that XNNPACK runs in the serving plan."""
    serving = plans.build(FUSED) if has_clock else None
    if isinstance(serving, TimedPlan) and isinstance(whole := serving.whole, LiteRtModel) and whole.clock:
        nodes = [node for node in whole.clock.nodes().values() if node.partition is not None]
        graphs = whole.model.subgraphs
        return {(n.subgraph, graphs[n.subgraph].operators[i].index) for n in nodes for i in n.operators}
    folded, placement = plans.folded, plans.placement
    return {
        (subgraph.index, operator.index)
        for subgraph, operator in folded.operators()
        if isinstance(backend := placement.get((subgraph.index, operator.index)), XnnpackBackend)
        and backend.takes(Region.around(folded, subgraph, [operator]))
    }


def why_not_delegated(subgraph: Subgraph, operator: Operator) -> str:
    if operator.type not in KERNELS_OF:
        return "XNNPACK has no such kernel"
    outputs = [subgraph.tensors[i] for i in operator.outputs]
    if other := next((tensor.element_type for tensor in outputs if tensor.element_type not in _TYPES), None):
        return f"XNNPACK does not compute in {other}"
    if any(len(tensor.shape) > _MAX_RANK for tensor in outputs):
        return f"it has over {_MAX_RANK} axes"
    if operator.type in _WITH_WEIGHTS + _WITH_PARAMETERS and not all(
        i == ABSENT or subgraph.tensors[i].is_constant for i in operator.inputs[1:]
    ):
        return f"its {'weights' if operator.type in _WITH_WEIGHTS else 'sizes or axes'} are not constant"
    if outputs[0].quantization:
        return f"XNNPACK declines it in {outputs[0].element_type}, or with these scales"
    return "XNNPACK declines its options or shapes"
