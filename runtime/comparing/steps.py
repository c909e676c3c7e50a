"""One run of a model as a list of steps with their values, and the pairing of two such runs by value."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from runtime.comparing.answers import SQNR_LIMIT_DB, decibels
from runtime.engines.onnxruntime.dataflow import names_read
from runtime.model.graph import ABSENT, Array, Model, OnnxModel, Operator, Subgraph
from sinks.layer_names import layer_of_name

INPUT, WEIGHT = "input", "weight"
"""The types of the steps that compute nothing."""
OPAQUE = "TorchScript"
"""The type of a step whose making cannot be seen."""
READS_ONLY_SHAPE = re.compile(r"shape|size|\w+_like|new_\w+", re.IGNORECASE)

_MASKED_BELOW = -9000
_PROBED_VALUES = 256
_SURELY_RELATED_DB = 25
_MOST_WRAPPERS = 2
_AXIS_ORDERS: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 0)],
    3: list(itertools.permutations(range(3)))[1:],
    4: [(0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3), (0, 1, 3, 2), (2, 3, 1, 0), (3, 2, 0, 1), (3, 0, 1, 2)],
    5: [(0, 2, 3, 4, 1), (0, 4, 1, 2, 3)],
}
"""Where converters move the axes that are longer than 1, of images, attention heads and filters."""


@dataclass(eq=False)
class Step:
    """One tensor of a run, and how it was made."""

    name: str
    layer: str
    """The path of its PyTorch module, or an empty text."""
    type: str
    reads: Sequence[Step] = field(default=(), repr=False)
    values: Array | None = field(default=None, repr=False)
    """None if the engine does not show them."""
    is_training: bool = False
    """It works as in training: on the batch's statistics, or with random numbers."""
    after_decision: Step | None = field(default=None, repr=False)
    """The tensor whose value Python last asked for, inside a module that has not yet returned."""

    def __post_init__(self) -> None:
        self.varies: bool = self.type == INPUT or any(read.varies for read in self.reads)
        """Whether it depends on the values of the inputs."""

    @cached_property
    def numbers(self) -> Array | None:
        """The values to pair it by, with masked ones at 0. None for indexes, masks and fills, which recur."""
        values = self.values
        if values is None or values.dtype.kind != "f" or values.size < 2:
            return None
        if not values.min() > _MASKED_BELOW:
            values = np.where(values <= _MASKED_BELOW, 0, values)
        is_mask = ((values == 0) | (values == 1)).all()
        return None if is_mask or values.min() == values.max() else values

    @property
    def weights(self) -> list[Step]:
        return [read for read in self.reads if not read.varies and read.numbers is not None]


@dataclass(frozen=True)
class Trace:
    steps: Sequence[Step]
    """In the order in which they were made."""
    outputs: Sequence[Step]

    @cached_property
    def readers(self) -> Mapping[Step, list[Step]]:
        readers = defaultdict(list)
        for step in self.steps:
            for read in dict.fromkeys(step.reads):
                readers[read].append(step)
        return readers

    def leading_to(self, outputs: Iterable[Step]) -> Trace:
        """Return the part from which these are computed."""
        ends = list(outputs)
        needed = set(ends)
        for step in reversed(self.steps):
            if step in needed:
                needed.update(step.reads)
        return Trace([step for step in self.steps if step in needed], ends)


def steps_of_graph(model: Model, graph: Subgraph, arrays: Mapping[str, Array]) -> dict[str, Step]:
    """Return a model file's steps by the names of their tensors. `arrays` has the values that are known."""
    steps: dict[str, Step] = {}
    for index, tensor in enumerate(graph.tensors):
        if index not in graph.producers:
            values = arrays.get(tensor.name, tensor.data)
            steps[tensor.name] = Step(tensor.name, "", INPUT if index in graph.inputs else WEIGHT, (), values)
    for operator in graph.operators:
        names = [graph.tensors[i].name for i in operator.inputs if i != ABSENT]
        if isinstance(model, OnnxModel):
            names = list(names_read(model, graph, operator))
        is_blind = READS_ONLY_SHAPE.fullmatch(operator.type)
        reads = [steps[name] for name in names if name in steps and not is_blind]
        # A batch normalization has further outputs, the new statistics, only in training.
        is_training = operator.type == "BatchNormalization" and len(operator.outputs) > 1
        is_training |= operator.type == "Dropout"
        for name in (graph.tensors[i].name for i in operator.outputs):
            layer = module_path(operator)
            steps[name] = Step(name, layer, operator.type, reads, arrays.get(name), is_training)
    return steps


def module_path(operator: Operator) -> str:
    """PyTorch's newer exporter notes the path. The older one names a node `/layer1/layer1.0/conv1/Conv`."""
    if operator.torch_origin:
        return operator.torch_origin[0]
    scopes = layer_of_name(operator.node_name) if operator.node_name.startswith("/") else ()
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def level_db(expected: Array, actual: Array) -> float:
    """Return the SQNR of as many values, taken in the order in which they lie."""
    signal = expected.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        error = signal - actual.ravel()
        return decibels(float(signal @ signal), float(error @ error))


def layouts(array: Array) -> Iterator[Array]:
    """Yield the array, and its views in the other layouts that a converter may choose."""
    yield (array := array.squeeze())
    yield from map(array.transpose, _AXIS_ORDERS.get(array.ndim, ()))


def laid_out_like(expected: Array, actual: Array) -> Array:
    """Return as many values in the layout in which they are nearest to `expected`, and in its shape."""
    return max(layouts(actual), key=lambda view: level_db(expected, view)).reshape(expected.shape)


class Pairing:
    """Finds, for each step of two runs, the nearest values in the other, whatever their layout and shape.

    A step with weights is held to its own layer where the other run has names, so swapped layers do not pass.
    """

    def __init__(self, ours: Trace, theirs: Trace) -> None:
        self.levels: dict[Step, float] = {}
        """The SQNR of each step of either run against its partner."""
        self.partners: dict[Step, Step] = {}
        self._layers = _shared_layers(ours, theirs)
        their_groups = _by_size(theirs.steps)
        for size, own in _by_size(ours.steps).items():
            if size in their_groups:
                self._pair(own, their_groups[size], size)

    def level(self, step: Step) -> float:
        return self.levels.get(step, -SQNR_LIMIT_DB)

    def layer(self, step: Step) -> str:
        """Return the name by which both runs know the step's layer."""
        return self._layers[step]

    def _pair(
        self, ours: Sequence[tuple[Step, Array]], theirs: Sequence[tuple[Step, Array]], size: int
    ) -> None:
        """A few values of each layout pick the pairs that are worth comparing in full."""
        places = np.random.default_rng(0).choice(size, min(size, _PROBED_VALUES), replace=False)
        views = [(step, view) for step, numbers in theirs for view in layouts(numbers)]
        probes = np.array([view.flat[places] for _, view in views], np.float64)
        layers = np.array([self.layer(step) if step.varies else "" for step, _ in views])
        varying = np.array([step.varies for step, _ in views])
        for step, numbers in ours:
            probe, layer = numbers.flat[places].astype(np.float64), self.layer(step)
            with np.errstate(all="ignore"):
                errors = np.nan_to_num(np.square(probes - probe).sum(1), nan=np.inf)
            is_held = step.varies and step.weights and layer and layer in layers
            allowed = np.flatnonzero(layers == layer if is_held else varying == step.varies)
            limit = max(errors[allowed].min(initial=np.inf), probe @ probe / 10 ** (_SURELY_RELATED_DB / 10))
            for other, view in (views[at] for at in allowed if errors[at] <= limit < np.inf):
                level = level_db(numbers, view)
                for one, partner in ((step, other), (other, step)):
                    if level > self.level(one):
                        self.levels[one], self.partners[one] = level, partner


def _by_size(steps: Iterable[Step]) -> dict[int, list[tuple[Step, Array]]]:
    groups = defaultdict(list)
    for step in steps:
        if step.numbers is not None:
            groups[step.numbers.size].append((step, step.numbers))
    return groups


def _shared_layers(*traces: Trace) -> dict[Step, str]:
    """Leave out the wrapper in which a module was exported, and the number of a module's second call."""
    paths = [{step: re.sub(r"_\d+$", "", step.layer).split(".") for step in trace.steps} for trace in traces]
    choices = [
        [{step: ".".join(path[depth:]) for step, path in own.items()} for depth in range(_MOST_WRAPPERS + 1)]
        for own in paths
    ]
    pairs = [(choices[0][0], theirs) for theirs in choices[1]] + [
        (ours, choices[1][0]) for ours in choices[0]
    ]
    ours, theirs = max(pairs, key=lambda pair: len({*pair[0].values()} & {*pair[1].values()} - {""}))
    return ours | theirs
