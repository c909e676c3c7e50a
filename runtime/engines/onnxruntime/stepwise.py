"""The stepwise plan of an ONNX model: onnxruntime's optimised kernels, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import Bus, EventType, OperatorInfo, Status, bulk
from instrument.core.batches import Steps
from instrument.core.events import SUBGRAPH_TAG
from runtime.engines.onnxruntime.fused import as_array, feeds_of
from runtime.engines.onnxruntime.kernels import KernelSequence, OptimisedKernel
from runtime.engines.onnxruntime.opener import NAME
from runtime.engines.onnxruntime.tapped import TappedSession
from runtime.errors import InferenceError
from runtime.graph.model import Array, Subgraph, Tensor
from runtime.graph.state import State
from runtime.planning.plans import Plan

_OPERATOR = EventType.OPERATOR_INVOKE_EVENT


class StepwisePlan(Plan):
    """Tensors come from a further run of the tapped session, so they are the same whoever else listens."""

    def __init__(
        self,
        sequence: KernelSequence,
        source: Subgraph,
        bus: Bus,
        tapped: Callable[[], TappedSession],
        *,
        is_repeatable: bool,
    ) -> None:
        self.is_repeatable = is_repeatable
        self._kernels = sequence.kernels
        self._constant_outputs = sequence.constant_outputs
        self._source = source
        self._bus = bus
        self._tapped = tapped
        self._output_names = [source.tensors[tensor].name for tensor in source.outputs]
        self._infos = [kernel.info for kernel in self._kernels]
        self._shapes: list[object] = [None] * len(self._kernels)
        self._steps: Steps | None = None

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        bus, values = self._bus, {**self._constant_outputs, **feeds_of(self._source, inputs)}
        handle = bus.begin_event(SUBGRAPH_TAG, EventType.DEFAULT) if mask & EventType.DEFAULT else None
        try:
            if not mask & _OPERATOR:
                self._run_by_the_clock(values, [])
            elif bulk.takes_timetables(bus):
                self._run_with_timetable(values)
            else:
                self._run_with_events(values)
        except BaseException:
            bus.end_event(handle, status=Status.ERROR)
            raise
        bus.end_event(handle)
        if mask & EventType.TENSOR_EVENT:
            outputs = self._tapped().run_and_publish(inputs, bus)
            if not self.is_repeatable:  # the answer must be the draw that the observers saw
                return outputs
        return [as_array(values[name]).copy() for name in self._output_names]

    def read_state(self) -> State:
        return {}

    def write_state(self, state: State) -> None:
        """An ONNX model's state is among its inputs and outputs."""

    def _run_with_timetable(self, values: dict[str, Any]) -> None:
        times_ns: list[int] = []
        try:
            self._run_by_the_clock(values, times_ns)
        except BaseException:
            bulk.add_timetable(
                self._bus, self._current_steps(), [*times_ns, perf_counter_ns()], last_failed=True
            )
            raise
        bulk.add_timetable(self._bus, self._current_steps(), times_ns)

    def _run_by_the_clock(self, values: dict[str, Any], times_ns: list[int]) -> None:
        for position, kernel in enumerate(self._kernels):
            feeds = {name: values[name] for name in kernel.inputs}
            times_ns.append(perf_counter_ns())
            try:
                outputs = kernel.run(kernel.outputs, feeds)
            except Exception as error:
                raise _failure(kernel, error) from error
            times_ns.append(perf_counter_ns())
            self._keep(position, feeds, outputs, values)

    def _run_with_events(self, values: dict[str, Any]) -> None:
        bus = self._bus
        for position, kernel in enumerate(self._kernels):
            feeds = {name: values[name] for name in kernel.inputs}
            event = bus.begin_event(kernel.type, _OPERATOR, kernel.index, 0, self._infos[position])
            try:
                outputs = kernel.run(kernel.outputs, feeds)
            except BaseException as error:
                bus.end_event(event, status=Status.ERROR)
                if isinstance(error, Exception):
                    raise _failure(kernel, error) from error
                raise
            self._keep(position, feeds, outputs, values)
            if event:
                event.operator = self._infos[position]
            bus.end_event(event)

    def _keep(self, position: int, feeds: dict[str, Any], outputs: list[Any], values: dict[str, Any]) -> None:
        """Store a kernel's outputs, free what is spent, and follow a change of shapes."""
        kernel = self._kernels[position]
        shapes = [getattr(value, "shape", ()) for value in (*feeds.values(), *outputs)]
        if shapes != self._shapes[position]:
            self._shapes[position], self._steps = shapes, None
            self._infos[position] = _describe(kernel, feeds, outputs)
        values.update(zip(kernel.outputs, outputs, strict=True))
        for name in kernel.last_uses:
            del values[name]

    def _current_steps(self) -> Steps:
        if self._steps is None:
            pairs = zip(self._kernels, self._infos, strict=True)
            self._steps = Steps(0, [(kernel.type, kernel.index, info) for kernel, info in pairs])
        return self._steps


def _describe(kernel: OptimisedKernel, feeds: Mapping[str, Any], outputs: Sequence[Any]) -> OperatorInfo:
    read = [item if isinstance(item, Tensor) else as_array(feeds[item]) for item in kernel.operands]
    written = list(map(as_array, outputs))
    return replace(
        kernel.info,
        input_shapes=tuple(item.shape for item in read),
        output_shapes=tuple(array.shape for array in written),
        size_bytes=sum(array.nbytes for array in written)
        + sum(item.nbytes if isinstance(item, np.ndarray) else item.size_bytes for item in read),
    )


def _failure(kernel: OptimisedKernel, error: Exception) -> InferenceError:
    return InferenceError(f"operator {kernel.index} ({kernel.type}) on {NAME} failed: {error}")
