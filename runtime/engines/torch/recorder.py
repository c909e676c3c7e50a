"""Records the module calls of one run and the operators inside them."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import itemgetter
from time import perf_counter_ns
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction, _is_torch_function_mode_enabled
from torch.nn import Parameter

from instrument import (
    DECODE,
    LAUNCH_SUFFIX,
    EventType,
    Layout,
    Probe,
    Publisher,
    Recorder,
    raise_if_interruption,
)
from runtime.engines.base import Warnings
from runtime.engines.inspection import Facts
from runtime.engines.torch.clock import Clock, Readings, Tape, proved_clock
from runtime.engines.torch.inspection import module_facts
from runtime.engines.torch.tensors import (
    CPU,
    MAX_ITEMS,
    SCALARS,
    RunTensors,
    TensorNames,
    device_inside,
    shapes_inside,
)
from runtime.engines.torch.tree import MARK_ITEMS, Node, Shapes, Tree, operator_info, read_steps
from runtime.plans import FUSED, STEPWISE, TAPPED, TIMED

MODULES = int(EventType.OPERATOR_INVOKE_EVENT)
KERNELS = int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TENSORS = int(EventType.TENSOR_EVENT)

_KEPT_LAYOUTS = 128
_KEPT_STEPS = 1 << 16

_FIRST_PREFILLS, _STEPS_PER_PREFILL = 4, 100

_Signature = tuple[Node, str, tuple[Any, ...], bytes, str]
"""What a run's steps follow from: the root, device, marks without times, clock's script and phase."""
_SHAPES = slice(1, None, MARK_ITEMS - 1)
"""Where the shapes are among the marks of a signature."""
_MAX_MARKS = 1 << 15
"""A run's module calls are timed until they have made this many marks, which is two for each."""
_NO_TAPE = Tape()

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_PLAIN_TENSORS = Tensor, Parameter
_SCALARS_AND_TENSOR = SCALARS | {Tensor}


class Layouts:
    """Remembers the latest kinds of run of one model, so that the bus and the sinks can reuse their work."""

    def __init__(self) -> None:
        self._known: dict[_Signature, Layout] = {}
        self._decoding: dict[_Signature, _Growing] = {}
        self._steps = 0
        self._operator = lru_cache(_KEPT_STEPS // 4)(operator_info)
        self.warnings = Warnings()

    def of(self, signature: _Signature) -> Layout:
        """Return the layout of the runs with this signature."""
        if layout := self._known.get(signature):
            return layout
        layout = self._known[signature] = self._new(signature)
        return layout

    def of_decoding(self, root: Node, device: str, marks: list[Any], script: bytes) -> Layout:
        """Return one layout for all the steps of decoding a batch of this size, however its shapes grow."""
        shapes = marks[_SHAPES]
        marks[_SHAPES] = [shapes[0][0][:1] if shapes and shapes[0] and shapes[0][0] else None] * len(shapes)
        key = root, device, tuple(marks), script, DECODE
        growing = self._decoding.get(key)
        if growing and growing.steady_of(shapes) == growing.steady:
            return growing.layout
        marks[_SHAPES] = common = list(map(_common, growing.shapes, shapes)) if growing else shapes
        layout = self._new((root, device, tuple(marks), script, DECODE))
        self._decoding[key] = _Growing(layout, common)
        return layout

    def of_failed(self, signature: _Signature) -> tuple[Layout, list[int]]:
        """Return the layout of a run in which a module raised, and the positions of the steps that did."""
        steps, picks, failed = read_steps(*signature[:-1], partial(self._operator, phase=signature[-1]))
        return Layout(lambda: (steps, picks), steps.types, steps.size), failed

    def _new(self, signature: _Signature) -> Layout:
        _, _, marks, script, _ = signature
        modules, kernels = len(marks) // (2 * (MARK_ITEMS - 1)), script.count(0) // 2
        if len(self._known) + len(self._decoding) >= _KEPT_LAYOUTS or self._steps >= _KEPT_STEPS:
            self._known, self._decoding, self._steps = {}, {}, 0
        self._steps += modules + kernels
        read = partial(read_steps, *signature[:-1], partial(self._operator, phase=signature[-1]))
        return Layout(lambda: read()[:2], MODULES * bool(marks) | KERNELS * bool(script), modules + kernels)


class _Growing:
    """The layout of some steps of decoding. A size that has differed between them is -1 in its `shapes`."""

    def __init__(self, layout: Layout, shapes: list[Shapes]) -> None:
        self.layout, self.shapes = layout, shapes
        steady = [at for at, each in enumerate(shapes) if all(-1 not in shape for shape in each)]
        self.steady_of: Callable[[list[Shapes]], object] = itemgetter(*steady) if steady else len
        """Picks the shapes that have never changed, with no Python for each."""
        self.steady = self.steady_of(shapes)


def _common(earlier: Shapes, later: Shapes) -> Shapes:
    """Return the shapes with -1 for each size that differs."""
    if earlier == later:
        return earlier
    if list(map(len, earlier)) != list(map(len, later)):
        return ((-1,),)
    return tuple(
        tuple(size if size == other else -1 for size, other in zip(*pair, strict=True))
        for pair in zip(earlier, later, strict=True)
    )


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

    is_sealed, has_phases = False, True

    def __init__(self, tree: Tree, publisher: Publisher, layouts: Layouts) -> None:
        self.tree, self.publisher, self._layouts = tree, publisher, layouts
        self._tensor_names: TensorNames | None = None
        self._prefills = self.steps_since_prefill = 0

    def expect_prefill(self, calls: int) -> None:
        """A budget would seldom pick a prefill among the steps of decoding, so now and then one is added."""
        self._prefills += 1
        if self._prefills <= _FIRST_PREFILLS or self.steps_since_prefill >= _STEPS_PER_PREFILL:
            self.steps_since_prefill = 0
            for _ in range(calls):
                self.publisher.ask_for_detail()

    def input_shapes(self, inputs: Inputs) -> Shapes:
        args, kwargs = inputs
        return tuple(map(tuple, shapes_of((*args, *kwargs.values()) if kwargs else args)))

    def inspect(self, inputs: Inputs) -> Facts:
        args, kwargs = inputs
        return module_facts(self.tree, device_of(self.tree.module(), (*args, *kwargs.values())), args, kwargs)

    def start(self, probe: Probe, inputs: Inputs) -> Recording | None:
        args, kwargs = inputs
        module, caller = self.tree.module(), this_thread.caller
        device = device_of(module, (*args, *kwargs.values()))
        phase = phase_of(probe)
        suffix = (phase and f"-{phase}") + ("" if device == CPU else LAUNCH_SUFFIX)
        recording: Recording | None
        if probe.wants & _TENSORS:
            probe.set_plan(TAPPED + suffix, cold=probe.cold)  # the inputs are published at once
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
        probe.plan = plan + suffix
        if recording:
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


def phase_of(probe: Probe) -> str:
    """Return the phase of the generation that a call is in, or ""."""
    request = probe.context[-1]
    return request.phase if request else ""


def _is_timed_from_outside(module: Any, probe: Probe, caller: Caller) -> bool:
    """Say whether the run around this call publishes the same submodules on the same bus."""
    outer = caller.recording
    return outer is not None and outer.probe.bus is probe.bus and id(module) in outer.tree.members


class Recording(ABC):
    """Hears the submodule calls of one run. A fault in it never fails a call: it is kept for the end."""

    def __init__(self, tree: Tree, probe: Probe, device: str) -> None:
        self.tree, self.probe, self._device = tree, probe, device
        self._phase, self.is_published = phase_of(probe), False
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

    def node_of(self, module: Any) -> Node | None:
        """Return the place of a module that gets events."""
        member = self.tree.members.get(id(module))
        if member is not None and member.module() is module:
            node, parent = member.node, member.parent()
            if node is None or (parent is not None and parent._modules.get(member.name) is module):
                return node
        if self._has_walked:
            return None
        self._has_walked = True  # the model has changed, or the module is no part of it
        self.tree.walk()
        return self.node_of(module)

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
            self._layouts.warnings.say_once(
                "a run of %s was too long to keep whole: %d calls of modules or operators have no event",
                self.tree.root.type,
                self._lost_modules + readings.lost_operators,
            )
        if marks or readings.script:
            times_ns = array("q", marks[MARK_ITEMS - 1 :: MARK_ITEMS])
            times_ns.append(perf_counter_ns())
            del marks[MARK_ITEMS - 1 :: MARK_ITEMS]
            root, device, script = self.tree.root, self._device, readings.script
            times = times_ns.tobytes() + readings.times
            if self._has_failures:
                layout, failed = self._layouts.of_failed((root, device, tuple(marks), script, self._phase))
                self.probe.tape(layout, times, failed=failed)
            elif self._phase == DECODE:
                self.probe.tape(self._layouts.of_decoding(root, device, marks, script), times)
            else:
                self.probe.tape(self._layouts.of((root, device, tuple(marks), script, self._phase)), times)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node | None:
        try:
            node = self.node_of(module)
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
            node = self.node_of(module)
            if node is None:
                return None
            around, self._open = self._open, node
            if self._tensors:
                self._tensors.entering(node, around, args, kwargs)
            if not self.probe.wants & MODULES:
                return node, around, (), None
            inputs = shapes_of((*args, *kwargs.values()))
            event = self.probe.begin(
                node.type, node.index, operator_info(node, self._device, inputs, (), self._phase)
            )
        except Exception as error:
            self._keep(error)
            return None
        return node, around, inputs, event

    def leave(self, entered: Any, result: Any, is_failed: bool) -> None:
        node, self._open, inputs, event = entered
        try:
            if event is not None and not is_failed:
                event.operator = operator_info(node, self._device, inputs, shapes_of((result,)), self._phase)
            self.probe.end(event, failed=is_failed)
            if self._tensors and not is_failed:
                self._tensors.outputs(node, result)
        except Exception as error:
            self._keep(error)


def shapes_of(values: tuple[Any, ...]) -> Shapes:
    """Return the shapes of the tensors among these values and inside them. A ragged size is -1."""
    is_plain = not _is_torch_function_mode_enabled()
    if is_plain and len(values) == 1 and type(values[0]) is Tensor and not values[0].is_nested:
        return (values[0].shape,)  # as most modules take and return
    shapes: list[tuple[int, ...]] = []
    for value in values:
        kind = type(value)
        if kind is Tensor and is_plain and not value.is_nested:
            shapes.append(value.shape)
        elif kind is tuple and is_plain and _SCALARS_AND_TENSOR.issuperset(map(type, value[:MAX_ITEMS])):
            shapes += shapes_of(value[:MAX_ITEMS])
        elif kind not in SCALARS:
            shapes += shapes_inside(value)
    return tuple(shapes)


def device_of(module: Any, values: Iterable[Any] = ()) -> str:
    """Name the kind of device of the module's first weight or of any value, if that is not the CPU."""
    with DisableTorchFunction():
        for value in (_first_weight(module), *values):
            is_on_cpu = value.is_cpu if type(value) in _PLAIN_TENSORS else type(value) in SCALARS
            if not is_on_cpu and (device := device_inside(value)) != CPU:
                return device
    return CPU


def _first_weight(module: Any) -> Any:
    """It is several times as quick as `next(module.parameters())`."""
    waiting, seen = [module], set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            for weight in module._parameters.values():
                return weight
            waiting += list(module._modules.values())[::-1]
    return None
