"""A model's first subgraph, made ready for batches and for weights that change."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from instrument import OperatorInfo
from runtime.engines.base import Engine
from runtime.engines.litert.engine import LiteRtEngine
from runtime.errors import ModelError
from runtime.model.graph import ABSENT, Array, Operator, Subgraph, Tensor
from runtime.model.region import Region
from runtime.model.tflite_writer import write_tflite
from runtime.stepwise.backend import Kernel
from runtime.stepwise.job import Values, describe_operator
from runtime.stepwise.numpy.backend import NumpyBackend
from runtime.training.gradients import WITH_WEIGHTS, has_gradient


class TrainingGraph:
    def __init__(self, engine: Engine, last: int | None) -> None:
        """The `last` operators of the file are trained, or all with None."""
        name = engine.describe().name
        if not isinstance(engine, LiteRtEngine) or engine.state != "none" or len(engine.model.subgraphs) > 1:
            raise ModelError(
                f"{name} cannot be trained: that takes a .tflite or .circle of one subgraph and no state"
            )
        self.original, self.model = engine.model, engine.folded
        """`model` is `original` with its constant operators computed."""
        graph = _for_any_batch(self.model.subgraphs[0])
        self.operator_count = len(engine.model.subgraphs[0].operators)
        first = 0 if last is None else self.operator_count - last
        self.trained = {
            operator: [i for i in operator.inputs[1:] if i != ABSENT and graph.tensors[i].is_constant]
            for operator in graph.operators
            if operator.index >= first and operator.type in WITH_WEIGHTS
        }
        self.weights: dict[int, Array] = {}
        for operator, weights in self.trained.items():
            for i in weights:
                data = graph.tensors[i].data
                if data is None or data.dtype != np.float32:
                    raise ModelError(
                        f"operator {operator.index} ({operator.type}) of {name} has no float32 weights"
                    )
                self.weights[i] = data
        if last != 0 and not self.weights:
            raise ModelError(
                f"there are no weights among the last {last or self.operator_count} operators of {name}"
            )
        if self.weights and engine.model.content is None:
            # New weights are served and exported as .tflite, which lacks some of circle's operators.
            try:
                write_tflite(self.model)
            except ModelError as error:
                raise ModelError(f"{name} cannot be trained: {error}") from error
        self.constants = {i: t.data for i, t in enumerate(graph.tensors) if t.data is not None}
        tensors = [replace(t, buffer=None) if i in self.weights else t for i, t in enumerate(graph.tensors)]
        self.subgraph = replace(graph, tensors=tuple(tensors))
        self._described: dict[tuple[int, str], tuple[int, OperatorInfo]] = {}
        self.varying = set(self.weights)
        """The tensors that depend on a trained weight."""
        self.path = self._trained_path()
        numpy, self.forward = NumpyBackend(engine.config), dict[Operator, tuple[Region, Kernel, str]]()
        for operator in graph.operators:
            region = Region.around(replace(self.model, content=None), self.subgraph, [operator])
            is_frozen = self.varying.isdisjoint(operator.inputs)
            backend = engine.placement[0, operator.index] if is_frozen else numpy
            if not is_frozen and not numpy.supports(region):
                raise ModelError(
                    f"the numpy backend cannot run operator {operator.index} ({operator.type}) of {name}"
                )
            kernel = backend.compile(region)
            kernel.prepare()
            self.forward[operator] = region, kernel, backend.name

    def describe(self, operator: Operator, phase: str, backend: str, values: Values) -> OperatorInfo:
        """Kept while the batch size stays, since this is asked inside the operator's time."""
        key, batch = (operator.index, phase), len(values[self.subgraph.inputs[0]])
        if self._described.get(key, (None,))[0] != batch:
            info = describe_operator(self.subgraph, operator, backend, values)
            self._described[key] = batch, replace(info, phase=phase)
        return self._described[key][1]

    def fingerprint(self) -> str:
        """Of all that training leaves as it is."""
        digest = hashlib.sha256(repr([(i, w.shape) for i, w in self.weights.items()]).encode())
        for tensor in self.subgraph.tensors:
            digest.update(b"" if tensor.buffer is None else tensor.buffer.tobytes())
        return digest.hexdigest()

    def _trained_path(self) -> list[Operator]:
        """The operators between a trained weight and an output, last first."""
        graph = self.subgraph
        for operator in graph.operators:
            if operator.type != "SHAPE" and not self.varying.isdisjoint(operator.inputs):
                self.varying.update(operator.outputs)
        needed, path = self.varying.intersection(graph.outputs), []
        for operator in reversed(graph.operators):
            if not needed.isdisjoint(operator.outputs):
                if not has_gradient(graph, operator):
                    raise ModelError(
                        f"operator {operator.index} ({operator.type}) of {self.model.name} has no gradient;"
                        " train only the operators after it"
                    )
                needed.update(self.varying.intersection(operator.inputs))
                path.append(operator)
        return path


def _for_any_batch(graph: Subgraph) -> Subgraph:
    """A converter writes a batch of 1 into each RESHAPE, which would refuse a larger one."""
    tensors, operators = list(graph.tensors), []
    for operator in graph.operators:
        if operator.type == "RESHAPE":
            x, y = tensors[operator.inputs[0]], tensors[operator.outputs[0]]
            if x.shape[:1] == y.shape[:1] == (1,) and -1 not in (y.shape_signature or ())[1:]:
                tensors.append(Tensor.constant("shape", np.array([-1, *y.shape[1:]], np.int32)))
                operator = replace(
                    operator, inputs=(operator.inputs[0], len(tensors) - 1), options={}, options_type=""
                )
        operators.append(operator)
    return replace(graph, tensors=tuple(tensors), operators=tuple(operators))
