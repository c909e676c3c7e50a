"""Finds which of the file's nodes each of a graph's kernels stands for, without the optimised graph.

The evidence is, in this order: the number and name that a node keeps if onnxruntime leaves it in place; the
node or tensor that a new kernel is named after; the tensor of the file that a kernel computes; and the order
of the run, if it leaves only one node that a kernel of that type can have come from. A kernel for which none
of these decides stays unmapped.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from runtime.engines.onnxruntime.clock import Kernel
from runtime.engines.onnxruntime.dataflow import Dataflow


class Fusion(NamedTuple):
    """The types of the file's nodes that a kernel can stand for. Each counts only if it ran as no kernel."""

    cores: frozenset[str]
    """Every such kernel stands for one node of these types, which gets its time."""
    before: frozenset[str] = frozenset()
    """It takes in nodes of these types that feed the core alone."""
    after: tuple[frozenset[str], ...] = ()
    """It takes in a chain of nodes behind the core, with at most one from each set and in this order."""
    around: frozenset[str] = frozenset()
    """It replaces a formula, which is spelt out in connected nodes of these types."""
    is_block: bool = False
    """Whether it replaces all the nodes between its inputs and its outputs, of whatever types."""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


LAYOUT_CHANGES = _types("ReorderInput ReorderOutput")
FOLDED_INTO_WEIGHTS = _types("BatchNormalization Add Mul")
"""A convolution takes these in by changing its weights, provided that their other inputs are constant."""
ACTIVATIONS = _types(
    "Relu Clip LeakyRelu Tanh Sigmoid HardSigmoid HardSwish Elu Selu Softplus Softsign ThresholdedRelu"
)

_CONV, _PAD, _PRODUCTS = _types("Conv"), _types("Pad"), _types("MatMul Gemm")
_FOLDS = (FOLDED_INTO_WEIGHTS,) * 3
_BIAS = _types("Add BatchNormalization")
_NORM = _types("ReduceMean Sub Pow Add Sqrt Div Mul Cast")
_GELU = _types("Div Mul Add")
_QUANTIZED_ENDS = _types("DequantizeLinear"), (_types("Relu Clip"), _types("QuantizeLinear"))

FUSED_CONV = Fusion(_CONV, _PAD, (*_FOLDS, _types("Add Sum"), ACTIVATIONS))
"""A convolution in the blocked layout has the type Conv, but takes in as much as a FusedConv does."""

FUSIONS = {
    "Conv": Fusion(_CONV, _PAD, _FOLDS),
    "FusedConv": FUSED_CONV,
    "MaxPool": Fusion(_types("MaxPool"), _PAD),
    "AveragePool": Fusion(_types("AveragePool"), _PAD),
    "Gemm": Fusion(_PRODUCTS, _types("Transpose"), (_BIAS,)),
    "FusedGemm": Fusion(_PRODUCTS, _types("Transpose"), (_BIAS, ACTIVATIONS)),
    "FusedMatMul": Fusion(_types("MatMul"), _types("Transpose Mul Div"), (_types("Mul Div"),)),
    "Gelu": Fusion(_types("Erf Gelu"), around=_GELU),
    "BiasGelu": Fusion(_types("Erf Gelu"), around=_GELU),
    "FastGelu": Fusion(_types("Tanh Gelu"), around=_types("Mul Add Pow Cast")),
    "QuickGelu": Fusion(_types("Sigmoid"), around=_types("Mul")),
    "LayerNormalization": Fusion(_types("Sqrt LayerNormalization"), around=_NORM),
    "SkipLayerNormalization": Fusion(_types("Sqrt LayerNormalization"), around=_NORM),
    "SimplifiedLayerNormalization": Fusion(_types("Sqrt"), around=_NORM),
    "SkipSimplifiedLayerNormalization": Fusion(_types("Sqrt SimplifiedLayerNormalization"), around=_NORM),
    "BiasSoftmax": Fusion(_types("Softmax"), _types("Add")),
    "EmbedLayerNormalization": Fusion(_types("Sqrt LayerNormalization"), is_block=True),
    **dict.fromkeys(
        _types("Attention QAttention MultiHeadAttention GroupQueryAttention"),
        Fusion(_types("Softmax Attention MultiHeadAttention GroupQueryAttention"), is_block=True),
    ),
    "QGemm": Fusion(_PRODUCTS, *_QUANTIZED_ENDS),
    "MatMulIntegerToFloat": Fusion(_types("MatMul MatMulInteger"), _types("DequantizeLinear")),
    "DynamicQuantizeMatMul": Fusion(_types("MatMulInteger"), around=_types("DynamicQuantizeLinear Cast Mul")),
    **{
        f"QLinear{name}": Fusion(_types(f"{name} QLinear{name}"), *_QUANTIZED_ENDS)
        for name in _types("Conv MatMul Add Mul Sigmoid Softmax Concat AveragePool GlobalAveragePool")
    },
}


# onnxruntime adds a token to a name that is taken.
_TOKENS = re.compile(r"(_token_\d+)+$")
_BLOCKED = re.compile(r"(.+?)(_bn|_mul)?_nchwc")
_DERIVED = re.compile(r"(.*?)(/\w+Fusion/?(_token_\d+)?)+")
# These come from a function or a branch, and so from no node of this graph.
_INLINED = re.compile(r"_inlfunc_|_if_(then|else)_branch")
_VANISHING = frozenset({"Identity", "Dropout"})
_ADAPTERS = frozenset({"Reshape", "Cast"})
_NO_FUSION = Fusion(frozenset())


class Role(NamedTuple):
    """The nodes that a kernel stands for."""

    node: int
    """The one that gets the kernel's time."""
    merged: list[int]
    """The others, in the file's order."""


class KernelMap:
    """`roles` has an entry for each kernel, which is None if the kernel is unmapped.

    The kernels come in the order of the run. If that failed, `is_whole` is False: a node without a kernel may
    then simply not have been reached, so nothing is concluded from it.
    """

    def __init__(self, flow: Dataflow, kernels: Sequence[Kernel], *, is_whole: bool = True) -> None:
        self._flow, self._kernels, self._is_whole = flow, kernels, is_whole
        self._positions: dict[int, int] = {}
        """For each node that has a kernel, that kernel's position in the run."""
        self.is_contradicted = False
        """Whether some kernel cannot be from this graph, as when another branch of an If has run."""
        self._computed = {name for kernel in kernels for name in kernel.outputs if name}
        added = (kernel for kernel in kernels if kernel.node_index >= len(flow.loaded))
        self._adapted = {k.inputs[0]: k.outputs for k in added if k.type in _ADAPTERS and k.inputs}
        """The outputs of each kernel that onnxruntime added to convert a tensor, by that tensor's name."""
        self._place_by_number()
        self._place_by_name()
        self._place_by_output()
        while is_whole and self._place_by_order():
            pass
        roles = {position: Role(node, []) for node, position in self._positions.items()}
        for node, position in sorted(self._merged().items()) if is_whole else ():
            roles[position].merged.append(node)
        self.roles = [roles.get(position) for position in range(len(kernels))]

    def misfit(self) -> tuple[int, int, bool]:
        """Return a measure that is least for the graph that the kernels really came from."""
        flow = self._flow
        served = {node for role in self.roles if role for node in (role.node, *role.merged)}
        has_idle_nodes = any(i not in served and self._type(i) != "Identity" for i in flow.varying_inputs)
        tensors = {tensor.name for tensor in flow.subgraph.tensors}
        strangers = {name for k in self._kernels for name in (*k.inputs, *k.outputs)} - tensors
        return self.roles.count(None), len(strangers), self._is_whole and has_idle_nodes

    def _place_by_number(self) -> None:
        flow = self._flow
        for position, kernel in enumerate(self._kernels):
            if kernel.node_index < len(flow.loaded):
                node = flow.loaded[kernel.node_index]
                name = flow.names[node] or f"{kernel.type}_{kernel.node_index}"
                if (kernel.name, kernel.type) == (name, self._type(node)):
                    self._positions[node] = position
                else:
                    self.is_contradicted = True

    def _place_by_output(self) -> None:
        """A fused kernel's output keeps the name of its last node's, so its core lies just before that."""
        for position, kernel in self._unplaced():
            fusion = _fusion_of(kernel)
            passed = _VANISHING.union(fusion.around, *fusion.after)
            nodes = self._upstream(kernel, None if fusion.is_block else passed)
            cores = (node for node in nodes if self._type(node) in (kernel.type, *fusion.cores))
            if (core := next(cores, None)) is not None:
                self._positions[core] = position

    def _upstream(self, kernel: Kernel, passed: frozenset[str] | None) -> list[int]:
        """Return the nodes without a kernel that lead to this one's outputs, the nearest first.

        The search goes on only through nodes of the `passed` types or, if that is None, of any.
        """
        flow = self._flow
        makers = dict.fromkeys(flow.makers[name] for name in self._file_outputs(kernel))
        found = [i for i in makers if i not in self._positions or self._is_inside(i, kernel)]
        for node in found:
            if passed is None or self._type(node) in passed:
                found += [i for i in flow.feeders[node] if i not in found and self._is_inside(i, kernel)]
        return found

    def _file_outputs(self, kernel: Kernel) -> list[str]:
        """Return the file's names for a kernel's outputs, which may pass through added kernels first."""
        names = list(filter(None, kernel.outputs))
        for name in names:
            if name not in self._flow.makers:
                names += self._adapted.get(name, ())
        return [name for name in names if name in self._flow.makers]

    def _is_inside(self, node: int, kernel: Kernel) -> bool:
        """Return whether a node may be part of this kernel, since no other does it or makes its outputs."""
        if node in self._positions:
            return self._kernels[self._positions[node]] is kernel
        tensors = self._flow.subgraph.tensors
        return not any(tensors[i].name in self._computed for i in self._flow.operators[node].outputs)

    def _place_by_name(self) -> None:
        counts = Counter(self._flow.names)
        named = {name: node for node, name in enumerate(self._flow.names) if name and counts[name] == 1}
        claims = defaultdict(list)
        for position, kernel in self._unplaced():
            if (node := self._namesake(kernel, named)) is not None and node not in self._positions:
                claims[node].append(position)
        self._positions.update((node, found[0]) for node, found in claims.items() if len(found) == 1)

    def _namesake(self, kernel: Kernel, named: dict[str, int]) -> int | None:
        name, fusion = _TOKENS.sub("", kernel.name), _fusion_of(kernel)
        if (blocked := _BLOCKED.fullmatch(name)) and blocked[1] in self._flow.makers:
            node = self._flow.makers[blocked[1]]
            # It is named after the output of the last node that had been merged into it by then.
            while kernel.type == "Conv" and not blocked[2] and self._type(node) != "Conv":
                feeders = self._flow.feeders[node]
                if len(feeders) != 1 or self._type(node) not in ACTIVATIONS | FOLDED_INTO_WEIGHTS:
                    return None
                node = feeders[0]
            return node
        if derived := _DERIVED.fullmatch(name.removeprefix("fused ")):
            return named.get(derived[1])
        for candidate in (kernel.name, name, name.removeprefix("fused ")):
            # A kernel that is named after its own type has no namesake but by chance.
            if candidate in named and candidate != kernel.type:
                is_related = self._type(named[candidate]) in (kernel.type, *fusion.cores)
                return named[candidate] if is_related else None
        return None

    def _place_by_order(self) -> bool:
        """Place the kernels for which only one node is left. Return whether there was any."""
        families = defaultdict(list)
        for position, kernel in self._unplaced():
            if (cores := _fusion_of(kernel).cores) and not _INLINED.search(kernel.name):
                families[cores].append(position)
        for cores, positions in families.items():
            after, before = self._flow.windows(self._positions, len(self._kernels))
            nodes = [node for node in self._flow.varying_inputs if self._is_free(node, cores)]
            # If there are as many of each, every node has one of these kernels, and they keep its order.
            relatives = self._flow.relatives(nodes) if len(nodes) == len(positions) else {}
            claims = defaultdict(list)
            for rank, position in enumerate(positions):
                fitting = [
                    node
                    for node in nodes
                    if after[node] < position < before[node]
                    and (not relatives or relatives[node][0] <= rank < len(nodes) - relatives[node][1])
                ]
                if len(fitting) == 1:
                    claims[fitting[0]].append(position)
            if sure := {node: found[0] for node, found in claims.items() if len(found) == 1}:
                self._positions.update(sure)
                return True
        return False

    def _merged(self) -> dict[int, int]:
        """Return, for each node that was merged into a kernel, that kernel's position."""
        after, before = self._flow.windows(self._positions, len(self._kernels))
        merged: dict[int, int] = {}
        # A chain has first call on a node, since a formula's types also fit the bias before it.
        for find in (self._chain, self._formula, self._block):
            claims = defaultdict(set)
            for core, position in self._positions.items():
                for node in find(core, _fusion_of(self._kernels[position]), merged):
                    if after[node] <= position <= before[node]:
                        claims[node].add(position)
            merged.update((node, found.pop()) for node, found in claims.items() if len(found) == 1)
        return merged

    def _chain(self, core: int, fusion: Fusion, taken: dict[int, int]) -> list[int]:
        flow, last = self._flow, core
        chain = [
            i for i in flow.feeders[core] if self._is_free(i, fusion.before) and len(flow.readers[i]) == 1
        ]
        for types in fusion.after:
            if len(flow.readers[last]) != 1 or not self._is_free(node := flow.readers[last][0], types):
                continue
            is_unfoldable = types is FOLDED_INTO_WEIGHTS and flow.varying_inputs[node] > 1
            has_own_bias = self._type(core) == "Gemm" and self._type(node) not in ACTIVATIONS
            if not (is_unfoldable or has_own_bias):
                chain.append(last := node)
        return chain

    def _formula(self, core: int, fusion: Fusion, taken: dict[int, int]) -> list[int]:
        kernel = self._kernels[self._positions[core]]
        if self._type(core) == kernel.type:  # the file has the whole formula as one node
            return []
        found, types = [core], fusion.around and fusion.around | fusion.cores
        for node in found:
            neighbours = *self._flow.feeders[node], *self._flow.readers[node]
            found += [i for i in neighbours if self._is_free(i, types) and i not in taken and i not in found]
        return found[1:]

    def _block(self, core: int, fusion: Fusion, taken: dict[int, int]) -> list[int]:
        nodes = self._upstream(self._kernels[self._positions[core]], None) if fusion.is_block else []
        return [node for node in nodes if node != core and node not in taken]

    def _unplaced(self) -> list[tuple[int, Kernel]]:
        placed, count = set(self._positions.values()), len(self._flow.loaded)
        return [(i, k) for i, k in enumerate(self._kernels) if i not in placed and k.node_index >= count]

    def _is_free(self, node: int, types: frozenset[str]) -> bool:
        return node not in self._positions and self._type(node) in types

    def _type(self, node: int) -> str:
        return self._flow.operators[node].type


def _fusion_of(kernel: Kernel) -> Fusion:
    is_blocked = kernel.type == "Conv" and "_nchwc" in kernel.name
    return FUSED_CONV if is_blocked else FUSIONS.get(kernel.type, _NO_FUSION)
