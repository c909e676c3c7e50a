"""One training step's work, with its events, and the losses and optimizers that it may use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from instrument import EventType, Probe, TensorGroup, TensorInfo, raise_if_interruption
from runtime.errors import InferenceError, InputError
from runtime.model.describing import taps_of
from runtime.model.graph import Array, Operator
from runtime.training.gradients import backward
from runtime.training.graph import TrainingGraph

Moments = tuple[Array, ...]

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-7

_NUMPY = "numpy"


def _mean_squared_error(y: Array, expected: Array) -> tuple[float, Array]:
    error, per_sample = y - expected, y[0].size
    return float(np.square(error).sum()) / per_sample, error * (2 / per_sample)


def _cross_entropy(logits: Array, expected: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -float((expected * log_p).sum()), np.exp(log_p) * expected.sum(-1, keepdims=True) - expected


LOSSES = {"mse": _mean_squared_error, "cross-entropy": _cross_entropy}
"""Each returns the loss summed over the batch, and its gradient."""


def _sgd(gradient: Array, moments: Moments, step: int) -> tuple[Array, Moments]:
    return gradient, ()


def _adam(gradient: Array, moments: Moments, step: int) -> tuple[Array, Moments]:
    first, second = moments or (np.zeros_like(gradient),) * 2
    first = _BETA1 * first + (1 - _BETA1) * gradient
    second = _BETA2 * second + (1 - _BETA2) * gradient * gradient
    return first / (1 - _BETA1**step) / (np.sqrt(second / (1 - _BETA2**step)) + _EPSILON), (first, second)


OPTIMIZERS = {"sgd": _sgd, "adam": _adam}
"""Each returns the direction to move against, and the new moments. Steps count from 1."""


@dataclass(frozen=True)
class TrainingState:
    """Weights and optimizer state. It never changes, so a failed step or a reader cannot see it torn."""

    weights: Mapping[int, Array]
    moments: Mapping[int, Moments]
    steps: int


class Step:
    def __init__(self, graph: TrainingGraph, state: TrainingState, probe: Probe | None) -> None:
        self._graph = graph
        self._state = state
        self._probe = probe
        self._values = {**graph.constants, **state.weights}
        self._gradients: dict[int, Array] = {}

    def forward(self, inputs: Sequence[Array]) -> None:
        subgraph, values = self._graph.subgraph, self._values
        values.update(zip(subgraph.inputs, inputs, strict=True))
        self._publish_values([], with_inputs=True)
        for operator, (region, kernel, backend) in self._graph.forward.items():
            with self._timed(operator, "forward", backend):
                values.update(zip(region.outputs, kernel([values[i] for i in region.inputs]), strict=True))
            self._publish_values([operator])

    def outputs(self) -> list[Array]:
        return [self._values[i] for i in self._graph.subgraph.outputs]

    def loss(self, names: Sequence[str], expected: Sequence[Array], scale: float) -> float:
        """Sum each output's named loss. As an operator, this follows the model's last one."""
        subgraph, total = self._graph.subgraph, 0.0
        kinds = "_AND_".join(sorted(set(names))).upper().replace("-", "_")
        operator = Operator(self._graph.operator_count, f"{kinds}_LOSS", subgraph.outputs, ())
        with self._timed(operator, "forward", _NUMPY):
            for output, name, target in zip(subgraph.outputs, names, expected, strict=True):
                last, gain = subgraph.producers.get(output), 1.0
                if name == "cross-entropy" and last and last.type == "SOFTMAX":
                    # From the logits, because a softmax that is sure and wrong has no slope left.
                    output, gain = last.inputs[0], last.options.get("beta", 1.0)
                y = self._values[output]
                if y.shape != target.shape:
                    raise InputError(f"the model gives {list(y.shape)}, but {list(target.shape)} is expected")
                loss, gradient = LOSSES[name](y * gain, target)
                total += loss * scale
                self._accumulate(output, gradient * (scale * gain))
        self._publish_gradients(operator, list(self._gradients), subgraph.outputs)
        return total

    def backward(self) -> None:
        graph, values = self._graph, self._values
        for operator in graph.path:
            (output,) = operator.outputs
            if output not in self._gradients:
                continue
            with self._timed(operator, "backward", _NUMPY):
                inputs = [values.get(i) for i in operator.inputs]
                wants_dx = operator.inputs[0] in graph.varying
                gradients = backward(operator, inputs, values[output], self._gradients.pop(output), wants_dx)
                for i, gradient in zip(operator.inputs, gradients, strict=False):
                    if i in graph.varying and gradient is not None:
                        self._accumulate(i, gradient)
            self._publish_gradients(operator, operator.inputs, operator.inputs)

    def update(self, optimizer: str, rate: float) -> TrainingState:
        weights, moments, steps = dict(self._state.weights), dict(self._state.moments), self._state.steps + 1
        for operator, tensors in self._graph.trained.items():
            with self._timed(operator, "update", _NUMPY):
                for i in self._gradients.keys() & tensors:
                    direction, moments[i] = OPTIMIZERS[optimizer](
                        self._gradients.pop(i), moments.get(i, ()), steps
                    )
                    weights[i] = weights[i] - rate * direction.reshape(weights[i].shape)
        return TrainingState(weights, moments, steps)

    def _accumulate(self, tensor: int, gradient: Array) -> None:
        earlier = self._gradients.get(tensor)
        self._gradients[tensor] = gradient if earlier is None else earlier + gradient

    @contextmanager
    def _timed(self, operator: Operator, phase: str, backend: str) -> Iterator[None]:
        event = self._probe.begin(operator.type, operator.index) if self._probe else None
        is_failed = True
        try:
            yield
            is_failed = False
        except InputError:
            raise
        except Exception as error:
            raise_if_interruption(error)
            raise InferenceError(
                f"operator {operator.index} ({operator.type}) failed in {phase}: {error}"
            ) from error
        finally:
            if event and self._probe:
                event.operator = self._graph.describe(operator, phase, backend, self._values)
                self._probe.end(event, failed=is_failed)

    def _publish_values(self, operators: Sequence[Operator], *, with_inputs: bool = False) -> None:
        if self._probe and self._probe.wants & EventType.TENSOR_EVENT:
            taps = taps_of(self._graph.subgraph, operators, with_inputs=with_inputs)
            self._probe.tensors(taps.group, [self._values[i] for i in taps.tensors])

    def _publish_gradients(self, operator: Operator, of: Sequence[int], inputs: Sequence[int]) -> None:
        if self._probe and self._probe.wants & EventType.TENSOR_EVENT:
            tensors, found = self._graph.subgraph.tensors, [i for i in of if i in self._gradients]
            read_values = [(0, i) for i in (*inputs, *operator.outputs)]
            reads = *read_values, *(("gradient", i) for i in operator.outputs)
            infos = []
            for position, i in enumerate(found):
                place = 0, operator.index, position, operator.type, "backward"
                infos.append(TensorInfo(f"gradient of {tensors[i].name}", *place, ("gradient", i), reads))
            self._probe.tensors(TensorGroup(infos), [self._gradients[i] for i in found])
