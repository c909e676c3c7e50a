"""The hold on an InferenceSession that the application made."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from instrument import EventType, Publisher, call_after_fork
from runtime.config.settings import Config
from runtime.engines.adoption import Adoption
from runtime.engines.description import BackendDescription, ModelDescription
from runtime.engines.onnxruntime.calls import Calls
from runtime.engines.onnxruntime.interception import set_class, tapped_class
from runtime.engines.onnxruntime.opener import NAME, Opener
from runtime.engines.onnxruntime.origin import Findings, Origin
from runtime.engines.onnxruntime.profiler import RunProfiler
from runtime.engines.onnxruntime.reader import ProfileReader
from runtime.engines.onnxruntime.serving import Timing
from runtime.engines.onnxruntime.tapped import TappedPlan
from runtime.errors import PlanError
from runtime.graph.model import OnnxModel
from runtime.planning.plans import Plan
from runtime.tapping.twin import TENSORS, BackgroundTwin


def session_class() -> Any:
    """Return InferenceSession if the application has imported it, and otherwise None."""
    module = sys.modules.get("onnxruntime.capi.onnxruntime_inference_collection")
    return getattr(module, "InferenceSession", None)


class SessionAdoption(Adoption):
    """It reads the model when the first observer attaches, and so knows the hash only from then on."""

    _calls: Calls
    _twin: BackgroundTwin

    def __init__(self, session: Any, describe: Callable[[OnnxModel], ModelDescription]) -> None:
        self._session, self._describe = weakref.ref(session), describe
        self._own_class = self._tapped_class = type(session)
        self._origin: Origin | None = Origin(session)
        self._name, self._findings = self._origin.name, Findings()
        self._timing_note = ""
        options = session.get_session_options()
        if options.enable_profiling:
            self._timing_note = "Operators are not timed, because the session has its own enable_profiling."
        self.properties = {
            "backends": NAME,
            "threads": str(options.intra_op_num_threads),
            NAME: sys.modules["onnxruntime"].__version__,
            "providers": ";".join(session.get_providers()),
        }
        if options.intra_op_num_threads != 1 or options.execution_mode.name != "ORT_SEQUENTIAL":
            call_after_fork(self._never_free)

    @property
    def skipped_runs(self) -> int:  # type: ignore[override]
        return self._twin.skipped_runs

    def identify(self) -> tuple[str, str]:
        return self._name, self._findings.hash

    def describe(self) -> ModelDescription:
        hash, model, _ = self._read()
        self._set_timing_up()
        description = self._describe(model) if model else ModelDescription(self._name, hash)
        backends = [BackendDescription(NAME, self.properties)]
        return replace(description, backends=backends, notes=(*description.notes, *self._notes()))

    def install(self, publisher: Publisher) -> None:
        session = self._session()
        self._twin = BackgroundTwin(publisher, self._build_twin)
        self._calls = Calls(session, publisher, self._twin)
        self._tapped_class = tapped_class(self._own_class, session_class(), self._calls)
        set_class(session, self._tapped_class)

    def ready_for(self, wants: int, wants_live: int) -> None:
        self._read()
        if wants & TENSORS:
            self._twin.ready()
        if wants & EventType.OPERATOR_INVOKE_EVENT:
            self._set_timing_up()
            for note in self._notes()[:1]:
                self._calls.say_once(note)

    def drain(self) -> None:
        self._twin.drain()

    def remove(self) -> None:
        self._calls.stop()
        if type(session := self._session()) is self._tapped_class:
            set_class(session, self._own_class)
        self._twin.close()
        # Both may hold the model's bytes.
        self._origin, self._findings = None, Findings(self._findings.hash, None, "the tap is closed")

    def _never_free(self) -> None:
        """Freeing a session joins its threads. A forked child does not have them, and would hang or crash."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(self._session(), "_sess", None)))

    def _read(self) -> Findings:
        if origin := self._origin:
            self._findings, self._origin = origin.read(), None
        return self._findings

    def _notes(self) -> list[str]:
        obstacle = self._findings.obstacle
        unmapped = obstacle and f"Kernels are not mapped to operators, and there are no tensors: {obstacle}."
        return [note for note in (self._timing_note, unmapped) if note]

    def _set_timing_up(self) -> None:
        if not (self._calls.timing or self._timing_note):
            try:
                self._calls.timing = Timing(RunProfiler(), ProfileReader(self._findings.model))
            except PlanError as error:
                self._timing_note = f"Operators are not timed: {error}."

    def _build_twin(self) -> Plan:
        _, model, obstacle = self._read()
        if model is None:
            raise PlanError(obstacle)
        self._calls.graph = model.subgraphs[0]
        # One thread takes least from the application, and still works after a fork.
        return TappedPlan(Opener(Config(threads=1)), model)
