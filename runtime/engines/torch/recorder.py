"""Records the module calls of one run and the operators inside them, and turns those into events."""

from __future__ import annotations

import logging
import threading
from array import array
from collections.abc import Callable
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
from runtime.planning.plans import FUSED, STEPWISE, TAPPED, TIMED

_log = logging.getLogger("optap")

KERNELS = int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_MODULES = int(EventType.OPERATOR_INVOKE_EVENT)
_TENSORS = int(EventType.TENSOR_EVENT)

_MAX_MARKS = 1 << 15
"""A run's module calls are timed until they have made this many marks, which is two for each."""
_MARK_ITEMS = 4
_KEPT_LAYOUTS = 128
_KEPT_STEPS = 1 << 16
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
        return _plain(shapes_of((*args, *kwargs.values())))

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
        elif probe.wants_live & _MODULES:
            plan, recording = STEPWISE, LiveRecording(self.tree, probe, device, None)
        elif probe.wants & (_MODULES | KERNELS) and not _is_timed_from_outside(module, probe, caller):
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


class Recording:
    """Hears the submodule calls of one run. A fault in it never fails a call: it is kept for the end."""

    def __init__(self, tree: Tree, probe: Probe, device: str) -> None:
        self.tree, self.probe, self._device = tree, probe, device
        self.is_published = False
        self._outer: Recording | None = None
        self._running_tape: Tape | None = None
        """The tape that the thread writes to, which may be that of a run around this one."""
        self._fault: Exception | None = None
        self._has_walked = False

    def start(self, caller: Caller) -> None:
        """Take the thread's calls over from the run around this one, if there is any."""
        outer = self._outer = caller.recording
        self._running_tape = outer._running_tape if outer else None
        caller.recording = self

    def stop(self, caller: Caller) -> None:
        """Hand the thread's calls back. It is safe to repeat."""
        caller.recording = self._outer

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note that a module is about to be called. Return what to give to `leave`, or None to skip that."""
        try:
            member = self.tree.members.get(id(module))
            if member is not None:
                found, parent, name, node = member
                if found() is module and (node is None or _child(parent(), name) is module):
                    return None if node is None else self._enter(node, args, kwargs)
            if not self._has_walked:  # the model has changed, or the module is no part of it
                self._has_walked = True
                self.tree.walk()
                return self.enter(module, args, kwargs)
        except RecursionError:
            pass
        except Exception as error:
            self._keep(error)
        return None

    def leave(self, entered: Any, result: Any, is_failed: bool) -> None:
        """Note that the call has ended."""
        end_ns = perf_counter_ns()
        try:
            self._leave(entered, result, is_failed, end_ns)
        except RecursionError:
            pass
        except Exception as error:
            self._keep(error)

    def publish(self, result: Any, error: BaseException | None) -> None:
        """Publish what is left, and raise any fault that was kept."""
        fault, self._fault = self._fault, None
        if fault:
            raise fault

    def _keep(self, fault: Exception) -> None:
        raise_if_interruption(fault)
        self._fault = self._fault or fault

    def _enter(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _leave(self, entered: Any, result: Any, is_failed: bool, end_ns: int) -> None:
        raise NotImplementedError


def _child(parent: Any, name: str) -> Any:
    return None if parent is None else parent._modules.get(name)


class TimedRecording(Recording):
    """Only appends while the run lasts, and leaves the rest to whoever reads its tape.

    Each start or end of a module's call is a mark: its node, its shapes, how many readings the clock had by
    then, and the time. An end has the node in a tuple, and no shapes if the call raised.
    """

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
            times_ns = array("q", marks[_MARK_ITEMS - 1 :: _MARK_ITEMS])
            times_ns.append(perf_counter_ns())
            del marks[_MARK_ITEMS - 1 :: _MARK_ITEMS]
            signature = self.tree.root, self._device, tuple(marks), readings.script
            times = times_ns.tobytes() + readings.times
            if self._has_failures:
                steps, picks, failed = _read(*signature, _operator)
                self.probe.tape(Layout(lambda: (steps, picks), steps.types, steps.size), times, failed=failed)
            else:
                self.probe.tape(self._layouts.of(signature), times)

    def _enter(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._marks) >= _MAX_MARKS * _MARK_ITEMS:
            self._lost_modules += 1
            return None
        shapes = shapes_of((*args, *kwargs.values()) if kwargs else args)
        self._marks += node, shapes, self._tape.readings, perf_counter_ns()
        return node

    def _leave(self, entered: Any, result: Any, is_failed: bool, end_ns: int) -> None:
        if is_failed:
            self._has_failures = True
        self._marks += (entered,), None if is_failed else shapes_of((result,)), self._tape.readings, end_ns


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

    def _enter(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        around, self._open = self._open, node
        if self._tensors:
            self._tensors.entering(node, around, args, kwargs)
        if not self.probe.wants & _MODULES:
            return node, around, (), None
        inputs = shapes_of((*args, *kwargs.values()))
        event = self.probe.begin(node.type, node.index, _operator(node, self._device, inputs, ()))
        return node, around, inputs, event

    def _leave(self, entered: Any, result: Any, is_failed: bool, end_ns: int) -> None:
        node, self._open, inputs, event = entered
        if event is not None and not is_failed:
            event.operator = _operator(node, self._device, inputs, shapes_of((result,)))
        self.probe.end(event, failed=is_failed)
        if self._tensors and not is_failed:
            self._tensors.outputs(node, result)


_Signature = tuple[Node, str, tuple[Any, ...], bytes]
"""What a run's steps follow from: the root, the device, the marks without times, and the clock's script."""


class Layouts:
    """Remembers the latest kinds of run of one model, so that the bus and the sinks can reuse their work."""

    def __init__(self) -> None:
        self._known: dict[_Signature, Layout] = {}
        self._steps = 0
        self._operator = lru_cache(_KEPT_STEPS // 4)(_operator)
        self._has_warned = False

    def of(self, signature: _Signature) -> Layout:
        """Return the layout of the runs with this signature."""
        if layout := self._known.get(signature):
            return layout
        _, _, marks, script = signature
        modules, kernels = len(marks) // (2 * (_MARK_ITEMS - 1)), script.count(0) // 2
        if len(self._known) >= _KEPT_LAYOUTS or self._steps >= _KEPT_STEPS:
            self._known, self._steps = {}, 0
        self._steps += modules + kernels
        read, types = (
            partial(_read, *signature, self._operator),
            _MODULES * bool(marks) | KERNELS * bool(script),
        )
        layout = self._known[signature] = Layout(lambda: read()[:2], types, modules + kernels)
        return layout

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
    names, run_end = names_in(script), len(marks) // (_MARK_ITEMS - 1)
    nest, reading = _Nest(root, device, operator, run_end), 0
    items = iter((*marks, None, None, len(names)))
    for at, (node, shapes, readings) in enumerate(zip(items, items, items, strict=True)):
        for position in range(reading, readings):
            nest.kernel(names[position], run_end + 1 + position)
        reading = readings
        if type(node) is Node:
            nest.begin_module(node, shapes, at)
        elif node:
            nest.end_module(node[0], shapes, at)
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

    def end_module(self, node: Node, outputs: Shapes | None, at: int) -> None:
        if all(node is not known for known, _, _ in self._open_modules):  # a signal had it end twice
            return
        known = None
        while known is not node:
            known, position, inputs = self._open_modules.pop()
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


def _operator(node: Node, device: str, inputs: Shapes | None, outputs: Shapes | None) -> OperatorInfo:
    """Describe a module's call or, without shapes, only its place."""
    if inputs is None or outputs is None:
        return OperatorInfo(node.path, device, layer=node.layer)
    inputs, outputs, work = _plain(inputs), _plain(outputs), node.work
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


def _plain(shapes: Shapes) -> Shapes:
    """Turn each `torch.Size` into a tuple."""
    return tuple(map(tuple, shapes))
