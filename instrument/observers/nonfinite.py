"""The observer that finds where NaN and Inf begin."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.annotations import Value, current_context
from instrument.core.batches import TensorInfo, Tensors
from instrument.core.events import Event, EventType, ModelInfo, Run
from instrument.core.observer import Observer
from instrument.observers.blame import Blame
from instrument.records import InputSink

_log = logging.getLogger("optap")


@dataclass(frozen=True)
class Finding:
    model: ModelInfo | None
    tensor: TensorInfo
    """The output, with its operator's `subgraph`, `index`, `operator_type` and `phase`."""
    nans: int
    infinities: int
    inputs: Mapping[str, NDArray[Any]]
    """The run's inputs, by tensor name."""
    run: int = 0
    """The run's number among the observed runs of its bus, as a log has it."""
    attributes: Mapping[str, Value] = field(default_factory=dict)
    """Those of the `annotate` blocks around the run, such as a request's id."""

    def __str__(self) -> str:
        tensor, labels = (
            self.tensor,
            ", ".join(f"{name}={value!r}" for name, value in self.attributes.items()),
        )
        return (
            f"operator {tensor.index} ({tensor.operator_type}, {tensor.phase}) of subgraph {tensor.subgraph}"
            f" put {self.nans} NaN and {self.infinities} infinite values in {tensor.name!r},"
            f" in run {self.run}" + (f" ({labels})" if labels else "")
        )


@dataclass
class _RunSoFar:
    attributes: Mapping[str, Value]
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    entries: dict[ModelInfo | None, int] = field(default_factory=dict)
    blame: Blame = field(default_factory=Blame)


class NonFiniteWatch(Observer):
    """Finds the first operator whose output holds NaN or Inf while its inputs did not, and leaves.

    It logs the `finding`, and hands that run's inputs to `sink`. Weights are not looked at, so an operator
    with a broken one is named. A deliberate mask of -inf is let through; `Blame` says how it is told.
    """

    mask = EventType.TENSOR_EVENT

    def __init__(self, sink: InputSink | None = None) -> None:
        self.finding: Finding | None = None
        self.runs_with_bad_inputs = 0
        """Runs whose own inputs held NaN or Inf, for which no operator is to blame."""
        self._sink = sink
        self._runs: dict[Run | None, _RunSoFar] = {}
        self._lock = threading.RLock()

    def on_run_begin(self, run: Run) -> None:
        self._runs[run] = _RunSoFar(current_context()[0])

    def on_tensor(self, event: Event) -> None:
        NonFiniteWatch.on_tensors(self, Tensors.of(event))

    def on_run_end(self, run: Run) -> None:
        seen = self._runs.pop(run, None) or _RunSoFar({})
        culprit = seen.blame.culprit()
        with self._lock:
            self.runs_with_bad_inputs += seen.blame.has_bad_input
            if culprit is None or self.finding:
                return
            self.finding, self.satisfied = Finding(*culprit, seen.inputs, run.id, seen.attributes), True
        _log.warning("%s", self.finding)
        if self._sink:
            self._sink.write_inputs(seen.inputs)

    def on_fork(self) -> None:
        self._lock, self._runs = threading.RLock(), {}

    def on_tensors(self, tensors: Tensors) -> None:
        model, seen = tensors.frame.model, self._runs.get(tensors.frame.run)
        if seen is None:
            return
        bounds = tensors.extremes()
        for position, info in enumerate(tensors.group.tensors):
            is_input = info.position == info.INPUT
            is_request = is_input and seen.entries.setdefault(model, info.subgraph) == info.subgraph
            if is_request and info.name not in seen.inputs:
                seen.inputs[info.name] = tensors.array(position).copy()
            low, high = bounds[2 * position : 2 * position + 2]
            if (
                math.isfinite(low - high)
                or tensors.kind(position) not in "fc"
                or np.isfinite(array := tensors.array(position)).all()
            ):
                seen.blame.add_finite(model, info, max(-low, high))
            else:
                seen.blame.add_non_finite(model, info, array, is_request=is_request)
