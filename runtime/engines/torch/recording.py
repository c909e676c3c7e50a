"""Times the submodule calls of one run."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from time import perf_counter_ns
from typing import Any

from torch import Tensor

from instrument import EventType, OperatorInfo, Probe, Step, Steps
from runtime.engines.torch.door import Call
from runtime.engines.torch.tensors import RunTensors
from runtime.engines.torch.tree import Node
from runtime.engines.torch.values import Shapes, shapes_of

OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)

_KEPT_LAYOUTS = 128
_KEPT_STEPS = 16384

Visit = tuple[Node, int, Shapes, Shapes]
"""One call of a submodule: its node, the position of the call around it, and its input and output shapes."""


class Layouts:
    """Remembers the steps of the latest kinds of run, so that the bus and the sinks can reuse their work."""

    def __init__(self) -> None:
        step = lru_cache(_KEPT_STEPS)(_step)
        self.steps: Callable[[tuple[Visit, ...], str], Steps] = lru_cache(_KEPT_LAYOUTS)(
            lambda visits, device: Steps([step(visit, device) for visit in visits])
        )


def _step(visit: Visit, device: str) -> Step:
    node, parent, inputs, outputs = visit
    return Step(node.type, node.index, _operator(node, device, inputs, outputs), parent=parent)


def _operator(node: Node, device: str, inputs: Shapes, outputs: Shapes) -> OperatorInfo:
    def plain(shapes: Shapes) -> Shapes:  # a jagged tensor has a symbolic size
        return tuple(tuple(size if type(size) is int else -1 for size in shape) for shape in shapes)

    return OperatorInfo(node.path, device, input_shapes=plain(inputs), output_shapes=plain(outputs))


class Recording:
    """Collects a run's spans, to be published as one batch."""

    def __init__(self, probe: Probe, device: str) -> None:
        self._probe, self._device = probe, device
        self._visits: list[Any] = []
        self._times_ns: list[int] = []
        self._failed: list[int] = []
        self._open = -1

    def call(self, node: Node, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one submodule's call."""
        visits, times_ns, parent = self._visits, self._times_ns, self._open
        inputs = shapes_of((*args, *kwargs.values()) if kwargs else args)
        position = self._open = len(visits)
        visits.append(None)
        times_ns += 0, 0
        start_ns = perf_counter_ns()
        try:
            result = call(*args, **kwargs)
        except BaseException:
            times_ns[2 * position : 2 * position + 2] = start_ns, perf_counter_ns()
            visits[position], self._open = (node, parent, inputs, ()), parent
            self._failed.append(position)
            raise
        times_ns[2 * position + 1] = perf_counter_ns()
        times_ns[2 * position] = start_ns
        is_dense = type(result) is Tensor and not result.is_nested
        visits[position] = node, parent, inputs, (result.shape,) if is_dense else shapes_of((result,))
        self._open = parent
        return result

    def publish(self, layouts: Layouts) -> None:
        """Publish what has been collected."""
        if not self._visits or None in self._visits:  # a signal's exception came between two of our lines
            return
        try:
            steps = layouts.steps(tuple(self._visits), self._device)
        except TypeError:  # a symbolic size cannot be hashed
            steps = Steps([_step(visit, self._device) for visit in self._visits])
        self._probe.spans(steps, self._times_ns, failed=self._failed)


class LiveRecording(Recording):
    """Publishes each span as it happens. An event's output shapes are there once it has ended."""

    def call(self, node: Node, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = shapes_of((*args, *kwargs.values()))
        event = self._probe.begin(node.type, node.index, _operator(node, self._device, inputs, ()))
        try:
            result = call(*args, **kwargs)
        except BaseException:
            self._probe.end(event, failed=True)
            raise
        if event is not None:
            event.operator = _operator(node, self._device, inputs, shapes_of((result,)))
        self._probe.end(event)
        return result


class TensorRecording:
    """Publishes tensors around the calls of another recording, if there is one."""

    def __init__(self, tensors: RunTensors, timed: Recording | None, guarded: Call) -> None:
        self._tensors, self._timed, self._guarded = tensors, timed, guarded
        self._open: Node | None = None

    def call(self, node: Node, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one submodule's call."""
        caller, self._open = self._open, node
        try:
            self._guarded(self._tensors.entering, node, caller, args, kwargs)
            result = self._timed.call(node, call, args, kwargs) if self._timed else call(*args, **kwargs)
        finally:
            self._open = caller
        self._guarded(self._tensors.outputs, node, result)
        return result
