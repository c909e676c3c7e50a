"""Which nodes of one graph of an ONNX file feed which."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from runtime.graph.model import OnnxModel, Operator, Subgraph, Tensor


class Dataflow:
    """Nodes go by their indexes in the file. Those that compute only constants have no edges."""

    def __init__(self, model: OnnxModel, subgraph: Subgraph) -> None:
        self.subgraph, self.operators = subgraph, subgraph.operators
        self.names = model.node_names[subgraph.index]
        unfolded = [operator.index for operator in self.operators if operator.type != "Constant"]
        self.loaded = model.ort_numbering.get(subgraph.index, unfolded)
        """The nodes in the order in which onnxruntime numbers them."""
        self.makers = {subgraph.tensors[i].name: op.index for op in self.operators for i in op.outputs}
        """The node that makes each tensor, by the tensor's name."""
        self.varying_inputs: dict[int, int] = {}
        """For each node that depends on the request, how many of its inputs do."""
        self.feeders: list[list[int]] = [[] for _ in self.operators]
        self.readers: list[list[int]] = [[] for _ in self.operators]
        self._stored = model.constant_names
        constants = set(model.constant_names)
        for operator in self.operators:
            varying = [name for name in names_read(model, subgraph, operator) if name not in constants]
            if not varying:
                constants.update(subgraph.tensors[i].name for i in operator.outputs)
                continue
            self.varying_inputs[operator.index] = len(varying)
            for feeder in dict.fromkeys(self.makers[name] for name in varying if name in self.makers):
                self.feeders[operator.index].append(feeder)
                self.readers[feeder].append(operator.index)

    def matrices(self, node: int) -> list[tuple[int, Tensor]]:
        """Return the weights of two or more axes that a node reads, each with its place as an input."""
        inputs = enumerate(self.subgraph.stored_input(i) for i in self.operators[node].inputs if i >= 0)
        return [(i, t) for i, t in inputs if t and t.name in self._stored and len(t.shape) > 1]

    def windows(self, positions: Mapping[int, int], count: int) -> tuple[list[int], list[int]]:
        """Bound when each node's work was done, given the positions at which some of `count` kernels ran.

        The first list has the position of each node's last ancestor, the second that of its first descendant.
        """
        after, before = [-1] * len(self.operators), [count] * len(self.operators)
        for node in self.varying_inputs:
            after[node] = max((positions.get(i, after[i]) for i in self.feeders[node]), default=-1)
        for node in reversed(self.varying_inputs):
            before[node] = min((positions.get(i, before[i]) for i in self.readers[node]), default=count)
        return after, before

    def relatives(self, nodes: list[int]) -> dict[int, tuple[int, int]]:
        """Count, for each of these nodes, its ancestors and its descendants among them."""
        bits = {node: 1 << place for place, node in enumerate(nodes)}
        above, below = [0] * len(self.operators), [0] * len(self.operators)
        for node in self.varying_inputs:
            for feeder in self.feeders[node]:
                above[node] |= above[feeder] | bits.get(feeder, 0)
        for node in reversed(self.varying_inputs):
            for reader in self.readers[node]:
                below[node] |= below[reader] | bits.get(reader, 0)
        return {node: (above[node].bit_count(), below[node].bit_count()) for node in nodes}


def names_read(model: OnnxModel, subgraph: Subgraph, operator: Operator) -> Iterator[str]:
    """Yield the names of a node's inputs, and of what its branches or body read from around them."""
    yield from (subgraph.tensors[i].name for i in operator.inputs if i >= 0)
    for inner in (model.subgraphs[index] for index in operator.called_subgraphs):
        own = {inner.tensors[i].name for i in (*inner.inputs, *inner.producers)}
        read = [name for node in inner.operators for name in names_read(model, inner, node)]
        yield from {*read, *(inner.tensors[i].name for i in inner.outputs)} - own
