"""Judges what the clock saw in a run's tensors, and names the file's node that made a NaN or an infinity."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from instrument import Blame, Contents, Culprit, ModelInfo, TensorInfo
from runtime.engines.onnxruntime.clock import Kernel, Sighting
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import KernelMap
from runtime.model.graph import Array, OnnxModel

_READS_UNSEEN = re.compile("^(If|Loop|Scan)$|Sequence|Optional")
"""A kernel does not name what its branches read, and sequences and optionals are not looked into."""


def blame_among(
    model: ModelInfo | None,
    kernels: Mapping[int, Kernel],
    sightings: Sequence[Sighting],
    inputs: Mapping[str, Array | None],
) -> Blame:
    """Follow the faults through the outermost kernels, which go by their rows, as does a culprit's index.

    `inputs` are the model's, in order. Of one that is None, only what the kernels read of it is known.
    """
    read: dict[str, Contents] = {}
    written: dict[int, dict[int, Contents]] = defaultdict(dict)
    for row, place, contents in sightings:
        names = kernels[row].inputs
        if place < len(names):
            read[names[place]] = contents
        else:
            written[row][place - len(names)] = contents
    blame, suspicious = Blame(), list(inputs)
    for index, (name, array) in enumerate(inputs.items()):
        info = TensorInfo(name, 0, index, TensorInfo.INPUT, id=name)
        blame.add(model, info, read.get(name) if array is None else Contents.of(array), is_request=True)
    for row, kernel in kernels.items():
        reads = (*kernel.inputs, *suspicious) if _READS_UNSEEN.search(kernel.type) else kernel.inputs
        for position, name in enumerate(kernel.outputs):
            info = TensorInfo(name, 0, row, position, kernel.type, id=name, reads=reads)
            blame.add(model, info, written[row].get(position))
        suspicious += [kernel.outputs[position] for position in written[row]]
    return blame


def as_in_file(
    culprit: Culprit, kernels: Mapping[int, Kernel], read_model: Callable[[], OnnxModel | None]
) -> tuple[Culprit, tuple[str, ...]]:
    """Return it with the file's node, and the types of all the nodes that its kernel stands for.

    A kernel that stands for no known node keeps its own names, and gets the negative index of its events.
    """
    tensor, role = replace(culprit.tensor, reads=()), None
    if model := read_model():
        graph = model.subgraphs[0]
        roles = KernelMap(Dataflow(model, graph), list(kernels.values())).roles
        role = roles[list(kernels).index(tensor.index)]
    if role is None:
        return culprit._replace(tensor=replace(tensor, index=-2 - kernels[tensor.index].node_index)), ()
    node = graph.operators[role.node]
    names = [graph.tensors[index].name for index in node.outputs]
    position = names.index(tensor.name) if tensor.name in names else 0
    id = 0, node.outputs[position]
    named = TensorInfo(names[position], 0, node.index, position, node.type, id=id)
    covered = sorted([role.node, *role.merged])
    return culprit._replace(tensor=named), tuple(graph.operators[index].type for index in covered)
