"""Keeps some of a session's inputs, to verify a quantized model with."""

from __future__ import annotations

import threading

import numpy as np

from instrument import Event, EventType, Observer, Run, TensorInfo
from runtime.comparing.noise import all_finite
from runtime.model.graph import Array

_MAX_BYTES = 64 << 20


class InputKeeper(Observer):
    """Adds the finite inputs of good runs to `samples`, in memory, until there are `count` or 64 MiB."""

    mask = EventType.TENSOR_EVENT

    def __init__(self, subgraph: int, count: int, earlier: list[list[Array]]) -> None:
        self.samples: list[list[Array]] = []
        self._subgraph, self._count, self._size_bytes = subgraph, count, 0
        self._in_flight: dict[Run | None, dict[int, Array]] = {}
        self._lock = threading.Lock()
        for sample in earlier:
            self._keep(sample)

    def on_tensor(self, event: Event) -> None:
        if event.metric == TensorInfo.INPUT and event.metadata2 == self._subgraph:
            self._in_flight.setdefault(event.run, {})[event.metadata1] = np.array(event.data)

    def on_run_end(self, run: Run) -> None:
        inputs = self._in_flight.pop(run, None)
        if inputs and not run.status and all_finite(inputs.values()):
            self._keep([inputs[position] for position in sorted(inputs)])

    def _keep(self, sample: list[Array]) -> None:
        with self._lock:
            if not self.satisfied:
                self.samples.append(sample)
                self._size_bytes += sum(array.nbytes for array in sample)
                self.satisfied = len(self.samples) >= self._count or self._size_bytes >= _MAX_BYTES
