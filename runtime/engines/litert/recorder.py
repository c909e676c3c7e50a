"""What is particular to LiteRT in observing a call, of a tapped object or of a session's timed plan."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from instrument import EventType, Layout, Probe, raise_if_interruption
from runtime.engines.answers import Answer
from runtime.engines.inspection import Facts, mask_facts, may_be_mask, processor_facts, strided_facts
from runtime.engines.litert.clock import COUNT, IS_ON, RECORD_WIDTH, RECORDS, SIGNATURE, Clock, Node
from runtime.engines.litert.interpreter import LiteRtModel
from runtime.engines.litert.layout import Mapper, RunShapes
from runtime.engines.twins import HandOver, Twin
from runtime.errors import InferenceError, PlanError, engine_message
from runtime.model.graph import Array, Model, Subgraph
from runtime.plans import FUSED, KERNELS, TIMED, Inputs, InvokeRecorder, WholeModelPlan

Shapes = tuple[tuple[int, ...], ...]

_DEFAULT = int(EventType.DEFAULT)
_OPERATORS, _KERNELS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
TIMES, TENSORS = _OPERATORS | _KERNELS, int(EventType.TENSOR_EVENT)
TIMED_PLANS = {_OPERATORS: TIMED, _KERNELS: KERNELS, TIMES: f"{TIMED}-{KERNELS}"}
_MAX_LAYOUTS = 128
_MAX_CACHED_RECORDS = 5000  # a loop's layout differs with its number of turns, and a long one is large


_ONLY_TIMED = True, None, None
"""The usual token. A token says whether the clock is on, and has `Invoke`'s token and the twin's function."""


class ClockRecorder(InvokeRecorder):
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

    def start(self, probe: Probe, inputs: Any) -> Any:
        tape = self.tape
        if tape is None or not probe.wants & TIMES:
            return False, super().start(probe, probe.subgraph), None
        # Unless `Invoke` is wanted live, it is read from the tape.
        invoke = super().start(probe, probe.subgraph) if probe.wants_live & _DEFAULT else None
        tape[COUNT], tape[IS_ON] = 0, 1
        return True, invoke, None

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        if (tape := self.tape) is not None:
            tape[IS_ON] = 0
        if token is None:
            return
        is_timed, invoke, queue_for_twin = token
        if is_timed and (count := tape[COUNT]):
            key = tape[SIGNATURE], probe.wants, probe.wants_live
            layout, failed = self._layouts[key] if key in self._layouts else self._new_layout(key)
            probe.tape(layout, bytes(tape[: RECORDS + count * RECORD_WIDTH]), failed=failed)
        if invoke:
            super().stop(probe, invoke, result, error)
        if queue_for_twin and error is None:
            queue_for_twin()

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
                outputs: list[Array] = probe.record(self._recorder, None, self._runners[subgraph].run, inputs)
                return outputs
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error
        return super().run(request, probe)


class TapRecorder(ClockRecorder):
    """Records an application's object. The `inputs` of a call are the arguments of the native method."""

    def __init__(self, native: Callable[[], Any], *, is_interpreter: bool) -> None:
        """`native` is a weak reference: LiteRT refuses to run while anything else refers to that object."""
        super().__init__()
        self._native, self._is_interpreter = native, is_interpreter
        self.shapes: dict[tuple[Any, ...], Shapes] = {}
        """Those of each entry point's inputs, until one is resized."""
        self.is_resized = False
        self.has_new_nodes, self._has_been_inspected = True, False
        self.no_tensors = ""
        """The message for those who want tensors, if there can be none."""
        self.twin: tuple[Twin, Model, float] | None = None
        """With the model, and the tolerance of its answers."""
        self.settings: Facts = {"engine": "litert", **processor_facts()}
        self.watch_copies: Callable[[bool], object] | None = None
        """Starts or stops the filling of `copies`."""
        self.copies: dict[int, tuple[int, int]] | None = None
        """By tensor, the bytes and nanoseconds of setting an input that was not contiguous."""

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

    def inspect(self, inputs: Any) -> Facts | None:
        """Inputs are set before their call. So one call starts to watch that, and the next is inspected."""
        if not self._is_interpreter:
            return self.settings
        copies, self.copies = self.copies, None
        if self.watch_copies:
            self.watch_copies(copies is None)
            if copies is None:
                self.copies = {}
                if self._has_been_inspected:
                    return None
        self._has_been_inspected, subgraph = True, inputs[0] if inputs else 0
        facts = self.settings | self._input_facts(subgraph)
        if self.tape is not None and not self.has_new_nodes:
            delegated = (
                node.operators for node in self._clock.nodes().values() if node.partition is not None
            )
            facts |= {"threads": self._clock.threads, "delegated_operators": sum(map(len, delegated))}
        if copies:
            names = {index: name for name, index in self._input_tensors(subgraph).items()}
            facts |= strided_facts({names.get(at, f"tensor {at}"): size for at, (size, _) in copies.items()})
            facts["copy_ns"] = sum(time_ns for _, time_ns in copies.values())
        return facts

    def _input_tensors(self, subgraph: int) -> dict[str, int]:
        return _input_tensors(weakref.proxy(self._native()), subgraph)  # a traceback must not hold it

    def _input_facts(self, subgraph: int) -> Facts:
        tensors = self._input_tensors(subgraph)
        shapes = dict(zip(tensors, self.input_shapes((subgraph,)), strict=True))
        readable = [name for name in tensors if may_be_mask(name, shapes) and not self.is_resized]
        arrays = {name: self._native().GetTensor(tensors[name], subgraph) for name in readable}
        declared = [self._native().TensorSizeSignature(at, subgraph)[:1].tolist() for at in tensors.values()]
        return {"is_batch_free": declared == [[-1]] * len(declared), **mask_facts(shapes, arrays)}

    def start(self, probe: Probe, inputs: Any) -> Any:
        if inputs and self._is_interpreter:
            probe.subgraph = inputs[0]
        tape, wants = self.tape, probe.wants
        if tape is not None and wants & TIMES:
            probe.plan = TIMED_PLANS[wants & TIMES]
            if self.has_new_nodes:
                self._clock.wrap_nodes()
                self.has_new_nodes = False
            if not (probe.wants_live or wants & TENSORS):  # the usual case, spared a further call
                tape[COUNT], tape[IS_ON] = 0, 1
                return _ONLY_TIMED
        else:
            probe.plan = FUSED
        queue_for_twin = self._reserve_twin(probe) if wants & TENSORS else None
        is_timed, invoke, _ = super().start(probe, inputs)
        return is_timed, invoke, queue_for_twin

    def _reserve_twin(self, probe: Probe) -> Callable[[], None] | None:
        if self.no_tensors:
            probe.refuse(TENSORS, PlanError(self.no_tensors))
        elif self.twin:
            twin, model, tolerance = self.twin
            if hand_over := twin.reserve(probe, partial(self._copy_inputs, model, probe.subgraph)):
                return partial(self._hand_over, hand_over, model.subgraphs[probe.subgraph], tolerance)
        else:
            probe.skip(TENSORS)
        return None

    def _hand_over(self, hand_over: HandOver, subgraph: Subgraph, tolerance: float) -> None:
        outputs = []
        for index in subgraph.outputs:
            with suppress(ValueError):  # LiteRT gives no array for some, such as an empty one
                outputs.append(self._native().GetTensor(index, subgraph.index))
        hand_over(Answer(outputs, tolerance))

    def _copy_inputs(self, model: Model, subgraph: int) -> Inputs | None:
        """It must come before the run, which may reuse their memory."""
        if self.is_resized:  # a resized input has no memory of its size yet
            return None
        return subgraph, [self._native().GetTensor(i, subgraph) for i in model.subgraphs[subgraph].inputs]


def _input_tensors(native: Any, subgraph: int) -> dict[str, int]:
    """The first subgraph's inputs are in the model's order, and those of another in its signature's."""
    for key, signature in native.GetSignatureDefs().items() if subgraph else ():
        if native.GetSubgraphIndexFromSignature(key) == subgraph:
            return dict(signature["inputs"])
    tensors: dict[str, int] = {}
    for index in [] if subgraph else native.InputIndices().tolist():
        name = native.TensorName(index, 0)
        tensors[name if name and name not in tensors else f"input {len(tensors)}"] = index
    return tensors


def _interpreter_shapes(native: Any, subgraph: int = 0) -> Shapes:
    tensors = _input_tensors(native, subgraph).values()
    return tuple(tuple(native.TensorSize(tensor, subgraph).tolist()) for tensor in tensors)


def _compiled_model_shapes(native: Any, signature: int | str = 0) -> Shapes:
    """`signature` is an index or a key."""
    index = native.GetSignatureIndex(signature) if isinstance(signature, str) else signature
    entry = native.GetSignatureByIndex(index)
    details = native.GetInputTensorDetails(entry["key"])
    return tuple(tuple(details[name]["shape"]) for name in entry["inputs"])
