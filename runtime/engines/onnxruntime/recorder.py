"""What happens on the request's thread: the clock goes on and off, and its tape is handed to the bus."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instrument import LAUNCH_SUFFIX, ONLY_SCANS, SCANS, EventType, Probe, Scan, Step, raise_if_interruption
from runtime.engines.answers import UNCHECKED, Answer
from runtime.engines.base import Warnings
from runtime.engines.inspection import Facts, array_facts
from runtime.engines.onnxruntime.clock import (
    DROPPED,
    SIGNATURE_BYTES,
    installed_clock,
    kernel_of,
    setup_of,
    sightings_of,
)
from runtime.engines.onnxruntime.opener import settings_of
from runtime.engines.onnxruntime.scanning import as_in_file, blame_among
from runtime.engines.onnxruntime.steps import Call, KernelCache, Reading, TapeReader
from runtime.engines.twins import HandOver, Twin
from runtime.model.graph import Array, Shape, boxed
from runtime.plans import FUSED, TIMED, Inputs, InvokeRecorder

PARALLEL_IS_UNHEARD = "with ORT_PARALLEL, kernels run on onnxruntime's threads, where the clock cannot hear"
_ASYNC_IS_UNHEARD = "run_async gives whole runs only, since its kernels run on onnxruntime's threads"

_OPERATOR, _DEFAULT = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DEFAULT)
TENSORS = int(EventType.TENSOR_EVENT)
_MAX_RANK = 32
_HOST_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CPU", "Azure", "Xnnpack", "Dnnl", "ACL")}
"""Their kernels have done their work when they return. Any other's may only have queued it."""
_SIZED_BY_ANY_INPUT = re.compile(
    r"Compress|ConstantOfShape|If|Non(MaxSuppression|Zero)|Range|Unique|String\w+"
)
_SIZED_BY_LATER_INPUTS = re.compile(
    r"AffineGrid|CenterCropPad|Col2Im|DFT|Expand|MaxUnpool|OneHot|Pad|Reduce\w+|Reshape|Resize|Sequence\w+"
    r"|Slice|Split\w*|Squeeze|STFT|Tile|TopK|Unsqueeze|Upsample"
)
"""The types whose outputs' shapes follow from the values of any input, or of any but the first."""


class _Known(NamedTuple):
    """What has been read of a session's kernels, for one shape of input."""

    setup: bytes
    shapes: dict[int, bytes]


class KernelTimer(InvokeRecorder):
    """Times the kernels of one native session, which it does not keep alive. Any thread may use it.

    Its `inputs` are the shapes of a call's inputs. If they are None, all kernels' shapes are read anew, and
    otherwise only those from the first kernel on whose sizes depend on the data.
    Making one puts the clock into onnxruntime, or raises PlanError.
    """

    def __init__(self, session: Any, reader: TapeReader) -> None:
        self._clock, self._reader = installed_clock(), reader
        providers = set(session.get_providers())
        if providers - {"CPUExecutionProvider", "AzureExecutionProvider"}:
            self._clock.enter_providers()
        self.is_on_host = providers <= _HOST_PROVIDERS
        """Whether its tensors lie where the clock can read them."""
        self.plan_suffix = "" if self.is_on_host else LAUNCH_SUFFIX
        self._owner = self._clock.owner_of(session.get_modelmeta())
        self._unknown = _Known(setup_of(self._owner, ()), {})
        self._names: dict[int, bytes] = {}
        self._input_names = set(input_types(session))
        self._is_sized_by_data = False
        self._varying: KernelCache[set[int]] = KernelCache()
        """By a tape's signature, the kernels whose shapes must be read in every run."""
        self._known: KernelCache[_Known] = KernelCache()
        self._readings: KernelCache[Reading] = KernelCache()
        self._harmless: KernelCache[bool] = KernelCache()
        """The signatures of the scans that found nothing but masks."""

    def start(self, probe: Probe, inputs: Hashable | None) -> Any:
        invoke = super().start(probe, 0) if probe.wants_live & _DEFAULT else None
        known = self._known.get(inputs) or self._unknown
        return self._clock.start(known.setup), known, inputs, invoke

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        """The session must still be alive."""
        if token is not None:
            self.publish(probe, token, self.stop_tape(token), error)

    def start_scan(self, token: Any) -> Any:
        """Scan the tape of a token from `start` or, for None, a new one. Return the token for `stop_tape`."""
        scanning = token or (self._clock.start(self._unknown.setup), self._unknown, None, None)
        self._clock.scan(scanning[0], token is None)
        return scanning

    def stop_tape(self, token: Any) -> bytes:
        tape: bytes = self._clock.stop(token[1].setup, token[0])
        return tape

    def read_scan(
        self, probe: Probe, token: Any, tape: bytes, read_inputs: Callable[[], Mapping[str, Array | None]]
    ) -> tuple[Scan, bool] | None:
        """Return what is wrong in a stopped tape, if anything, and whether it is traced to one node."""
        clock, serial = self._clock, token[0]
        scan = clock.scanned(serial)
        if not scan or (key := tape[:SIGNATURE_BYTES] + scan[:SIGNATURE_BYTES]) in self._harmless:
            return None
        rows = enumerate(clock.rows(serial))
        kernels = {i: kernel_of(clock.names(at)) for i, (at, depth, _) in rows if not depth}
        if not kernels:  # a signal's handler has made another call by now
            return None
        blame = blame_among(probe.model, kernels, sightings_of(scan), read_inputs())
        if culprit := blame.culprit():
            culprit, types = as_in_file(culprit, kernels, self._reader.read_model)
            is_exact = len(types) == 1
            return Scan(probe, culprit, blame.has_bad_input, fused=() if is_exact else types), is_exact
        if blame.has_bad_input:
            return Scan(probe, None, True), True
        self._harmless.keep(key, True, 0)
        return None

    def publish(self, probe: Probe, token: Any, tape: bytes, error: BaseException | None) -> None:
        """Publish the times on a stopped tape."""
        serial, known, input_shapes, invoke = token
        is_settled = input_shapes and not self._is_sized_by_data
        key = tape[:SIGNATURE_BYTES], input_shapes, is_settled or self._clock.raw_shapes(serial)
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
            super().stop(probe, invoke, None, error)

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
        self._clock.move(earlier._unknown.setup, self._unknown.setup, self.is_on_host)

    def resumed(self, token: Any) -> Any:
        """Return the token with which to stop a call that the timer of a replaced session started."""
        return token[0], self._unknown, None, token[3]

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
            if (varying := self._varying.get(signature := tape[:SIGNATURE_BYTES])) is None:
                varying = self._varying.keep(signature, self._sized_by_data(rows), len(rows))
            self._is_sized_by_data |= bool(varying)
            steady = {kernel: each for kernel, each in shapes.items() if kernel not in varying}
            self._known.keep(input_shapes, _Known(setup_of(self._owner, steady), steady), len(steady))
        if dropped := memoryview(tape).cast("q")[DROPPED]:
            self._reader.warnings.say_once(
                "a run called %d kernels, and only %d have events. A Loop's own event still has all its time",
                len(rows) + dropped,
                len(rows),
            )
        reading = self._reader.reading(tuple(map(calls.__getitem__, rows)))
        return self._readings.keep(key, reading, len(rows))

    def _sized_by_data(self, rows: list[tuple[int, int, int]]) -> set[int]:
        """Return the first kernel whose sizes the inputs' values decide, any around it, and all that follow.

        The branches of an If are not among them for that, since each has kernels of its own.
        """
        rows, valued, enclosing, varying = list(dict.fromkeys(rows)), set(self._input_names), [0], set[int]()
        for position, (address, depth, _) in enumerate(rows):
            enclosing[depth:] = [address]
            _, type, _, _, inputs, outputs = kernel_of(self._names[address])
            sizing = inputs[1:] if _SIZED_BY_LATER_INPUTS.fullmatch(type) else ()
            sizing = inputs if _SIZED_BY_ANY_INPUT.fullmatch(type) else sizing
            if type in ("Loop", "Scan") or not valued.isdisjoint(sizing):
                later = rows[position + 1 :]
                if type != "If":
                    return {*varying, *enclosing, *(row[0] for row in later)}
                end = next((at for at, row in enumerate(later) if row[1] <= depth), len(later))
                varying.update(enclosing, (row[0] for row in later[end:]))
            if type == "If" or not (type in ("Shape", "Size") or valued.isdisjoint(inputs)):
                valued.update(filter(None, outputs))
        return varying


class SessionCall(NamedTuple):
    """What the recorder is told of one call. Any tuple in this order will do."""

    session: Any
    method: str
    feeds: Any
    """The inputs by name or, for `run_with_iobinding`, the IOBinding. Bad calls may give anything."""
    is_stock: bool
    """Whether the method is onnxruntime's own. A patch may change the inputs and the outputs."""


class Overriding(list[Array]):
    """A request's inputs in order, with the values that it feeds in place of initializers."""

    weights: Mapping[str, Array]


class SessionRecorder(InvokeRecorder):
    """Records the calls of an application's InferenceSession. Any number of threads may use it."""

    timer: KernelTimer | None = None
    """Set it before anybody wants operators. Without it they get whole runs."""
    twin: Twin | None = None
    tolerance = UNCHECKED
    """Set these two before anybody wants tensors. The second is that of the twin's answers."""

    def __init__(self, session: Any, warnings: Warnings) -> None:
        self.settings, self._types, self._warnings = settings_of(session), input_types(session), warnings
        self._input_names = names = [spec.name for spec in session.get_inputs()]
        self._lone_name = names[0] if len(names) == 1 else None

    def input_shapes(self, inputs: SessionCall) -> tuple[Shape, ...]:
        """Return them in the order of the model's inputs, or none if they cannot be told."""
        _, method, feeds, _ = inputs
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
        session, method, _, _ = inputs
        timer = None if method == "run_async" else self.timer
        is_scanned = bool(probe.wants & SCANS and timer and timer.is_on_host)
        hand_over = invoke = started = None
        if probe.wants & TENSORS and not (is_scanned and probe.wants & ONLY_SCANS):
            hand_over = self._reserve_twin(probe, inputs, is_scanned=is_scanned)
        if timer and probe.wants & _OPERATOR:
            probe.plan = TIMED + timer.plan_suffix
            started = timer.start(probe, None if method == "run_with_iobinding" else probe.input_shapes)
        else:
            if self.timer and probe.wants & _OPERATOR:
                self._warnings.say_once(_ASYNC_IS_UNHEARD)
            probe.plan = FUSED
            invoke = super().start(probe, 0)
        is_timed = started is not None
        if timer and is_scanned:
            started = timer.start_scan(started)
        # The native session must live until its kernels are read, even if another thread replaces it.
        return timer, started, is_timed, is_scanned, invoke, hand_over, inputs, started and session._sess

    def stop(self, probe: Probe, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        timer, started, is_timed, is_scanned, invoke, hand_over, inputs, _ = token
        if invoke:
            super().stop(probe, invoke, result, error)
        if started:
            if timer is not self.timer and self.timer:  # it has fallen back on other providers
                timer, started = self.timer, self.timer.resumed(started)
            tape, found = timer.stop_tape(started), None
            if is_scanned and tape and error is None:
                found = timer.read_scan(probe, started, tape, partial(self._fed, inputs))
            if is_timed:
                timer.publish(probe, started, tape, error)
            if is_scanned and not (tape or hand_over):  # another call took the tape over
                probe.skip(TENSORS)
            if found:
                scan, is_exact = found
                probe.scan(scan._replace(inputs=self._saved(inputs)) if scan.culprit else scan)
                if not (is_exact or hand_over or inputs[1] == "run_with_iobinding") and self.twin:
                    hand_over = self._reserve_twin(probe, inputs, is_scanned=True)
        if hand_over and error is None:
            hand_over(Answer(copied_outputs(result), self.tolerance if inputs[3] else UNCHECKED))

    def _reserve_twin(self, probe: Probe, inputs: SessionCall, *, is_scanned: bool) -> HandOver | None:
        if self.twin:
            return self.twin.reserve(probe, partial(self._copy_inputs, *inputs[1:3]), is_scanned=is_scanned)
        self._warnings.say_once("tensor observers miss the runs that need a twin, since there is none")
        probe.skip(TENSORS, spares_scans=is_scanned)
        return None

    def _fed(self, inputs: SessionCall) -> dict[str, Array | None]:
        """Return the model's inputs, with None for those that are not known to be plain arrays."""
        feeds = inputs[2] if inputs[3] and type(inputs[2]) is dict else {}
        return {
            name: feeds[name] if type(feeds.get(name)) is np.ndarray else None for name in self._input_names
        }

    def _saved(self, inputs: SessionCall) -> dict[str, Array]:
        """Return copies of a call's inputs, or none unless all can be read."""
        _, method, feeds, _ = inputs
        try:
            if method == "run_with_iobinding":  # only the arrays of `bind_cpu_input` can be found
                feeds = feeds._numpy_obj_references
            names = dict.fromkeys((*self._input_names, *feeds))
            return {name: fed_array(feeds[name], self._types[name]).copy() for name in names}
        except Exception as error:  # such as a sequence, or whatever a patch takes
            raise_if_interruption(error)
            return {}

    def _copy_inputs(self, method: str, feeds: Any) -> Inputs | None:
        if method == "run_with_iobinding":
            self._warnings.say_once("the twin skips run_with_iobinding, whose inputs cannot be read back")
            return None
        arrays = Overriding(self._copied(feeds, name) for name in self._input_names)
        arrays.weights = {name: self._copied(feeds, name) for name in feeds.keys() - self._input_names}
        return 0, arrays

    def _copied(self, feeds: Any, name: str) -> Array:
        if "(" not in self._types[name]:
            return np.array(fed_array(feeds[name], self._types[name]))
        value = feeds.get(name)  # it is a sequence, a map or an optional
        return boxed(copy.deepcopy(value.numpy() if hasattr(value, "is_tensor") else value))


def input_types(session: Any) -> dict[str, str]:
    """Return ONNX's name for the element type of all that a session can be fed."""
    inputs = *session.get_inputs(), *session.get_overridable_initializers()
    return {each.name: each.type.removeprefix("tensor(")[:-1] for each in inputs}


def fed_array(value: Any, element_type: str | None) -> Array:
    """Return what a call was fed as an array, which may lie in the program's own memory."""
    if hasattr(value, "is_tensor"):  # an OrtValue
        value = value.numpy()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, {"float": "float32", "string": "object"}.get(str(element_type), element_type))


def copied_outputs(result: Any) -> list[Array]:
    """Return copies of the tensors that a call has returned. After a patch, that may be anything."""
    values = (
        result.values() if type(result) is dict else result if type(result) in (list, tuple) else [result]
    )
    outputs = []
    for value in values:
        if isinstance(value, np.ndarray):
            outputs.append(np.array(value))
        elif type(value).__name__ == "OrtValue" and value.is_tensor():
            with suppress(RuntimeError):  # numpy lacks its type
                outputs.append(np.array(value.numpy()))
    return outputs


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
