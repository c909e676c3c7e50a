"""Records the module calls of one run and the operators inside them."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from time import perf_counter_ns
from typing import Any

from instrument import (
    LAUNCH_SUFFIX,
    EventType,
    Layout,
    OperatorInfo,
    Probe,
    Publisher,
    Recorder,
    Step,
    Steps,
    raise_if_interruption,
)
from runtime.engines.torch.clock import Clock, Readings, Tape, names_in, proved_clock
from runtime.engines.torch.tensors import CPU, RunTensors, TensorNames, device_of, shapes_of
from runtime.engines.torch.tree import Node, Shapes, Tree
from runtime.plans import FUSED, STEPWISE, TAPPED, TIMED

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


_TENSORS = int(EventType.TENSOR_EVENT)

_MAX_MARKS = 1 << 15
"""A run's module calls are timed until they have made this many marks, which is two for each."""
_NO_TAPE = Tape()

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Caller:
    """What one thread is doing in PyTorch's modules. Each call of a module puts these back when it ends."""

    __slots__ = ("models", "recording")

    def __init__(self) -> None:
        self.models: tuple[ModuleRecorder, ...] | None = None
        """The tapped models that the thread is inside, or None if it is in no module at all."""
        self.recording: Recording | None = None
        """Hears the calls of submodules."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.caller = Caller()


this_thread = _PerThread()


class ModuleRecorder(Recorder):
    """The outermost call of a model is a run. Its submodules are operators, and PyTorch's own are kernels."""

    is_sealed = False

    def __init__(self, tree: Tree, publisher: Publisher, layouts: Layouts) -> None:
        self.tree, self.publisher, self._layouts = tree, publisher, layouts
        self._tensor_names: TensorNames | None = None

    def input_shapes(self, inputs: Inputs) -> Shapes:
        args, kwargs = inputs
        return plain_shapes(shapes_of((*args, *kwargs.values())))

    def start(self, probe: Probe, inputs: Inputs) -> Recording | None:
        args, kwargs = inputs
        module, caller = self.tree.module(), this_thread.caller
        device = device_of(module, (*args, *kwargs.values()))
        recording: Recording | None
        if probe.wants & _TENSORS:
            self._tensor_names = self._tensor_names or TensorNames(self.tree.root, module)
            tensors = RunTensors(self._tensor_names, probe)
            tensors.inputs(args, kwargs)
            plan, recording = TAPPED, LiveRecording(self.tree, probe, device, tensors)
        elif probe.wants_live & MODULES:
            plan, recording = STEPWISE, LiveRecording(self.tree, probe, device, None)
        elif probe.wants & (MODULES | KERNELS) and not _is_timed_from_outside(module, probe, caller):
            plan, recording = TIMED, TimedRecording(self.tree, probe, device, self._layouts)
        else:
            plan, recording = FUSED, None
        probe.plan = plan if device == CPU else plan + LAUNCH_SUFFIX
        if recording:
            probe.set_plan(probe.plan)  # live events are published before the run ends
            recording.start(caller)
        return recording

    def stop(self, probe: Probe, token: Recording | None, result: Any, error: BaseException | None) -> None:
        caller = this_thread.caller
        recording = token or caller.recording  # a signal's exception may have come before `start` returned
        if recording and recording.probe is probe:
            recording.stop(caller)
            if not recording.is_published:
                recording.is_published = True
                recording.publish(result, error)


def _is_timed_from_outside(module: Any, probe: Probe, caller: Caller) -> bool:
    """Say whether the run around this call publishes the same submodules on the same bus."""
    outer = caller.recording
    return outer is not None and outer.probe.bus is probe.bus and id(module) in outer.tree.members


class Recording(ABC):
    """Hears the submodule calls of one run. A fault in it never fails a call: it is kept for the end."""

    def __init__(self, tree: Tree, probe: Probe, device: str) -> None:
        self.tree, self.probe, self._device = tree, probe, device
        self.is_published = False
        self._outer: Recording | None = None
        self._running_tape: Tape | None = None
        """The tape that the thread writes to, which may be that of a run around this one."""
        self._fault: Exception | None = None

    def start(self, caller: Caller) -> None:
        """Take the thread's calls over from the run around this one, if there is any."""
        outer = self._outer = caller.recording
        self._running_tape = outer._running_tape if outer else None
        caller.recording, self.tree.may_walk = self, True

    def stop(self, caller: Caller) -> None:
        """Hand the thread's calls back. It is safe to repeat."""
        caller.recording = self._outer

    @abstractmethod
    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note that a module is about to be called. Return what to give to `leave`, or None to skip that."""

    @abstractmethod
    def leave(self, entered: Any, result: Any, is_failed: bool) -> None:
        """Note that the call has ended."""

    def publish(self, result: Any, error: BaseException | None) -> None:
        """Publish what is left, and raise any fault that was kept."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    def _keep(self, fault: Exception) -> None:
        raise_if_interruption(fault)
        if not isinstance(fault, RecursionError):  # the program's own, which it will meet in a moment
            self._fault = self._fault or fault


class TimedRecording(Recording):
    """Only appends marks while the run lasts, and leaves the rest to whoever reads its tape."""

    def __init__(self, tree: Tree, probe: Probe, device: str, layouts: Layouts) -> None:
        super().__init__(tree, probe, device)
        self._layouts = layouts
        self._clock: Clock | None = None
        self._tape = _NO_TAPE
        self._marks: list[Any] = []
        self._lost_modules = 0
        self._has_failures = False

    def start(self, caller: Caller) -> None:
        super().start(caller)
        self._clock = proved_clock() if self.probe.wants & KERNELS else None
        if self._clock:
            self._tape = self._running_tape = self._clock.start()

    def stop(self, caller: Caller) -> None:
        if self._clock:
            self._clock.switch_to(self._outer._running_tape if self._outer else None)
        super().stop(caller)

    def publish(self, result: Any, error: BaseException | None) -> None:
        marks, tape = self._marks, self._tape
        readings = self._clock.take(tape) if self._clock and tape is not _NO_TAPE else Readings()
        super().publish(result, error)
        if self._lost_modules or readings.lost_operators:
            self._layouts.warn_of_long_run(self.tree.root, self._lost_modules + readings.lost_operators)
        if marks or readings.script:
            times_ns = array("q", marks[MARK_ITEMS - 1 :: MARK_ITEMS])
            times_ns.append(perf_counter_ns())
            del marks[MARK_ITEMS - 1 :: MARK_ITEMS]
            signature = self.tree.root, self._device, tuple(marks), readings.script
            times = times_ns.tobytes() + readings.times
            if self._has_failures:
                layout, failed = self._layouts.of_failed(signature)
                self.probe.tape(layout, times, failed=failed)
            else:
                self.probe.tape(self._layouts.of(signature), times)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | None:
        try:
            node = self.tree.node_of(module)
            if node is None:
                return None
            if len(self._marks) >= _MAX_MARKS * MARK_ITEMS:
                self._lost_modules += 1
                return None
            shapes = shapes_of((*args, *kwargs.values()) if kwargs else args)
            self._marks += node, shapes, self._tape.readings, perf_counter_ns()
        except Exception as error:
            self._keep(error)
            return None
        return node

    def leave(self, entered: Node, result: Any, is_failed: bool) -> None:
        end_ns = perf_counter_ns()
        if is_failed:
            self._has_failures = True
        try:
            shapes = None if is_failed else shapes_of((result,))
            self._marks += entered.index, shapes, self._tape.readings, end_ns
        except Exception as error:
            self._keep(error)


class LiveRecording(Recording):
    """Publishes tensors and spans as they happen. An event's output shapes are there once it has ended."""

    def __init__(self, tree: Tree, probe: Probe, device: str, tensors: RunTensors | None) -> None:
        super().__init__(tree, probe, device)
        self._tensors = tensors
        self._open: Node | None = None

    def publish(self, result: Any, error: BaseException | None) -> None:
        super().publish(result, error)
        if self._tensors and error is None:
            self._tensors.outputs(self.tree.root, result)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            node = self.tree.node_of(module)
            if node is None:
                return None
            around, self._open = self._open, node
            if self._tensors:
                self._tensors.entering(node, around, args, kwargs)
            if not self.probe.wants & MODULES:
                return node, around, (), None
            inputs = shapes_of((*args, *kwargs.values()))
            event = self.probe.begin(node.type, node.index, operator_info(node, self._device, inputs, ()))
        except Exception as error:
            self._keep(error)
            return None
        return node, around, inputs, event

    def leave(self, entered: Any, result: Any, is_failed: bool) -> None:
        node, self._open, inputs, event = entered
        try:
            if event is not None and not is_failed:
                event.operator = operator_info(node, self._device, inputs, shapes_of((result,)))
            self.probe.end(event, failed=is_failed)
            if self._tensors and not is_failed:
                self._tensors.outputs(node, result)
        except Exception as error:
            self._keep(error)
