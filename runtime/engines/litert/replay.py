"""Calls a user's kernel once for a request, even if both a twin and the serving plan run that request."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar

from runtime.model.graph import Array
from runtime.stepwise.function_sequence import Function
from runtime.stepwise.job import Job

Calls = dict[tuple[int, int], deque[tuple[list[bytes], list[Array]]]]
"""By subgraph and operator, the inputs and outputs of each call in one request."""


class Replay:
    """The twin notes each call. The serving plan takes the noted outputs wherever its inputs are the same."""

    def __init__(self) -> None:
        self.current: ContextVar[tuple[Calls, bool] | None] = ContextVar("optap replay", default=None)
        """The calls of the request at hand, and whether they are being noted."""

    @staticmethod
    def new_calls() -> Calls:
        return defaultdict(deque)

    def recording(self, calls: Calls, run: Callable[[], list[Array]], is_noting: bool = True) -> list[Array]:
        token = self.current.set((calls, is_noting))
        try:
            return run()
        finally:
            self.current.reset(token)

    def replaying(self, calls: Calls, run: Callable[[], list[Array]]) -> list[Array]:
        return self.recording(calls, run, False)

    def cover(self, job: Job) -> None:
        """Make a job of one operator take part."""
        job.sequence.wrap(lambda function: _Covered(self, job, function))


class _Covered(Function):
    def __init__(self, replay: Replay, job: Job, function: Function) -> None:
        self._current, self._function, self._region, self._values = (
            replay.current,
            function,
            job.region,
            job.values,
        )

    def run(self) -> None:
        if (current := self._current.get()) is None:
            self._function.run()
            return
        (calls, is_noting), region, values = current, self._region, self._values
        noted = calls[region.subgraph.index, region.operators[0].index]
        inputs = [values[tensor].tobytes() for tensor in region.inputs]
        if not is_noting and noted and (call := noted.popleft())[0] == inputs:
            values.update(zip(region.outputs, call[1], strict=True))
            return
        self._function.run()
        if is_noting:
            noted.append((inputs, [values[tensor].copy() for tensor in region.outputs]))
