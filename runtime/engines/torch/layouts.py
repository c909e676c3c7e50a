"""Turns the marks and the clock's readings of a run into steps. As a rule that is on a writer's thread."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from instrument import EventType, Layout, OperatorInfo, Step, Steps
from runtime.engines.torch.clock import names_in
from runtime.engines.torch.tree import Node, Shapes

_log = logging.getLogger("optap")

MODULES = int(EventType.OPERATOR_INVOKE_EVENT)
KERNELS = int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
MARK_ITEMS = 4
"""Each start or end of a module's call is a mark: its node, its shapes, the clock's count of readings, and
the time. An end has only the node's index, and None for shapes if the call raised.
"""

_KEPT_LAYOUTS = 128
_KEPT_STEPS = 1 << 16

_Signature = tuple[Node, str, tuple[Any, ...], bytes]
"""What a run's steps follow from: the root, the device, the marks without times, and the clock's script."""


class Layouts:
    """Remembers the latest kinds of run of one model, so that the bus and the sinks can reuse their work."""

    def __init__(self) -> None:
        self._known: dict[_Signature, Layout] = {}
        self._steps = 0
        self._operator = lru_cache(_KEPT_STEPS // 4)(operator_info)
        self._has_warned = False

    def of(self, signature: _Signature) -> Layout:
        """Return the layout of the runs with this signature."""
        if layout := self._known.get(signature):
            return layout
        _, _, marks, script = signature
        modules, kernels = len(marks) // (2 * (MARK_ITEMS - 1)), script.count(0) // 2
        if len(self._known) >= _KEPT_LAYOUTS or self._steps >= _KEPT_STEPS:
            self._known, self._steps = {}, 0
        self._steps += modules + kernels
        read, types = (
            partial(_read, *signature, self._operator),
            MODULES * bool(marks) | KERNELS * bool(script),
        )
        layout = self._known[signature] = Layout(lambda: read()[:2], types, modules + kernels)
        return layout

    def of_failed(self, signature: _Signature) -> tuple[Layout, list[int]]:
        """Return the layout of a run in which a module raised, and the positions of the steps that did."""
        steps, picks, failed = _read(*signature, self._operator)
        return Layout(lambda: (steps, picks), steps.types, steps.size), failed

    def warn_of_long_run(self, root: Node, lost_calls: int) -> None:
        """Say once that the events of a run stop before its end."""
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "a run of %s was too long to keep whole: %d calls of modules or operators have no event",
                root.type,
                lost_calls,
            )


def _read(
    root: Node, device: str, marks: tuple[Any, ...], script: bytes, operator: Callable[..., OperatorInfo]
) -> tuple[Steps, list[int], list[int]]:
    """Return a run's steps, where on its tape each starts and ends, and which of them failed.

    The tape has the time of each mark, then that of the run's end, and then the clock's readings.
    """
    names, run_end = names_in(script), len(marks) // (MARK_ITEMS - 1)
    nest, reading = _Nest(root, device, operator, run_end), 0
    items: Iterator[Any] = iter((*marks, None, None, len(names)))
    for at, (node, shapes, readings) in enumerate(zip(items, items, items, strict=True)):
        for position in range(reading, readings):
            nest.kernel(names[position], run_end + 1 + position)
        reading = readings
        if type(node) is Node:
            nest.begin_module(node, shapes, at)
        elif node is not None:
            nest.end_module(node, shapes, at)
    return Steps(nest.steps), nest.picks, nest.failed


class _Nest:
    """Puts modules and kernels inside each other. A step whose end was missed ends with the one around it."""

    def __init__(self, root: Node, device: str, operator: Callable[..., OperatorInfo], run_end: int) -> None:
        self.steps: list[Step] = []
        self.picks: list[int] = []
        self.failed: list[int] = []
        self._device, self._operator, self._run_end = device, operator, run_end
        self._open = [-1]
        self._open_kernels: list[int] = []
        self._open_modules: list[tuple[Node, int, Shapes]] = [(root, -1, ())]

    def kernel(self, name: str, at: int) -> None:
        """Begin a kernel or, without a name, end one. It has the index and the path of its module."""
        if not name:
            self._end(self._open_kernels.pop(), at)
            return
        node = self._open_modules[-1][0]
        info = self._operator(node, self._device, None, None)
        kind = EventType.DELEGATE_OPERATOR_INVOKE_EVENT
        self._open_kernels.append(self._begin(Step(name, node.index, info, 0, kind, self._open[-1]), at))

    def begin_module(self, node: Node, inputs: Shapes, at: int) -> None:
        info = self._operator(node, self._device, None, None)
        position = self._begin(Step(node.type, node.index, info, parent=self._open[-1]), at)
        self._open_modules.append((node, position, inputs))

    def end_module(self, index: int, outputs: Shapes | None, at: int) -> None:
        if all(node.index != index for node, _, _ in self._open_modules):  # a signal had it end twice
            return
        node, position, inputs = self._open_modules.pop()
        while node.index != index:
            node, position, inputs = self._open_modules.pop()
        info = self._operator(node, self._device, inputs, outputs or ())
        self.steps[position] = self.steps[position]._replace(operator=info)
        self._end(position, at)
        if outputs is None:
            self.failed.append(position)

    def _begin(self, step: Step, at: int) -> int:
        position = len(self.steps)
        self.steps.append(step)
        self.picks += at, self._run_end
        self._open.append(position)
        return position

    def _end(self, position: int, at: int) -> None:
        while position in self._open:
            self.picks[2 * self._open.pop() + 1] = at


def operator_info(node: Node, device: str, inputs: Shapes | None, outputs: Shapes | None) -> OperatorInfo:
    """Describe a module's call or, without shapes, only its place."""
    if inputs is None or outputs is None:
        return OperatorInfo(node.path, device, layer=node.layer)
    inputs, outputs, work = plain_shapes(inputs), plain_shapes(outputs), node.work
    return OperatorInfo(
        node.path,
        device,
        input_shapes=inputs,
        output_shapes=outputs,
        size_bytes=work.size_bytes(inputs, outputs),
        layer=node.layer,
        dtype=work.dtype,
        multiply_adds=work.multiply_adds(inputs, outputs),
    )


def plain_shapes(shapes: Shapes) -> Shapes:
    """Turn each `torch.Size` into a tuple."""
    return tuple(map(tuple, shapes))
