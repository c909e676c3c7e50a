"""A tap's hold on an application's Interpreter, or on one of its signature runners."""

from __future__ import annotations

import hashlib
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from instrument import (
    SUBGRAPH_TAG,
    EventType,
    Probe,
    Publisher,
    UsageError,
    call_after_fork,
    raise_if_interruption,
)
from runtime.backends.litert.clock import COUNT, IS_ON, Clock
from runtime.backends.litert.clock_keeping import clock_of
from runtime.engines.adoption import Adoption
from runtime.engines.base import Engine
from runtime.engines.description import ModelDescription
from runtime.engines.litert.input_shapes import interpreter_shapes
from runtime.engines.litert.layout import Mapper
from runtime.engines.litert.origin import Mapping, find_mapping
from runtime.engines.litert.stand_in import native_of, other_holders, rewire_runners, unchecked
from runtime.engines.litert.timed import TIMED_PLANS, TapeReader
from runtime.engines.litert.whole_runs import TIMES, WholeRunAdoption
from runtime.errors import ModelError, PlanError
from runtime.executors.base import timing_subgraph
from runtime.formats.loading import ModelFile, read_litert_model
from runtime.graph.model import Model
from runtime.graph.state import is_stateful
from runtime.planning.plans import FUSED, Plan, Request
from runtime.tapping.twin import TENSORS, BackgroundTwin

_log = logging.getLogger("optap")

_DEFAULT = int(EventType.DEFAULT)
_LITERT = "ai_edge_litert.interpreter"
_INTERPRETER_MODULES = _LITERT, "tensorflow.lite.python.interpreter", "tflite_runtime.interpreter"

MakeEngine = Callable[[Model], Engine]
MakeTwin = Callable[[Model], Plan]


def adopt(target: Any, make_engine: MakeEngine, make_twin: MakeTwin) -> Adoption | None:
    """Return the hold on one of LiteRT's objects, or None for any other object."""
    for module in filter(None, map(sys.modules.get, _INTERPRETER_MODULES)):
        if isinstance(target, (getattr(module, "Interpreter", ()), getattr(module, "SignatureRunner", ()))):
            return InterpreterAdoption(target, module, make_engine, make_twin)
    if isinstance(target, getattr(sys.modules.get("ai_edge_litert.compiled_model"), "CompiledModel", ())):
        if vars(target).get("_model") is None:
            raise UsageError("cannot tap a CompiledModel that is closed; tap it before its close()")
        return WholeRunAdoption(target, "_model", "a CompiledModel hides its graph; use an Interpreter")
    return None


class InterpreterAdoption(WholeRunAdoption):
    """A run is one `Invoke` of the native interpreter. The model is parsed once somebody needs it."""

    _ask_shapes = staticmethod(interpreter_shapes)

    def __init__(self, target: Any, module: Any, make_engine: MakeEngine, make_twin: MakeTwin) -> None:
        self._is_runner = not isinstance(target, module.Interpreter)
        super().__init__(target, "_interpreter_wrapper" if self._is_runner else "_interpreter", "")
        self._module, self._make_engine, self._make_twin = module, make_engine, make_twin
        interpreter = target._interpreter if self._is_runner else target
        # Both are held weakly: LiteRT refuses to run while anything else refers to the native one.
        self._interpreter = weakref.ref(interpreter)
        self._mapping: Mapping | None = None
        self._model: Model | None = None
        self._clock: Clock | None = None
        self._reader: TapeReader | None = None
        self._twin: BackgroundTwin | None = None
        self._has_new_nodes, self._is_removed = True, False
        self._is_wrapped = False
        self._new_lock()
        call_after_fork(self._new_lock)
        with unchecked(interpreter):
            self._native = weakref.ref(native_of(interpreter._interpreter))
            self._find_model(interpreter)

    @property
    def skipped_runs(self) -> int:  # type: ignore[override]
        return self._twin.skipped_runs if self._twin else 0

    def describe(self) -> ModelDescription:
        if model := self._parsed():
            description = self._make_engine(model).describe()
            operators = [row._replace(backend="") for row in description.operators]
            return replace(description, operators=operators, notes=self._notes())
        return super().describe()

    def install(self, publisher: Publisher) -> None:
        interpreter: Any = self._interpreter()
        with unchecked(interpreter):
            self._fit_clock(interpreter)
            has_runners = not self._is_runner and other_holders(interpreter)
            super().install(publisher)
            if has_runners:
                rewire_runners(
                    self._module.SignatureRunner, interpreter._interpreter._inner, self._stand_in()
                )

    def ready_for(self, wants: int, wants_live: int) -> None:
        with self._lock:
            if wants & TIMES and self._clock and not self._reader and (model := self._parsed()):
                assert isinstance(model.content, bytes)
                wrapper = weakref.proxy(self._native())
                self._reader = TapeReader(self._clock, Mapper(model), model.content, wrapper)
            if wants & TENSORS and self._parsed() and not self._why_no_tensors:
                self._twin = self._twin or BackgroundTwin(self._publisher, self._build_twin)
                try:
                    self._twin.ready()
                except PlanError as error:
                    self._why_no_tensors = str(error)
            super().ready_for(wants, wants_live)

    def drain(self) -> None:
        if self._twin:
            self._twin.drain()

    def remove(self) -> None:
        if not self._is_runner and (interpreter := self._interpreter()):
            with unchecked(interpreter):
                super().remove()
                self._restore_runners()
        else:
            super().remove()
        if self._twin:
            self._twin.close()
        self._is_removed, self._model, self._reader, self._clock = True, None, None, None

    def _find_model(self, interpreter: Any) -> None:
        if content := getattr(interpreter, "_model_content", None):
            self._hash = hashlib.sha256(content).hexdigest()
        elif mapping := find_mapping(self._native()):
            self._mapping, self._name, self._hash = mapping, mapping.path.stem, mapping.digest()
        else:
            self._give_up("its file cannot be found; make the Interpreter from model_content")

    def _restore_runners(self) -> None:
        if stand_in := self._stand_in():  # only runners and views can still hold it
            rewire_runners(self._module.SignatureRunner, stand_in, stand_in.retire())

    def _fit_clock(self, interpreter: Any) -> None:
        if self._module.__name__ != _LITERT:
            self._why_untimed = "only the Interpreter of ai_edge_litert can be timed in place"
        elif not self._why_untimed:
            found = clock_of(self._native(), has_delegates=bool(interpreter._delegates))
            self._clock, self._why_untimed = (None, found) if isinstance(found, str) else (found, "")
            self._is_cold = self._clock is not None

    def _overrides(self, inner: Any) -> dict[str, Callable[..., Any]]:
        owner: Callable[[], Any] = weakref.ref(inner)

        def allocating(*subgraph: int) -> Any:
            self._has_new_nodes = True
            result, self._is_resized = owner().AllocateTensors(*subgraph), False
            # Unwrapped nodes cost an idle run a little. A runner allocates on every call, so it wraps once.
            if (clock := self._clock) and not (subgraph and self._is_wrapped):
                clock.wrap_nodes()
                self._has_new_nodes, self._is_wrapped = False, True
            return result

        invoking, resizing = self._publishing(inner, "Invoke"), self._resizing(inner, "ResizeInputTensor")
        return {"Invoke": invoking, "AllocateTensors": allocating, "ResizeInputTensor": resizing}

    def _observe(self, probe: Probe, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if arguments:
            probe.subgraph = arguments[0]
        if not (probe.wants_live or probe.wants & TENSORS):
            self._invoke(probe, call, arguments)
            probe.finish()
            return
        request = self._copy_of_request(probe) if probe.wants & TENSORS else None
        with probe:
            self._invoke(probe, call, arguments)
            self._is_resized = False
            if request and self._twin:
                self._twin.submit(request)

    def _invoke(self, probe: Probe, call: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        reader, clock, times = self._reader, self._clock, probe.wants & TIMES
        if not (times and reader and clock):
            probe.set_plan(FUSED, cold=probe.cold)
            with timing_subgraph(probe, probe.wants, probe.subgraph):
                call(*arguments)
            return
        probe.set_plan(TIMED_PLANS[times], cold=probe.cold)
        if self._has_new_nodes:
            self._has_new_nodes = False
            clock.wrap_nodes()
        tape, invoke, is_failed = reader.tape, None, True
        if probe.wants_live & _DEFAULT:
            invoke = probe.begin(SUBGRAPH_TAG, 0, subgraph=probe.subgraph, type=EventType.DEFAULT)
        try:
            tape[COUNT], tape[IS_ON] = 0, 1
            call(*arguments)
            is_failed = False
        finally:
            tape[IS_ON] = 0
            try:
                reader.publish(probe)
            except Exception as error:
                raise_if_interruption(error)
                self._reader = self._clock = None
                self._why_untimed, self._has_warned = f"reading its clock failed ({error!r})", True
                _log.warning("only whole runs of %s are timed from now: %s", self._name, self._why_untimed)
            if invoke:
                probe.end(invoke, failed=is_failed)

    def _copy_of_request(self, probe: Probe) -> Request | None:
        """Copy the inputs before the run, which may reuse their memory. Return None if the twin gets none."""
        model, twin = self._model, self._twin
        wrapper: Any = self._native()
        if self._why_no_tensors:
            probe.refuse(TENSORS, self._no_tensors())
        elif not (model and twin) or self._is_resized:  # a resized input has no memory of its size yet
            probe.skip(TENSORS)
        elif twin.has_room(probe):
            index = probe.subgraph
            try:
                return index, [wrapper.GetTensor(tensor, index) for tensor in model.subgraphs[index].inputs]
            except (ValueError, RuntimeError, TypeError, MemoryError):  # nothing is allocated, for one
                probe.skip(TENSORS)
        return None

    def _parsed(self) -> Model | None:
        """Return the model, or None after noting why it cannot be read."""
        with self._lock:
            interpreter: Any = self._interpreter()  # this keeps the file mapped
            content = getattr(interpreter, "_model_content", None)
            if self._model or self._is_removed or not interpreter or not (content or self._mapping):
                return self._model
            try:
                content = self._mapping.read(self._hash) if self._mapping else bytes(content or b"")
                if not (model := read_litert_model(ModelFile(self._name, content))):
                    raise ModelError("it is not a .tflite file")
            except Exception as error:
                raise_if_interruption(error)
                self._give_up(f"optap cannot read its model ({error})")
                return None
            if is_stateful(model):
                self._why_no_tensors = "it keeps state between runs, which a twin would lack; use a Session"
            self._model = replace(model, hash=self._hash)
            return self._model

    def _build_twin(self) -> Plan:
        if not self._model:
            raise PlanError("the tap is closed")
        return self._make_twin(self._model)

    def _give_up(self, reason: str) -> None:
        self._why_untimed, self._why_no_tensors, self._clock = self._why_untimed or reason, reason, None

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
