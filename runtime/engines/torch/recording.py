"""Times the submodule calls of one run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from time import perf_counter_ns
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from instrument import EventType, OperatorInfo, Probe, Step, Steps
from runtime.engines.torch.door import Call
from runtime.engines.torch.tensors import RunTensors
from runtime.engines.torch.tree import Node
from runtime.engines.torch.values import Shapes, shapes_of

OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)

_INT_ALONE = frozenset([int])
_KEPT_LAYOUTS = 128
_KEPT_OPERATORS = 16384

Trail = tuple[Any, ...]
"""A run's calls in order: a node and its input shapes where one begins, and its output shapes where it ends.

A lone `Size` stands for a tuple of one, and None for the outputs of a call that raised.
"""


class Caller(threading.local):
    """What one thread is doing in the tapped module."""

    is_inside = False
    recording: Recording | None = None
    detour: LiveRecording | TensorRecording | None = None
    """Makes the submodules' calls if there is no `recording`."""


def relay(
    caller: Caller, node: Node, module: Call, compiled: Call | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the weakly held submodule. This is written out in one piece, because each further call shows."""
    call = compiled or module()._call_impl
    if is_dynamo_compiling():
        return call(*args, **kwargs)
    recording = caller.recording
    if recording is None:
        detour = caller.detour
        return call(*args, **kwargs) if detour is None else detour.call(node, call, args, kwargs)
    trail, readings_ns = recording.trail, recording.readings_ns
    if kwargs or len(args) != 1 or type(args[0]) is not Tensor or args[0].is_nested:
        trail += node, shapes_of((*args, *kwargs.values()))
    else:
        trail += node, args[0].shape
    readings_ns.append(perf_counter_ns())
    try:
        result = call(*args, **kwargs)
    except BaseException:
        readings_ns.append(perf_counter_ns())
        trail.append(None)
        raise
    readings_ns.append(perf_counter_ns())
    trail.append(result.shape if type(result) is Tensor and not result.is_nested else shapes_of((result,)))
    return result


class Layout(NamedTuple):
    """All that follows from a trail."""

    steps: Steps
    order: list[int]
    """For each step's start and end, its position among the clock's readings."""
    failed: list[int]


class Layouts:
    """Remembers the latest kinds of run, so that the bus and the sinks can reuse their work."""

    def __init__(self) -> None:
        operator = lru_cache(_KEPT_OPERATORS)(_operator)
        self.of: Callable[[Trail, str], Layout] = lru_cache(_KEPT_LAYOUTS)(
            lambda trail, device: _layout(trail, device, operator)
        )


def _layout(trail: Trail, device: str, operator: Callable[..., OperatorInfo]) -> Layout:
    steps: list[Any] = []
    order, failed, unended = list[int](), list[int](), list[tuple[int, Node, Any]]()
    items = iter(trail)
    for reading, item in enumerate(items):
        if type(item) is Node:
            unended.append((len(steps), item, next(items)))
            steps.append(None)
            order += reading, reading
            continue
        position, node, inputs = unended.pop()
        parent = unended[-1][0] if unended else -1
        steps[position] = Step(node.type, node.index, operator(node, device, inputs, item), parent=parent)
        order[2 * position + 1] = reading
        if item is None:
            failed.append(position)
    return Layout(Steps(steps), order, failed)


def _operator(node: Node, device: str, inputs: Any, outputs: Any) -> OperatorInfo:
    inputs, outputs, work = _plain(inputs), _plain(outputs), node.work
    return OperatorInfo(
        node.path,
        device,
        input_shapes=inputs,
        output_shapes=outputs,
        size_bytes=work.item_bytes and work.size_bytes(inputs, outputs),
        layer=node.layer,
        dtype=work.dtype,
        multiply_adds=work.multiply_adds(inputs, outputs) if work.formula else 0,
    )


def _plain(shapes: Any) -> Shapes:
    """Turn `Size`s into tuples, with -1 for a jagged tensor's symbolic size."""
    plain = (tuple(shapes),) if type(shapes) is Size else tuple(map(tuple, shapes or ()))
    if _INT_ALONE.issuperset(map(type, chain(*plain))):
        return plain
    return tuple(tuple(size if type(size) is int else -1 for size in shape) for shape in plain)


class Recording:
    """Collects a run's spans, to be published as one batch. `relay` writes into it."""

    def __init__(self, probe: Probe, device: str) -> None:
        self._probe, self._device = probe, device
        self.trail: list[Any] = []
        self.readings_ns: list[int] = []

    def publish(self, layouts: Layouts) -> None:
        """Publish what has been collected, unless a signal's exception has left it incomplete."""
        trail, readings_ns = tuple(self.trail), self.readings_ns
        if not trail or 2 * len(trail) != 3 * len(readings_ns):
            return
        try:
            steps, order, failed = layouts.of(trail, self._device)
        except TypeError:  # a symbolic size cannot be hashed
            steps, order, failed = _layout(trail, self._device, _operator)
        self._probe.spans(steps, [readings_ns[i] for i in order], failed=failed)


class LiveRecording:
    """Publishes each span as it happens. An event's output shapes are there once it has ended."""

    def __init__(self, probe: Probe, device: str) -> None:
        self._probe, self._device = probe, device

    def call(self, node: Node, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one submodule's call."""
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
    """Publishes tensors around each call, and its span too if somebody wants that."""

    def __init__(self, tensors: RunTensors, timed: LiveRecording | None, guarded: Call) -> None:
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
