"""What happens on the request's thread: the clock goes on and off, and its tape is handed to the bus."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instrument import LAUNCH_SUFFIX, EventType, Probe, Recorder, Step, raise_if_interruption
from runtime.engines.base import Twin, Warnings
from runtime.engines.inspection import Facts, array_facts
from runtime.engines.onnxruntime.clock import DROPPED, SIGNATURE_BYTES, installed_clock, setup_of
from runtime.engines.onnxruntime.steps import Call, KernelCache, Reading, TapeReader
from runtime.model.graph import Array, OnnxModel, Shape, Subgraph, boxed
from runtime.plans import FUSED, TIMED, Inputs, InvokeRecorder

PARALLEL_IS_UNHEARD = "with ORT_PARALLEL, kernels run on onnxruntime's threads, where the clock cannot hear"
_ASYNC_IS_UNHEARD = "run_async gives whole runs only, since its kernels run on onnxruntime's threads"

_OPERATOR, _DEFAULT = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DEFAULT)
TENSORS = int(EventType.TENSOR_EVENT)
_MAX_RANK = 32
_HOST_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CPU", "Azure", "Xnnpack", "Dnnl", "ACL")}
"""Their kernels have done their work when they return. Any other's may only have queued it."""


class Timing(Warnings):
    """What the timers of all the sessions of one model share."""

    def __init__(self, name: str, read_model: Callable[[], OnnxModel | None]) -> None:
        super().__init__(f"{name}: ")
        self.reader = TapeReader(read_model)


class _Known(NamedTuple):
    """What has been read of a session's kernels, for one shape of input."""

    setup: bytes
    shapes: dict[int, bytes]


class KernelTimer(InvokeRecorder):
    """Times the kernels of one native session, which it does not keep alive. Any thread may use it.

    Its `inputs` are the shapes of a call's inputs. If they are None, all kernels' shapes are read anew.
    Making one puts the clock into onnxruntime, or raises PlanError.
    """

    def __init__(self, session: Any, timing: Timing) -> None:
        self._clock, self._timing = installed_clock(), timing
        providers = set(session.get_providers())
        if providers - {"CPUExecutionProvider", "AzureExecutionProvider"}:
            self._clock.enter_providers()
        self.plan_suffix = "" if providers <= _HOST_PROVIDERS else LAUNCH_SUFFIX
        self._owner = self._clock.owner_of(session.get_modelmeta())
        self._unknown = _Known(setup_of(self._owner, ()), {})
        self._names: dict[int, bytes] = {}
        self._known: KernelCache[_Known] = KernelCache()
        self._readings: KernelCache[Reading] = KernelCache()

    def start(self, probe: Probe, inputs: Hashable | None) -> Any:
        invoke = super().start(probe, 0) if probe.wants_live & _DEFAULT else None
        known = self._known.get(inputs) or self._unknown
        return self._clock.start(known.setup), known, inputs, invoke

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        """The session must still be alive."""
        if token is None:
            return
        serial, known, input_shapes, invoke = token
        tape = self._clock.stop(known.setup, serial)
        key = tape[:SIGNATURE_BYTES], input_shapes or self._clock.raw_shapes(serial)
        reading = self._readings.get(key) or self._learn(key, tape, serial, known, input_shapes)
        if reading is None:
            if not invoke and probe.wants & _DEFAULT:
                invoke = 0, None, probe.start_ns
        elif invoke or not probe.wants & _DEFAULT:
            probe.tape(reading.operators, tape, failed=reading.failed)
        elif reading.failed:
            probe.tape(reading.inside_invoke, tape, failed=[0, *(place + 1 for place in reading.failed)])
        else:
            probe.tape(reading.inside_invoke, tape)
        if invoke:
            super().stop(probe, invoke, result, error)

    def steps_of(self, run: Callable[[], object]) -> Sequence[Step]:
        """Call `run`, unobserved, and return the steps of the session's kernels that it reaches."""
        serial = self._clock.start(self._unknown.setup)
        try:
            run()
        finally:
            tape = self._clock.stop(self._unknown.setup, serial)
        reading = self._learn(None, tape, serial, self._unknown, None)
        return reading.operators.decode(tape)[0] if reading else ()

    def take_over(self, earlier: KernelTimer) -> None:
        """Let this thread's call of a session that has just been replaced go on as a call of this one."""
        self._clock.move(earlier._unknown.setup, self._unknown.setup)

    def resumed(self, token: Any) -> Any:
        """Return the token with which to stop a call that the timer of a replaced session started."""
        serial, _, _, invoke = token
        return serial, self._unknown, None, invoke

    def _learn(
        self, key: Hashable, tape: bytes, serial: int, known: _Known, input_shapes: Hashable | None
    ) -> Reading | None:
        """Read what is new about a run. Mapping it to the file's nodes is left to the steps' reader."""
        clock, names = self._clock, self._names
        new_shapes = dict(clock.shapes(serial))
        rows = clock.rows(serial)
        if not (tape and rows):  # no kernel ran, or a signal's handler has made another call by now
            return None
        shapes = {**known.shapes, **new_shapes}
        names.update({kernel: clock.names(kernel) for kernel in {row[0] for row in rows} - names.keys()})
        calls = {row: Call(names[row[0]], shapes.get(row[0], b""), *row[1:]) for row in set(rows)}
        if new_shapes and input_shapes:
            self._known.keep(input_shapes, _Known(setup_of(self._owner, shapes), shapes), len(shapes))
        if dropped := memoryview(tape).cast("q")[DROPPED]:
            self._timing.say_once(
                "a run called %d kernels, and only %d have events. A Loop's own event still has all its time",
                len(rows) + dropped,
                len(rows),
            )
        reading = self._timing.reader.reading(tuple(map(calls.__getitem__, rows)))
        return self._readings.keep(key, reading, len(rows))


class SessionCall(NamedTuple):
    """What the recorder is told of one call. Any tuple in this order will do."""

    session: Any
    method: str
    feeds: Any
    """The inputs by name or, for `run_with_iobinding`, the IOBinding. Bad calls may give anything."""


class SessionRecorder(Recorder):
    """Records the calls of an application's InferenceSession. Any number of threads may use it."""

    timer: KernelTimer | None = None
    """Set it before anybody wants operators. Without it they get whole runs."""
    twin: Twin | None = None
    graph: Subgraph | None = None
    """Set these two before anybody wants tensors."""

    def __init__(self, input_names: Sequence[str], timing: Timing, settings: Facts) -> None:
        self._input_names, self._timing, self.settings = input_names, timing, settings
        self._lone_name = input_names[0] if len(input_names) == 1 else None
        self._untimed = InvokeRecorder()

    def input_shapes(self, inputs: SessionCall) -> tuple[Shape, ...]:
        """Return them in the order of the model's inputs, or none if they cannot be told."""
        _, method, feeds = inputs
        if type(feeds) is dict and type(lone := feeds.get(self._lone_name)) is np.ndarray:
            return (lone.shape,)  # the usual case
        if method == "run_with_iobinding":  # only the arrays of `bind_cpu_input` can be found
            feeds = getattr(feeds, "_numpy_obj_references", None)
        shapes = []
        try:
            for name in self._input_names:
                if name in feeds:
                    value = feeds[name]
                    shapes.append(value.shape if type(value) is np.ndarray else _shape_of(value))
        except Exception as error:  # onnxruntime tells the caller what is wrong with such inputs
            raise_if_interruption(error)
            return ()
        return tuple(shapes)

    def inspect(self, inputs: SessionCall) -> Facts:
        feeds = inputs[2]
        if type(feeds) is not dict:
            return self.settings
        return self.settings | array_facts({name: feeds.get(name) for name in self._input_names})

    def start(self, probe: Probe, inputs: SessionCall) -> Any:
        session, method, feeds = inputs
        queue_for_twin = None
        if probe.wants & TENSORS and self.twin:
            queue_for_twin = self.twin.reserve(probe, partial(self._copy_inputs, method, feeds))
        if (timer := self.timer) and probe.wants & _OPERATOR:
            if method != "run_async":
                probe.plan = TIMED + timer.plan_suffix
                shapes = None if method == "run_with_iobinding" else probe.input_shapes
                # The native session must live until its kernels are read, even if another thread replaces it.
                return timer, timer.start(probe, shapes), queue_for_twin, session._sess
            self._timing.say_once(_ASYNC_IS_UNHEARD)
        probe.plan = FUSED
        return self._untimed, self._untimed.start(probe, 0), queue_for_twin, None

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        recorder, started, queue_for_twin, native = token
        if recorder is not self.timer and native and self.timer:  # it has fallen back on other providers
            recorder, started = self.timer, self.timer.resumed(started)
        recorder.stop(probe, started, result, error)
        if queue_for_twin and error is None:
            queue_for_twin()

    def _copy_inputs(self, method: str, feeds: Any) -> Inputs | None:
        if method == "run_with_iobinding":
            self._timing.say_once(
                "tensor observers skip run_with_iobinding, whose inputs cannot be read back"
            )
        elif graph := self.graph:
            tensors = [graph.tensors[index] for index in graph.inputs]
            if len(feeds) <= len(tensors):
                return 0, [_copied(feeds.get(t.name), t.element_type) for t in tensors]
            self._timing.say_once("tensor observers skip the runs that feed more than the model's inputs")
        return None


def _shape_of(value: Any) -> Shape:
    shape = getattr(value, "shape", None)
    if type(shape) is tuple:
        return shape
    if hasattr(value, "is_tensor"):  # an OrtValue
        return tuple(value.shape()) if value.is_tensor() else ()
    sizes: list[int] = []
    while isinstance(value, list | tuple) and len(sizes) < _MAX_RANK:
        sizes.append(len(value))
        value = value[0] if value else None
    return *sizes, *getattr(value, "shape", ())


def _copied(value: Any, element_type: str) -> Array:
    if hasattr(value, "is_tensor"):  # an OrtValue
        value = value.numpy()
    if element_type == "unknown":  # a sequence, a map or an optional
        return boxed(copy.deepcopy(value))
    if value is None:
        raise LookupError("an input is missing")
    # onnxruntime converts plain lists to the input's type.
    is_text = element_type in ("string", "object")
    return np.array(value, None if isinstance(value, np.ndarray) else object if is_text else element_type)
