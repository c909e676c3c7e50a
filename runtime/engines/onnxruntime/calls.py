"""Publishes the calls of an application's InferenceSession as runs."""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter_ns
from typing import Any, cast

import numpy as np

from instrument import SUBGRAPH_TAG, Bus, Event, EventType, Probe, Publisher, raise_if_interruption
from runtime.engines.onnxruntime.feeds import bound_arrays, fed_shapes
from runtime.engines.onnxruntime.lending import Loan
from runtime.engines.onnxruntime.serving import TYPICAL_EVENT_BYTES, Timing, failed_steps
from runtime.graph.model import Array, Subgraph, boxed
from runtime.planning.plans import FUSED, TIMED, Request
from runtime.tapping.twin import TENSORS, BackgroundTwin

_log = logging.getLogger("optap")

_OPERATOR, _DEFAULT = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.DEFAULT)


class _Call:
    """One call in flight."""

    options: Any = None
    """The RunOptions to make it with."""
    start_ns = 0
    probe: Probe | None = None
    event: Event | None = None
    request: Request | None = None
    """The twin's copy of the inputs."""
    take_profile: Callable[[], bytes] | None = None


class Calls:
    """Any number of threads may use it. A fault in it costs one warning, and later calls are plain."""

    def __init__(self, session: Any, publisher: Publisher, twin: BackgroundTwin) -> None:
        self.bus, self._publisher, self._twin = cast(Bus, publisher.bus), publisher, twin
        self.count: Callable[[], object] = self.bus.counters.count_inference
        self.timing: Timing | None = None
        """Set it before anybody wants operators. Without it they get whole runs."""
        self.graph: Subgraph | None = None
        """Set it before anybody wants tensors."""
        self._session: Callable[[], Any] = weakref.ref(session)
        self._input_names = [spec.name for spec in getattr(session, "_inputs_meta", None) or ()]
        self._said: set[str] = set()

    def stop(self) -> None:
        """Make later calls plain, such as those through a bound method that the application has kept."""
        self._session = self.count = lambda: None

    def say_once(self, message: str) -> None:
        if message not in self._said and (model := self._publisher.model):
            self._said.add(message)
            _log.warning("%s: %s", model.name, message)

    def serve(self, method: Any, arguments: tuple[Any, ...], feeds: Any, options: Any) -> Any:
        """Return `method(*arguments, options)`. The first argument is the session."""
        if arguments[0] is not self._session():
            return method(*arguments, options)
        call = self._begin(feeds, options, may_borrow=True, binding=arguments[1])
        try:
            outputs = method(*arguments, call.options)
        except BaseException as error:
            self._end(call, error)
            raise
        self._end(call, None)
        return outputs

    def serve_async(
        self, method: Any, session: Any, names: Any, feeds: Any, callback: Any, user_data: Any, options: Any
    ) -> Any:
        """Start a run that ends on onnxruntime's thread, just before `callback` is called."""
        if session is not self._session():
            return method(session, names, feeds, callback, user_data, options)
        # It may wait long in onnxruntime's queue, and other users of the caller's options would wait with it.
        call = self._begin(feeds, options, may_borrow=False)

        def done(outputs: Any, data: Any, message: str) -> Any:
            with suppress(Exception):  # from a strict bus; in this thread it would end the process
                self._end(call, RuntimeError(message) if message else None)
            return callback(outputs, data, message)

        try:
            return method(session, names, feeds, done, user_data, call.options)
        except BaseException as error:
            self._end(call, error)
            raise

    def _begin(self, feeds: Any, options: Any, may_borrow: bool, binding: Any = None) -> _Call:
        """Without `feeds`, the inputs are in the IOBinding `binding`."""
        call = _Call()
        call.options = options
        try:
            probe = call.probe = self._publisher.admit()
            if probe and probe.wants & TENSORS and self._twin.has_room(probe):
                call.request = self._copy(feeds, probe)
            timing = self.timing if probe and probe.wants & _OPERATOR else None
            is_timed = False
            if options is None:
                if timing and (capture := timing.profiler.begin()):
                    call.options, call.take_profile = capture.options, partial(timing.profiler.end, capture)
                    is_timed = True
            elif self.timing and hasattr(options, "terminate"):  # onnxruntime refuses anything else
                loan = Loan.of(options)
                borrowed = loan.enter(options, timing.profiler if timing and may_borrow else None)
                call.take_profile, is_timed = partial(loan.leave, borrowed), borrowed is not None
                if timing and not is_timed:
                    self.say_once(
                        "some runs have no operator events, because their RunOptions were given to "
                        "run_async, were in use by an unobserved run, or cannot be profiled here"
                    )
            if probe:
                probe.input_shapes = fed_shapes(
                    self._input_names, (bound_arrays(binding) if feeds is None else feeds) or {}
                )
                probe.set_plan(TIMED if is_timed else FUSED)
                if probe.wants & _DEFAULT:
                    call.event = probe.begin(SUBGRAPH_TAG, 0, type=EventType.DEFAULT)
        except BaseException as error:
            call.options = options
            self._give_up(call, error)
        call.start_ns = perf_counter_ns()
        return call

    def _end(self, call: _Call, failure: BaseException | None) -> None:
        duration_ns, probe, failed = perf_counter_ns() - call.start_ns, call.probe, failure is not None
        try:
            take_profile, call.take_profile = call.take_profile, None
            content = take_profile() if take_profile else b""
            if probe is None:
                self._publisher.unobserved(duration_ns, failed=failed)
                return
            if content and self.timing:
                read = partial(self.timing.reader.read, content, call.start_ns)
                if isinstance(failure, Exception):
                    steps, times_ns = read(is_whole=False)
                    probe.spans(steps, times_ns, failed=failed_steps(steps, failure))
                else:
                    probe.spans_later(read, _OPERATOR, len(content) // TYPICAL_EVENT_BYTES)
            probe.end(call.event, failed=failed)
            if call.request and not failed:
                with probe:
                    self._twin.submit(call.request)
            else:
                probe.finish(failed=failed)
        except BaseException as error:
            self._give_up(call, error)

    def _copy(self, feeds: Any, probe: Probe) -> Request | None:
        """Return the twin's request, or count a skip."""
        if feeds is None:
            self.say_once("tensor observers skip run_with_iobinding, whose inputs cannot be read back")
        elif graph := self.graph:
            tensors = [graph.tensors[index] for index in graph.inputs]
            with suppress(Exception):  # onnxruntime tells the caller what is wrong with such inputs
                if len(feeds) <= len(tensors):
                    return 0, [_copied(feeds.get(t.name), t.element_type) for t in tensors]
                self.say_once("tensor observers skip the runs that feed more than the model's inputs")
        self._twin.skip(probe)
        return None

    def _give_up(self, call: _Call, error: BaseException) -> None:
        """Let go of all that the call holds. Raise `error` only if it is the application's business."""
        take_profile, probe = call.take_profile, call.probe
        call.take_profile = call.probe = None
        with suppress(Exception):
            if take_profile:
                take_profile()
        with suppress(Exception):
            if probe:
                probe.finish(failed=True)
        if self.bus.strict or not isinstance(error, Exception):
            raise error
        raise_if_interruption(error)
        if self._session() is not None:
            self.stop()
            self.say_once(f"it is no longer observed, after a fault in optap: {error!r}")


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
