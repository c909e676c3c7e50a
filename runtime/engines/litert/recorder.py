"""What is particular to LiteRT in observing a call: its clock, its input shapes and its twin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

from instrument import (
    SUBGRAPH_TAG,
    Event,
    EventType,
    Layout,
    Probe,
    Recorder,
    Step,
    Steps,
    raise_if_interruption,
)
from runtime.engines.litert.clock import COUNT, IS_ON, RECORD_WIDTH, RECORDS, SIGNATURE, Clock, Node
from runtime.engines.litert.interpreter import LiteRtModel
from runtime.engines.litert.layout import Mapper, RunShapes
from runtime.errors import InferenceError, PlanError, engine_message
from runtime.model.graph import Array, Model
from runtime.plans import FUSED, KERNELS, TIMED, Inputs, WholeModelPlan
from runtime.serving.twins import TENSORS, BackgroundTwin

Shapes = tuple[tuple[int, ...], ...]

_DEFAULT = int(EventType.DEFAULT)
_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
TIMES = _OPERATORS | _KERNELS
TIMED_PLANS = {_OPERATORS: TIMED, _KERNELS: KERNELS, TIMES: f"{TIMED}-{KERNELS}"}
_MAX_LAYOUTS = 128
_MAX_CACHED_RECORDS = 5000  # a loop's layout differs with its number of turns, and a long one is large


class _Call(NamedTuple):
    """What `start` leaves for `stop` to do."""

    is_timed: bool
    invoke: Event | None = None
    """The subgraph's `Invoke`, if somebody wants it live."""
    start_ns: int = 0
    """When that began, if it is wanted neither live nor from the clock."""
    after_success: Callable[[], object] | None = None


_ONLY_TIMED = _Call(True)


class ClockRecorder(Recorder):
    """Publishes the runs of one interpreter. Runs with the same nodes, kernels and shapes share a layout.

    Until it is given a clock, it publishes only each run's `Invoke`.
    """

    def __init__(self) -> None:
        self.tape: Any = None
        self._layouts: dict[tuple[int, int, int], tuple[Layout, Sequence[int]]] = {}

    def use_clock(self, clock: Clock, mapper: Mapper, content: bytes | Path, wrapper: Any) -> None:
        self._clock, self._mapper = clock, mapper
        self._shapes_of = partial(RunShapes, mapper.model, content, wrapper)
        self.tape = clock.tape

    def start(self, probe: Any, inputs: Any) -> Any:
        tape, invoke = self.tape, None
        if probe.wants_live & probe.wants & _DEFAULT:
            invoke = probe.begin(SUBGRAPH_TAG, 0, subgraph=probe.subgraph, type=EventType.DEFAULT)
        if tape is None or not probe.wants & TIMES:
            return _Call(False, invoke, perf_counter_ns() if probe.wants & _DEFAULT and not invoke else 0)
        tape[COUNT], tape[IS_ON] = 0, 1
        return _Call(True, invoke) if invoke else _ONLY_TIMED

    def stop(self, probe: Any, token: Any, result: Any, error: BaseException | None) -> None:
        if (tape := self.tape) is not None:
            tape[IS_ON] = 0
            if token and token.is_timed and (count := tape[COUNT]):
                key = tape[SIGNATURE], probe.wants, probe.wants_live
                layout, failed = self._layouts[key] if key in self._layouts else self._new_layout(key)
                probe.tape(layout, bytes(tape[: RECORDS + count * RECORD_WIDTH]), failed=failed)
        if token is _ONLY_TIMED or token is None:
            return
        if token.invoke:
            probe.end(token.invoke, failed=error is not None)
        elif token.start_ns:
            times_ns = token.start_ns, perf_counter_ns()
            probe.spans(_invoke_of(probe.subgraph), times_ns, failed=[] if error is None else [0])
        if token.after_success and error is None:
            token.after_success()

    def _new_layout(self, key: tuple[int, int, int]) -> tuple[Layout, Sequence[int]]:
        """Mapping takes milliseconds, so unless the run failed it is left to whoever reads the result."""
        (_, wants, wants_live), records = key, self._clock.records()
        shapes = self._shapes_of({record.what for record in records if isinstance(record.what, Node)})
        lay_out = partial(self._mapper.lay_out, records, wants, not wants_live & _DEFAULT, shapes.describe)
        failed = lay_out().failed if any(record.has_failed for record in records) else ()
        found = Layout(lambda: lay_out()[:2], wants & (TIMES | _DEFAULT), len(records)), failed
        if len(self._layouts) >= _MAX_LAYOUTS or len(records) > _MAX_CACHED_RECORDS:
            self._layouts.clear()
        if records:
            self._layouts[key] = found
        return found


class TapRecorder(ClockRecorder):
    """Records an application's object. The `inputs` of a call are the arguments of the native method."""

    def __init__(self, native: Callable[[], Any], *, is_interpreter: bool) -> None:
        """`native` is a weak reference: LiteRT refuses to run while anything else refers to that object."""
        super().__init__()
        self._native, self._is_interpreter = native, is_interpreter
        self.shapes: dict[tuple[Any, ...], Shapes] = {}
        """Those of each entry point's inputs, until one is resized."""
        self.is_cold = self.is_resized = False
        self.has_new_nodes = True
        self.no_tensors = ""
        """The message for those who want tensors, if there can be none."""
        self.twin: tuple[BackgroundTwin, Model] | None = None

    def input_shapes(self, inputs: Any) -> Shapes:
        entry = inputs[:1]
        try:
            if entry in self.shapes:
                return self.shapes[entry]
            ask = _interpreter_shapes if self._is_interpreter else _compiled_model_shapes
            return self.shapes.setdefault(entry, ask(self._native(), *entry))
        except Exception as error:  # the call itself tells the application what is wrong
            raise_if_interruption(error)
            return ()

    def start(self, probe: Any, inputs: Any) -> Any:
        if inputs and self._is_interpreter:
            probe.subgraph = inputs[0]
        submit = self._keep_for_twin(probe) if probe.wants & TENSORS else None
        tape, times = self.tape, probe.wants & TIMES
        probe.plan = TIMED_PLANS[times] if times and tape is not None else FUSED
        if times and tape is not None:
            if self.has_new_nodes:
                self.has_new_nodes = False
                self._clock.wrap_nodes()
            if not (probe.wants_live or submit):  # the usual case, spared a further call
                tape[COUNT], tape[IS_ON] = 0, 1
                return _ONLY_TIMED
        probe.set_plan(probe.plan, cold=probe.cold)
        return super().start(probe, inputs)._replace(after_success=submit)

    def _keep_for_twin(self, probe: Any) -> Callable[[], object] | None:
        """Copy the inputs before the run, which may reuse their memory. Return what queues them."""
        if self.no_tensors:
            probe.refuse(TENSORS, PlanError(self.no_tensors))
        elif not self.twin or self.is_resized:  # a resized input has no memory of its size yet
            probe.skip(TENSORS)
        elif self.twin[0].has_room(probe):
            (twin, model), index = self.twin, probe.subgraph
            try:
                request: Inputs = (
                    index,
                    [self._native().GetTensor(i, index) for i in model.subgraphs[index].inputs],
                )
            except (
                ValueError,
                RuntimeError,
                TypeError,
                IndexError,
                MemoryError,
            ):  # nothing is allocated, for one
                probe.skip(TENSORS)
                return None
            if not probe.wants_live:
                probe.__enter__()  # the twin joins the run that its caller is in
            return partial(twin.submit, request)
        return None


@cache
def _invoke_of(subgraph: int) -> Steps:
    return Steps([Step(SUBGRAPH_TAG, 0, None, subgraph, EventType.DEFAULT)])


def _interpreter_shapes(native: Any, subgraph: int = 0) -> Shapes:
    """The first subgraph's inputs are in the model's order, and those of another in its signature's."""
    tensors = native.InputIndices().tolist() if not subgraph else []
    for key, signature in native.GetSignatureDefs().items() if subgraph else ():
        if native.GetSubgraphIndexFromSignature(key) == subgraph:
            tensors = signature["inputs"].values()
    return tuple(tuple(native.TensorSize(tensor, subgraph).tolist()) for tensor in tensors)


def _compiled_model_shapes(native: Any, signature: int | str = 0) -> Shapes:
    """`signature` is an index or a key."""
    index = native.GetSignatureIndex(signature) if isinstance(signature, str) else signature
    entry = native.GetSignatureByIndex(index)
    details = native.GetInputTensorDetails(entry["key"])
    return tuple(tuple(details[name]["shape"]) for name in entry["inputs"])


class TimedPlan(WholeModelPlan):
    """Serves every request, and switches the clock on for those whose audience wants times."""

    def __init__(self, whole: LiteRtModel, mapper: Mapper) -> None:
        super().__init__(whole)
        assert whole.clock is not None
        self._recorder, self._runners = ClockRecorder(), whole.runners
        self._recorder.use_clock(whole.clock, mapper, whole.content, whole.interpreter.wrapper)

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        try:
            if probe is None:
                return self._runners[subgraph].run(inputs)
            if probe.wants & TIMES:
                token = None
                try:
                    token = self._recorder.start(probe, inputs)
                    outputs = self._runners[subgraph].run(inputs)
                except BaseException as error:
                    self._recorder.stop(probe, token, None, error)
                    raise
                self._recorder.stop(probe, token, outputs, None)
                return outputs
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error
        return super().run(request, probe)
