"""What happens on the request's thread: the clock goes on and off, and its tape is handed to the bus."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from instrument import LAUNCH_SUFFIX, EventType, Probe, Recorder, Steps, raise_if_interruption
from runtime.engines.onnxruntime.clock import DROPPED, SIGNATURE_BYTES, installed_clock, setup_of
from runtime.engines.onnxruntime.steps import INVOKE, Call, KernelCache, Reading, TapeReader
from runtime.model.graph import Array, OnnxModel, Shape, Subgraph, boxed
from runtime.plans import FUSED, TIMED, Inputs
from runtime.serving.twins import TENSORS, BackgroundTwin

_log = logging.getLogger("optap")

PARALLEL_IS_UNHEARD = "with ORT_PARALLEL, kernels run on onnxruntime's threads, where the clock cannot hear"

_OPERATOR, _DEFAULT = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DEFAULT)
_ONLY_INVOKE = Steps([INVOKE])
_MAX_RANK = 32
_HOST_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CPU", "Azure", "Xnnpack", "Dnnl", "ACL")}
"""Their kernels have done their work when they return. Any other's may only have queued it."""


class Timing:
    """What the timers of all the sessions of one model share."""

    def __init__(self, name: str, read_model: Callable[[], OnnxModel | None]) -> None:
        self.name, self.reader = name, TapeReader(read_model)
        self._said: set[str] = set()

    def say_once(self, message: str, *details: object) -> None:
        """Warn of something about this model, unless this message has been given with any details."""
        if message not in self._said:
            self._said.add(message)
            _log.warning("%s: %s", self.name, message % details if details else message)


class _Known(NamedTuple):
    """What has been read of a session's kernels, for one shape of input."""

    setup: bytes
    shapes: dict[int, bytes]


class KernelTimer:
    """Times the kernels of one native session, which it does not keep alive. Any thread may use it.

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

    def start(self, input_shapes: Hashable | None) -> tuple[Any, ...]:
        """Switch the clock on for this thread. Without `input_shapes`, all shapes are read anew."""
        known = self._known.get(input_shapes) or self._unknown
        return self._clock.start(known.setup), known, input_shapes

    def stop(self, probe: Probe, token: tuple[Any, ...], with_invoke: bool = False) -> bool:
        """Switch the clock off and publish the operators. Return False if there was no tape."""
        tape, reading = self.take(token)
        if reading is None:
            return False
        if reading.failed and with_invoke:
            probe.tape(reading.inside_invoke, tape, failed=[0, *(place + 1 for place in reading.failed)])
        else:
            probe.tape(
                reading.inside_invoke if with_invoke else reading.operators, tape, failed=reading.failed
            )
        return True

    def take(self, token: tuple[Any, ...]) -> tuple[bytes, Reading | None]:
        """Switch the clock off, and return the tape with how to read it. The session must still be alive."""
        serial, known, input_shapes = token
        tape = self._clock.stop(known.setup, serial)
        if not tape:
            return tape, None
        key = tape[:SIGNATURE_BYTES], self._clock.raw_shapes(serial) if input_shapes is None else input_shapes
        return tape, self._readings.get(key) or self._learn(key, tape, token)

    def take_over(self, earlier: KernelTimer) -> None:
        """Let this thread's call of a session that has just been replaced go on as a call of this one."""
        self._clock.move(earlier._unknown.setup, self._unknown.setup)

    def resumed(self, token: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the token with which to stop a call that the timer of a replaced session started."""
        return token[0], self._unknown, None

    def _learn(self, key: Hashable, tape: bytes, token: tuple[Any, ...]) -> Reading | None:
        """Read what is new about a run. Mapping it to the file's nodes is left to the steps' reader."""
        serial, known, input_shapes = token
        clock, names = self._clock, self._names
        new_shapes = dict(clock.shapes(serial))
        rows = clock.rows(serial)
        if not rows:  # no kernel ran, or a signal's handler has made another call by now
            return None
        shapes = {**known.shapes, **new_shapes}
        names.update({kernel: clock.names(kernel) for kernel in {row[0] for row in rows} - names.keys()})
        calls = {row: Call(names[row[0]], shapes.get(row[0], b""), *row[1:]) for row in set(rows)}
        if new_shapes and input_shapes is not None:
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
    twin: BackgroundTwin | None = None
    graph: Subgraph | None = None
    """Set these two before anybody wants tensors."""

    def __init__(self, input_names: Sequence[str], timing: Timing) -> None:
        self._input_names, self._timing = input_names, timing

    def input_shapes(self, inputs: SessionCall) -> tuple[Shape, ...]:
        """Return them in the order of the model's inputs, or none if they cannot be told."""
        _, method, feeds = inputs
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

    def start(self, probe: Probe, inputs: SessionCall) -> Any:
        session, method, feeds = inputs
        request = self._copy_for_twin(probe, method, feeds) if probe.wants & TENSORS else None
        timer = self.timer if probe.wants & _OPERATOR else None
        if timer and method == "run_async":
            self._timing.say_once(
                "run_async gives whole runs only, since its kernels run on onnxruntime's threads"
            )
            timer = None
        probe.plan = TIMED + timer.plan_suffix if timer else FUSED
        event = None
        if probe.wants_live & _DEFAULT:
            probe.set_plan(probe.plan)
            event = probe.begin(INVOKE.tag, 0, type=INVOKE.type)
        shapes = probe.input_shapes if method != "run_with_iobinding" else None
        # The native session must live until its kernels are read, even if another thread replaces it.
        return timer, timer and timer.start(shapes or None), event, request, perf_counter_ns(), session._sess

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        timer, tape_token, event, request, start_ns, _ = token
        lacks_invoke = event is None and probe.wants & _DEFAULT
        if timer is not self.timer and timer and self.timer:  # onnxruntime has fallen back on other providers
            timer, tape_token = self.timer, self.timer.resumed(tape_token)
        if timer and timer.stop(probe, tape_token, bool(lacks_invoke)):
            lacks_invoke = False
        if lacks_invoke:
            probe.spans(_ONLY_INVOKE, (start_ns, perf_counter_ns()), failed=[0] * (error is not None))
        elif event:
            probe.end(event, failed=error is not None)
        if request and self.twin and error is None:
            with probe.resumer()():
                self.twin.submit(request)

    def _copy_for_twin(self, probe: Probe, method: str, feeds: Any) -> Inputs | None:
        """Return the twin's request, or count a skip."""
        if not (self.twin and self.twin.has_room(probe)):
            return None
        if method == "run_with_iobinding":
            self._timing.say_once(
                "tensor observers skip run_with_iobinding, whose inputs cannot be read back"
            )
        elif graph := self.graph:
            tensors = [graph.tensors[index] for index in graph.inputs]
            try:
                if len(feeds) <= len(tensors):
                    return 0, [_copied(feeds.get(t.name), t.element_type) for t in tensors]
                self._timing.say_once("tensor observers skip the runs that feed more than the model's inputs")
            except Exception as error:  # onnxruntime tells the caller what is wrong with such inputs
                raise_if_interruption(error)
        self.twin.skip(probe)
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
