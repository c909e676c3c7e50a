"""The adoption of an InferenceSession that the application made, and the file that it was made from."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from instrument import ONLY_SCANS, SCANS, EventType, Publisher, call_after_fork, raise_if_interruption
from runtime.config.settings import Config
from runtime.engines.answers import tolerance_of
from runtime.engines.base import Adoption, BackendDescription, ModelDescription, describe_graph, file_key
from runtime.engines.onnxruntime.clock import why_no_clock
from runtime.engines.onnxruntime.interception import Interceptor, set_class
from runtime.engines.onnxruntime.opener import CPU_PROVIDER, NAME, Opener, refuse_given_weights, settings_of
from runtime.engines.onnxruntime.plans import TappedPlan
from runtime.engines.onnxruntime.recorder import PARALLEL_IS_UNHEARD, TENSORS, KernelTimer, SessionRecorder
from runtime.engines.onnxruntime.steps import TapeReader
from runtime.engines.twins import Twin
from runtime.errors import ModelError, PlanError
from runtime.model.graph import OnnxModel
from runtime.model.loading import ModelFile, read_onnx_model
from runtime.plans import Plan

KERNELS_NOTE = "Its operator events are onnxruntime's kernels, so it has no delegate kernel events."
_UNTIMED = "Operators are not timed: %s."
_UNSCANNED = "Each run's outputs are checked for NaN, and its other tensors only as fast as a twin can: %s."
_UNMAPPED = "Kernels are not mapped to operators, and there are no tensors: %s."


class SessionAdoption(Adoption):
    """The model is hashed when the first observer attaches, and parsed when its nodes are first needed."""

    _recorder: SessionRecorder

    def __init__(self, session: Any) -> None:
        self._session = weakref.ref(session)
        self._own_class = self._tapped_class = type(session)
        self._own_source: ModelSource | None = ModelSource(session)
        options = session.get_session_options()
        self._is_parallel = options.execution_mode.name != "ORT_SEQUENTIAL"
        self.properties = {
            "backends": NAME,
            "threads": str(options.intra_op_num_threads),
            NAME: sys.modules["onnxruntime"].__version__,
            "providers": ";".join(session.get_providers()),
        }
        if key := self._own_source.key:
            level = int(options.graph_optimization_level)
            self.model_key = key, level, self._is_parallel, options.inter_op_num_threads
        if options.intra_op_num_threads != 1 or self._is_parallel:
            call_after_fork(self._never_free)

    @property
    def _source(self) -> ModelSource:
        """The first instance of a model finds everything out for all."""
        if self._own_source:
            reader = self.shared.setdefault("source", self._own_source).reader
            reader.warnings = self.shared.setdefault("warnings", reader.warnings)  # they outlast the source
            self._own_source = None
        source: ModelSource = self.shared["source"]
        return source

    def identify(self) -> tuple[str, str]:
        return self._source.name, self._source.hash

    def path(self) -> str:
        return str(self._source.path or "")

    def describe(self) -> ModelDescription:
        source = self._source
        model = source.model()
        description = describe_graph(model, {}, NAME) if model else ModelDescription(source.name, source.hash)
        reasons = {
            _UNTIMED: PARALLEL_IS_UNHEARD if self._is_parallel else why_no_clock(),
            _UNMAPPED: source.obstacle,
        }
        notes = [note % reason for note, reason in reasons.items() if reason]
        backends = [BackendDescription(NAME, self.properties)]
        return replace(description, backends=backends, notes=(KERNELS_NOTE, *notes) if model else notes)

    def install(self, publisher: Publisher) -> None:
        session: Any = self._session()
        if publisher.model:
            self._source.reader.warnings.prefix = f"{publisher.model.name}: "
        self._recorder = SessionRecorder(session, self._source.reader.warnings)
        interceptor = Interceptor(session, publisher, self._recorder)
        self._tapped_class = interceptor.tapped_class(session, self._follow)
        set_class(session, self._tapped_class)

    def ready_for(self, wants: int, wants_live: int) -> None:
        recorder, wants_operators = self._recorder, bool(wants & EventType.OPERATOR_INVOKE_EVENT)
        self._source.read(keeps_content=wants_operators or bool(wants & TENSORS))
        if (session := self._session()) is None:
            return
        if (wants_operators or wants & SCANS) and not recorder.timer:
            try:
                if self._is_parallel:
                    raise PlanError(PARALLEL_IS_UNHEARD)
                recorder.timer = KernelTimer(session, self._source.reader)
            except PlanError as error:
                self._source.reader.warnings.say_once(_UNTIMED if wants_operators else _UNSCANNED, error)
        if wants & TENSORS:
            if not recorder.twin and (model := self._source.model()):
                is_on_cpu = session.get_providers()[0] in (CPU_PROVIDER, "AzureExecutionProvider")
                recorder.tolerance = tolerance_of(model, is_on_cpu=is_on_cpu)
                recorder.twin = self.twin = Twin(self.publisher, self._build_twin)  # it has no plan yet
            if not (wants & ONLY_SCANS and recorder.timer and recorder.timer.is_on_host):
                self.ready_twin(self._build_twin)

    def remove(self) -> None:
        self._recorder.is_off = True  # for the bound methods that the application has kept
        if type(session := self._session()) is self._tapped_class:
            set_class(session, self._own_class)

    def _follow(self, session: Any) -> None:
        """The old kernels are gone, and new ones may have their addresses."""
        self._recorder.settings = settings_of(session)
        if earlier := self._recorder.timer:
            self._recorder.timer = None
            with suppress(PlanError):
                self._recorder.timer = KernelTimer(session, self._source.reader)
                self._recorder.timer.take_over(earlier)

    def _never_free(self) -> None:
        """Freeing a session joins its threads. A forked child does not have them, and would hang or crash."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(self._session(), "_sess", None)))

    def _build_twin(self) -> Plan:
        if (model := self._source.model()) is None:
            raise PlanError(self._source.obstacle)
        if (session := self._session()) is not None:
            refuse_given_weights(session, model)
        # One thread takes least from the application, and still works after a fork.
        return TappedPlan(Opener(Config(threads=1)), model)


class ModelSource:
    """The file or the bytes from which a session was made. Making one only notes where they are.

    It has no lock, for a fork's sake. Two threads may do the same work, and come to the same result.
    """

    def __init__(self, session: Any) -> None:
        path = getattr(session, "_model_path", None)
        self.path = Path(os.fsdecode(path)).absolute() if path else None
        self._content: bytes | None = getattr(session, "_model_bytes", None)
        self._stamp = file_key(self.path) if self.path else None
        self._output_names = [output.name for output in session.get_outputs()]
        self._model: OnnxModel | None = None
        self.name, self.hash = self.path.stem if self.path else "model", ""
        self.obstacle = ""
        """Why there is no model, once that has been found."""
        self.key: Hashable | None = None
        """Equal for the sessions that were made from the same model."""
        if self._stamp:
            self.key = self.path, self._stamp
        elif self._content:
            self.key = len(self._content), hash(self._content)  # bytes remember their hash
        self.reader = TapeReader(self.name, self._model_for_mapping)

    def read(self, *, keeps_content: bool) -> bytes | None:
        """Hash the model, the first time. Content that is kept can be parsed whatever becomes of its file."""
        if self._model or self.obstacle or (self.hash and not keeps_content):
            return None
        content = self._content or self._read_file()
        if content and not self.hash:
            self.hash = hashlib.sha256(content).hexdigest()
        if keeps_content:
            self._content = content
        return content

    def model(self) -> OnnxModel | None:
        """Parse the model, the first time. If that cannot be done, return None and set `obstacle`."""
        if content := self.read(keeps_content=True):
            try:
                self._model = self._parsed(content)
            except (ModelError, OSError) as error:
                raise_if_interruption(error)
                self.obstacle = str(error)
            self._content = None
        return self._model

    def _model_for_mapping(self) -> OnnxModel | None:
        if (model := self.model()) is None:
            self.reader.warnings.say_once(_UNMAPPED, self.obstacle)
        return model

    def _parsed(self, content: bytes) -> OnnxModel:
        model = read_onnx_model(ModelFile(self.name, content, self.path))
        if model is None:
            raise ModelError("the model is not in the .onnx format")
        graph = model.subgraphs[0]
        if [graph.tensors[index].name for index in graph.outputs] != self._output_names:
            raise ModelError(f"{self.path or 'the file'} is not the model that the session runs")
        model.file.release(keeps_copy=False)
        return model

    def _read_file(self) -> bytes | None:
        if self.path is None:
            self.obstacle = "the session has kept neither the model's path nor its bytes"
            return None
        try:
            content = self.path.read_bytes() if self._stamp and self.path.is_file() else None
            if content and file_key(self.path) == self._stamp:
                return content
        except OSError as error:
            raise_if_interruption(error)
        self.obstacle = f"{self.path} has changed or gone since the session was made"
        return None
