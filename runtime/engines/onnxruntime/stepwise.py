"""The stepwise plan of an ONNX model: onnxruntime's optimised kernels, one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import EventType, OperatorInfo, Probe, Step, Steps
from runtime.engine_messages import engine_message
from runtime.engines.onnxruntime.fused import as_array, feeds_of
from runtime.engines.onnxruntime.kernels import KernelSequence, OptimisedKernel
from runtime.engines.onnxruntime.opener import NAME
from runtime.engines.onnxruntime.tapped import TappedPlan
from runtime.errors import InferenceError
from runtime.executors.base import timing_subgraph
from runtime.graph.model import Array, Subgraph, Tensor
from runtime.planning.plans import Plan, Request

_OPERATOR = EventType.OPERATOR_INVOKE_EVENT


class StepwisePlan(Plan):
    """Tensors come from a further run of the tapped session, so they are the same whoever else listens."""

    def __init__(self, sequence: KernelSequence, source: Subgraph, tapped: TappedPlan | None) -> None:
        self._kernels = sequence.kernels
        self._constant_outputs = sequence.constant_outputs
        self._source = source
        self._tapped = tapped
        self._output_names = [source.tensors[tensor].name for tensor in source.outputs]
        self._infos = [kernel.step.operator for kernel in self._kernels]
        self._shapes: list[object] = [None] * len(self._kernels)
        self._steps: Steps | None = None

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        values = {**self._constant_outputs, **feeds_of(self._source, request[1])}
        with timing_subgraph(probe, probe.wants if probe else 0, 0):
            self._run_kernels(values, probe)
        if probe and self._tapped:
            probe.wants &= ~EventType.DEFAULT.value
            return self._tapped.run(request, probe)
        return [as_array(values[name]).copy() for name in self._output_names]

    def _run_kernels(self, values: dict[str, Any], probe: Probe | None) -> None:
        live = probe if probe and probe.wants_live & _OPERATOR else None
        times_ns: list[int] = []
        is_failed = False
        try:
            for position, kernel in enumerate(self._kernels):
                feeds, step = {name: values[name] for name in kernel.inputs}, kernel.step
                event = live.begin(step.tag, step.index, self._infos[position]) if live else None
                is_failed, start_ns, count = True, perf_counter_ns(), len(times_ns)
                try:
                    outputs = kernel.run(kernel.outputs, feeds)
                    times_ns += start_ns, perf_counter_ns()
                    self._keep(position, feeds, outputs, values)
                    is_failed = False
                except Exception as error:
                    times_ns[count:] = start_ns, perf_counter_ns()
                    raise _failure(step, error) from error
                finally:
                    if live and event:
                        event.operator = self._infos[position]
                        live.end(event, failed=is_failed)
                times_ns += times_ns[-1:] * (2 * len(kernel.merged))
                if live:
                    for merged in kernel.merged:
                        live.end(live.begin(merged.tag, merged.index, merged.operator))
        finally:
            if probe and not live:
                probe.spans(self._current_steps(), times_ns, failed=[len(times_ns) // 2 - 1] * is_failed)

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
            self._steps = Steps(
                step
                for kernel, info in pairs
                for step in (kernel.step._replace(operator=info), *kernel.merged)
            )
        return self._steps


def _describe(kernel: OptimisedKernel, feeds: Mapping[str, Any], outputs: Sequence[Any]) -> OperatorInfo:
    read = [item if isinstance(item, Tensor) else as_array(feeds[item]) for item in kernel.operands]
    written = list(map(as_array, outputs))
    input_shapes, output_shapes = (tuple(item.shape for item in side) for side in (read, written))
    assert kernel.step.operator is not None
    return replace(
        kernel.step.operator,
        input_shapes=input_shapes,
        output_shapes=output_shapes,
        dtype=kernel.work.dtype(list(map(_element_type, read[:1])), list(map(_element_type, written[:1]))),
        multiply_adds=kernel.work.multiply_adds(input_shapes, output_shapes),
        size_bytes=sum(array.nbytes for array in written)
        + sum(item.nbytes if isinstance(item, np.ndarray) else item.size_bytes for item in read),
    )


def _element_type(item: Tensor | Array) -> str:
    return item.element_type if isinstance(item, Tensor) else item.dtype.name


def _failure(step: Step, error: Exception) -> InferenceError:
    return InferenceError(f"operator {step.index} ({step.tag}) on {NAME} failed: {engine_message(error)}")
