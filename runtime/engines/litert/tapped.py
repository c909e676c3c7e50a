"""The tapped plan: fused, with every operator's outputs made outputs of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import is_

from instrument import EventType, FloatBlock, Probe
from runtime.model.graph import Array, Model
from runtime.model.taps import taps_of
from runtime.plans import Request, WholeModelPlan
from runtime.stepwise.backend import WholeModel

_TENSORS = int(EventType.TENSOR_EVENT)


class Tapping:
    """`model` is the one to load. Only entry subgraphs are tapped: an engine hides what is in a branch."""

    def __init__(self, whole: Model, folded: Model) -> None:
        subgraphs = list(whole.subgraphs)
        self.routes = {}
        """For each entry subgraph: its group, their places in inputs + outputs, and how many answers."""
        for index in whole.entry_subgraphs:
            subgraph = subgraphs[index]
            taps = taps_of(subgraph, folded.subgraphs[index].operators, with_inputs=True)
            known = {*subgraph.inputs, *subgraph.outputs}
            outputs = (*subgraph.outputs, *(i for i in taps.tensors if i not in known))
            places = {tensor: place for place, tensor in enumerate((*subgraph.inputs, *outputs))}
            self.routes[index] = taps.group, [places[i] for i in taps.tensors], len(subgraph.outputs)
            subgraphs[index] = replace(subgraph, outputs=outputs)
        self.model = replace(whole, subgraphs=tuple(subgraphs), content=None)


class TappedPlan(WholeModelPlan):
    def __init__(self, whole: WholeModel, tapping: Tapping) -> None:
        super().__init__(whole)
        self._call = whole.run_borrowed
        self._routes = tapping.routes
        self._last_outputs: list[Array] = []
        self._tail: FloatBlock | None = None

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        (subgraph, inputs), outputs = request, super().run(request, probe)
        group, places, answers = self._routes[subgraph]
        if probe and probe.wants & _TENSORS:
            arrays = list(map([*inputs, *outputs].__getitem__, places))
            last = self._last_outputs
            if len(outputs) != len(last) or not all(map(is_, outputs, last)):
                self._last_outputs, self._tail = list(outputs), None
            elif self._tail is None:
                self._tail = _tail_of(arrays, places, len(inputs))
            probe.tensors(group, arrays, self._tail)
        return [output.copy() for output in outputs[:answers]]


def _tail_of(arrays: Sequence[Array], places: Sequence[int], input_count: int) -> FloatBlock:
    start = len(arrays)
    while start and places[start - 1] >= input_count and FloatBlock.takes(arrays[start - 1]):
        start -= 1
    return FloatBlock(arrays[start:])
