"""The timed plan: the serving interpreter's one call, with its clock on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Probe, Steps
from runtime.backends.litert.clock import COUNT, IS_ON, SIGNATURE, Clock, Node
from runtime.backends.litert.whole_model import LiteRtModel
from runtime.engine_messages import engine_message
from runtime.engines.litert.layout import Layout, Mapper
from runtime.engines.litert.shapes import RunShapes
from runtime.errors import InferenceError
from runtime.graph.model import Array
from runtime.planning.plans import KERNELS, TIMED, Request, WholeModelPlan

_DEFAULT = int(EventType.DEFAULT)
_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_TIMES = _OPERATORS | _KERNELS
TIMED_PLANS = {_OPERATORS: TIMED, _KERNELS: KERNELS, _TIMES: f"{TIMED}-{KERNELS}"}
_MAX_LAYOUTS = 128
_MAX_CACHED_RECORDS = 5000  # a loop's layout differs with its number of turns, and a long one is large


class TapeReader:
    """Publishes the runs of one interpreter. Runs with the same nodes, kernels and shapes share a layout."""

    def __init__(self, clock: Clock, mapper: Mapper, content: bytes | Path, wrapper: Any) -> None:
        self.tape, self._clock, self._mapper = clock.tape, clock, mapper
        self._shapes_of = partial(RunShapes, mapper.model, content, wrapper)
        self._layouts: dict[tuple[int, int, int], _LateLayout] = {}

    def publish(self, probe: Probe) -> None:
        """Publish the run that is on the tape.

        `Invoke` is among its steps unless somebody wants that live.
        """
        tape = self.tape
        key = tape[SIGNATURE], probe.wants, probe.wants_live
        layout = self._layouts.get(key) if tape[COUNT] else None
        if layout is None:
            layout = self._new_layout(key)
        if layout.steps is not None:
            probe.spans(layout.steps, layout.pick(tape))
        elif layout.has_failed:
            steps, positions, failed = layout.make()
            probe.spans(steps, [tape[position] for position in positions], failed=failed)
        else:  # mapping takes milliseconds, so it is left to whoever first reads the result
            probe.spans_later(partial(layout.read, self._clock.copy_of_tape()), layout.types, tape[COUNT])

    def _new_layout(self, key: tuple[int, int, int]) -> _LateLayout:
        (_, wants, wants_live), records = key, self._clock.records()
        shapes = self._shapes_of({record.what for record in records if isinstance(record.what, Node)})
        make = partial(self._mapper.lay_out, records, wants, not wants_live & _DEFAULT, shapes.describe)
        layout = _LateLayout(make, wants & (_TIMES | _DEFAULT), any(record.has_failed for record in records))
        if len(self._layouts) >= _MAX_LAYOUTS or len(records) > _MAX_CACHED_RECORDS:
            self._layouts.clear()
        if records:
            self._layouts[key] = layout
        return layout


class _LateLayout:
    steps: Steps | None = None
    """None until it has been made."""
    pick: Callable[[Any], Sequence[int]]

    def __init__(self, make: Callable[[], Layout], types: int, has_failed: bool) -> None:
        self.make, self.types, self.has_failed = make, types, has_failed

    def read(self, tape: Sequence[int]) -> tuple[Steps, Sequence[int]]:
        if self.steps is None:
            steps, positions, _ = self.make()
            self.pick = itemgetter(*positions) if positions else lambda tape: ()
            self.steps = steps
        return self.steps, self.pick(tape)


class TimedPlan(WholeModelPlan):
    """Serves every request, and switches the clock on for those whose audience wants times."""

    def __init__(self, whole: LiteRtModel, mapper: Mapper) -> None:
        super().__init__(whole)
        assert whole.clock is not None
        self._reader = TapeReader(whole.clock, mapper, whole.content, whole.interpreter.wrapper)
        self._runners = whole.runners

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        try:
            if probe is None:
                return self._runners[subgraph].run(inputs)
            if probe.wants & _TIMES:
                tape, invoke, is_failed = self._reader.tape, None, True
                if probe.wants_live & probe.wants & _DEFAULT:
                    invoke = probe.begin(SUBGRAPH_TAG, 0, subgraph=subgraph, type=EventType.DEFAULT)
                try:
                    tape[COUNT], tape[IS_ON] = 0, 1
                    outputs, is_failed = self._runners[subgraph].run(inputs), False
                    return outputs
                finally:
                    tape[IS_ON] = 0
                    self._reader.publish(probe)
                    if invoke:
                        probe.end(invoke, failed=is_failed)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error
        return super().run(request, probe)
