"""The observer that records ranges for quantization, and what it shares with the others that read tensors."""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import Tensors
from instrument.core.events import Event, EventType, Run
from instrument.core.observer import Observer
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import UsageError
from instrument.records import Extremes, RangeSink, check_sink

_HALF_MASK_BELOW = -6e4
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHECK_EVERY_RUNS = 100
_CALM_CHECKS = 2
_RECENT_RUNS = 2000
_Notes = TypeVar("_Notes")


class TensorObserver(Observer, Generic[_Notes]):
    """Takes notes on the tensors of each run in flight. A subclass takes them out in `on_run_end`."""

    mask = EventType.TENSOR_EVENT

    def __init__(self, new_notes: Callable[[], _Notes]) -> None:
        self._new_notes = new_notes
        self._notes: dict[Run | None, _Notes] = {}
        self._lock = threading.RLock()

    def on_run_begin(self, run: Run) -> None:
        self._notes[run] = self._new_notes()

    def on_tensor(self, event: Event) -> None:
        TensorObserver.on_tensors(self, Tensors.of(event))

    def on_tensors(self, tensors: Tensors) -> None:
        if (notes := self._notes.get(tensors.frame.run)) is not None:
            self._note(tensors, notes)

    def on_fork(self) -> None:
        self._lock, self._notes = threading.RLock(), {}

    def _note(self, tensors: Tensors, notes: _Notes) -> None:
        raise NotImplementedError

    def _takers(self, run: Run) -> list[Subscription]:
        """Return the subscriptions of this observer that took the run."""
        return [subscription for subscription in run.weights if subscription.observer is self]


class MinMaxRecorder(TensorObserver[list[Extremes]]):
    """Hands the sink each run's extremes of every float input and operator output.

    NaN, infinities and mask values are counted instead. A run that fails is left out. With `settle`, it is
    satisfied once, twice in a row, 100 more runs have moved no range by more than that share of its width.
    """

    def __init__(self, sink: RangeSink, *, settle: float | None = None) -> None:
        if settle is not None and not settle > 0:
            raise UsageError(f"settle must be a share above 0, such as 0.02, not {settle!r}")
        check_sink(sink, "write_extremes", "MinMaxSink")
        super().__init__(list)
        self._sink = sink
        self._settling = None if settle is None else _Settling(settle)
        if before_close := getattr(sink, "before_close", None):
            before_close(self._await_twins)

    def on_run_end(self, run: Run) -> None:
        try:
            if self._sink.closed:
                for subscription in self._takers(run):
                    subscription.detach(EndReason.CLOSED)
            elif (parts := self._notes.get(run)) and not run.status:
                self._sink.write_extremes(parts)
                with self._lock:
                    if self._settling and self._settling.is_settled_after(parts):
                        self.satisfied = True
        finally:
            self._notes.pop(run, None)  # only now, so that a closing sink waits for the write

    def _note(self, tensors: Tensors, notes: list[Extremes]) -> None:
        notes.append(Extremes(tensors.frame.model, tensors.group, *sound_extremes(tensors)))

    def _await_twins(self) -> None:
        for run in filter(None, list(self._notes)):
            for subscription in self._takers(run):
                subscription.await_twins()


class _Settling:
    """Follows the percentile ranges of a bounded number of recent runs."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._recent: dict[object, deque[NDArray[Any]]] = defaultdict(lambda: deque(maxlen=_RECENT_RUNS))
        self._ranges: dict[object, NDArray[Any]] = {}
        self._runs = self._calm_checks = 0

    def is_settled_after(self, parts: list[Extremes]) -> bool:
        for part in parts:
            self._recent[part.model, *part.identity()].append(np.array(part.bounds, np.float32))
        self._runs += 1
        if self._runs % _CHECK_EVERY_RUNS == 0:
            moved = [self._has_moved(key, np.array(runs, np.float64)) for key, runs in self._recent.items()]
            self._calm_checks = 0 if any(moved) else self._calm_checks + 1
        return self._calm_checks >= _CALM_CHECKS

    def _has_moved(self, key: object, runs: NDArray[Any]) -> bool:
        runs = np.nan_to_num(runs)
        now = np.stack([np.percentile(runs[:, 0::2], 1, axis=0), np.percentile(runs[:, 1::2], 99, axis=0)])
        before, self._ranges[key] = self._ranges.get(key), now
        return before is None or bool((np.abs(now - before) > self._tolerance * (now[1] - now[0])).any())


def sound_extremes(tensors: Tensors) -> tuple[list[float], dict[int, tuple[int, int, int]]]:
    """Return the `bounds` without NaN, infinities and masks, and the `excluded` counts, as in `Extremes`."""
    bounds, excluded = tensors.extremes(), {}
    if not (math.isfinite(sum(bounds)) and min(bounds) > _HALF_MASK_BELOW and max(bounds) <= _FLOAT32_MAX):
        for position, (low, high) in enumerate(zip(bounds[::2], bounds[1::2], strict=True)):
            is_sound = low > _HALF_MASK_BELOW and high <= _FLOAT32_MAX
            if not is_sound and tensors.kind(position) == "f":
                low, high, counts = _sifted(tensors.array(position))
                bounds[2 * position : 2 * position + 2] = low, high
                if any(counts):
                    excluded[position] = counts
    return bounds, excluded


def _sifted(array: NDArray[Any]) -> tuple[float, float, tuple[int, int, int]]:
    """Return the extremes without NaNs, infinities and mask values, and how many of each there were."""
    is_nan, is_infinite = np.isnan(array), np.isinf(array) | (array > np.float64(_FLOAT32_MAX))
    is_mask = (array <= (_HALF_MASK_BELOW if array.itemsize == 2 else Extremes.MASK_BELOW)) & ~is_infinite
    rest = array[~(is_nan | is_infinite | is_mask)]
    low, high = (float(rest.min()), float(rest.max())) if rest.size else (math.nan, math.nan)
    return low, high, (int(is_nan.sum()), int(is_infinite.sum()), int(is_mask.sum()))
