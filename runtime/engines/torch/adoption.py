"""Publishes the calls of an application's torch.nn.Module."""

from __future__ import annotations

import logging
import weakref
from time import perf_counter_ns
from typing import Any, cast

import torch

from instrument import LAUNCH_SUFFIX, Bus, EventType, Probe, Publisher
from runtime.engines.adoption import Adoption
from runtime.engines.description import BackendDescription, ModelDescription, OperatorDescription
from runtime.engines.torch.door import Call, Door, close_door, is_being_traced
from runtime.engines.torch.recording import (
    OPERATORS,
    Caller,
    Layouts,
    LiveRecording,
    Recording,
    TensorRecording,
)
from runtime.engines.torch.tensors import RunTensors, TensorNames
from runtime.engines.torch.tree import Tree, why_leaf
from runtime.engines.torch.values import shapes_of, tensors_in
from runtime.engines.torch.wiring import Wiring
from runtime.planning.plans import FUSED, STEPWISE, TAPPED, TIMED

_log = logging.getLogger("optap")

_TENSORS = int(EventType.TENSOR_EVENT)
_CPU = "cpu"


class ModuleAdoption(Adoption):
    """The outermost call is a run, and each call of a submodule inside it is an operator."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self._tree, self._caller, self._layouts = Tree(module), Caller(), Layouts()
        self._wiring = Wiring(self._tree, self._caller)
        self._tensor_names: TensorNames | None = None
        self._is_off = False
        self.properties = {
            "torch": str(torch.__version__),
            "threads": str(torch.get_num_threads()),
            "backends": _device_of(module),
        }

    def identify(self) -> tuple[str, str]:
        return self._tree.root.type, ""

    def describe(self) -> ModelDescription:
        root, name = self._module(), self._tree.root.type
        if root is None:
            return ModelDescription(name)
        device, found = _device_of(root), self._tree.walk(root)
        operators = [OperatorDescription(0, node.index, node.type, node.path, device) for node, _ in found]
        leaves = dict.fromkeys(
            (node.type, why)
            for node, module in [(self._tree.root, root), *found]
            if (why := why_leaf(module))
        )
        notes = [f"{type} is observed as a whole, because {why}." for type, why in leaves]
        if device != _CPU:
            notes.append(f"Times on {device} are launch times: the device may do the work later.")
        weights_bytes = sum(p.nbytes for p in root.parameters() if not torch.nn.parameter.is_lazy(p))
        backend = BackendDescription(device, weights_bytes=weights_bytes)
        return ModelDescription(name, "", operators, [backend], notes=notes)

    def install(self, publisher: Publisher) -> None:
        self._publisher, self._bus = publisher, cast(Bus, publisher.bus)
        Door(self._module(), self._serve)

    def remove(self) -> None:
        self._is_off = True
        if (module := self._module()) is not None:
            close_door(module)

    def _serve(self, module: Any, forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        caller = self._caller
        if self._is_off or caller.is_inside or is_being_traced():
            return forward(*args, **kwargs)
        try:
            caller.is_inside = True
            self._bus.counters.count_inference()
            if self._bus.idle:
                return forward(*args, **kwargs)
            if probe := self._guarded(self._publisher.admit):
                with probe:
                    return self._observed(probe, module, forward, args, kwargs)
            start_ns, failed = perf_counter_ns(), True
            try:
                result, failed = forward(*args, **kwargs), False
                return result
            finally:
                self._publisher.unobserved(perf_counter_ns() - start_ns, failed=failed)
        finally:
            caller.is_inside = False

    def _observed(self, probe: Probe, module: Any, forward: Call, args: Any, kwargs: Any) -> Any:
        caller = self._caller
        try:
            tensors = self._guarded(self._start, probe, module, args, kwargs)
            result = forward(*args, **kwargs)
            if tensors:
                self._guarded(tensors.outputs, self._tree.root, result)
            return result
        finally:
            recording, caller.recording, caller.detour = caller.recording, None, None
            self._wiring.disconnect()
            if recording:
                self._guarded(recording.publish, self._layouts)

    def _start(self, probe: Probe, module: Any, args: Any, kwargs: Any) -> RunTensors | None:
        device, caller, tensors = _device_of(module, *args, *kwargs.values()), self._caller, None
        probe.input_shapes = shapes_of((*args, *kwargs.values()))
        if probe.wants & _TENSORS:
            self._tensor_names = self._tensor_names or TensorNames(self._tree.root, module.forward)
            plan, tensors = TAPPED, RunTensors(self._tensor_names, probe)
            timed = LiveRecording(probe, device) if probe.wants & OPERATORS else None
            caller.detour = TensorRecording(tensors, timed, self._guarded)
        elif probe.wants_live & OPERATORS:
            plan, caller.detour = STEPWISE, LiveRecording(probe, device)
        elif probe.wants & OPERATORS:
            plan, caller.recording = TIMED, Recording(probe, device)
        else:
            plan = FUSED
        probe.set_plan(plan if device == _CPU else plan + LAUNCH_SUFFIX)
        if tensors:
            tensors.inputs(args, kwargs)
        if plan != FUSED:
            self._wiring.connect(module)
        return tensors

    def _guarded(self, function: Call, *args: Any) -> Any:
        """Do some of optap's own work. If it fails, warn once and observe no later run."""
        try:
            return function(*args)
        except Exception as error:
            if not self._is_off:
                _log.warning(
                    "%s is no longer observed, because optap failed: %r", self._tree.root.type, error
                )
            self._is_off = True
            return None


def _device_of(module: Any, *inputs: Any) -> str:
    """Name the kind of device of the first weight or of any input, if that is not the CPU."""
    for tensor in tensors_in((_first_weight(module), *inputs)):
        if not tensor.is_cpu:
            return str(tensor.device.type)
    return _CPU


def _first_weight(module: Any) -> Any:
    """It is several times as quick as `next(module.parameters())`."""
    level, seen = [module], set()
    while level:
        module = level.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            for weight in module._parameters.values():
                return weight
            level += list(module._modules.values())[::-1]
    return None
