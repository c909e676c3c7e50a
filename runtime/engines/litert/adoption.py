"""The adoption of an application's Interpreter, of one of its signature runners, or of a CompiledModel."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any

from instrument import Publisher, UsageError, call_after_fork, raise_if_interruption
from runtime.engines.answers import tolerance_of
from runtime.engines.base import Adoption, ModelDescription, Warnings, describe_graph, file_key
from runtime.engines.litert.clock import Clock, clock_of
from runtime.engines.litert.interception import (
    StandIn,
    native_of,
    other_holders,
    rewire_runners,
    stand_in_for,
    unchecked,
)
from runtime.engines.litert.layout import Mapper
from runtime.engines.litert.model_source import Mapping, find_mapping
from runtime.engines.litert.recorder import TENSORS, TIMES, TapRecorder
from runtime.errors import ModelError, PlanError
from runtime.model.graph import Model
from runtime.model.loading import ModelFile, read_litert_model
from runtime.model.state import is_stateful
from runtime.plans import Plan

_LITERT = "ai_edge_litert.interpreter"
_INTERPRETER_MODULES = _LITERT, "tensorflow.lite.python.interpreter", "tflite_runtime.interpreter"
_STATEFUL = "it keeps state between runs, which a twin would lack; use a Session"
_OPAQUE = "a CompiledModel hides its graph; use an Interpreter"

MakePlan = Callable[[Model], Plan]


def adopt(target: Any, plan_for_twin: MakePlan) -> Adoption | None:
    """Return the adoption of one of LiteRT's objects, or None for any other object."""
    for module in filter(None, map(sys.modules.get, _INTERPRETER_MODULES)):
        if isinstance(target, (getattr(module, "Interpreter", ()), getattr(module, "SignatureRunner", ()))):
            return InterpreterAdoption(target, module, plan_for_twin)
    if isinstance(target, getattr(sys.modules.get("ai_edge_litert.compiled_model"), "CompiledModel", ())):
        if vars(target).get("_model") is None:
            raise UsageError("cannot tap a CompiledModel that is closed; tap it before its close()")
        return WholeRunAdoption(target, "_model", _OPAQUE)
    return None


class WholeRunAdoption(Adoption):
    """Puts a stand-in for the native object that the target keeps under `attribute`, and knows no model."""

    is_key_exact = False

    def __init__(self, target: object, attribute: str, why_opaque: str) -> None:
        self._target, self._attribute = weakref.ref(target), attribute
        self._why_untimed = self._why_no_tensors = why_opaque
        self._clock: Clock | None = None
        self._native: Callable[[], Any] = weakref.ref(native_of(getattr(target, attribute)))
        self._recorder = TapRecorder(self._native, is_interpreter=not why_opaque)

    @cached_property
    def model_key(self) -> Hashable | None:  # type: ignore[override]
        """A CompiledModel tells only its signatures."""
        try:
            return repr(self._native().GetSignatureList())
        except (AttributeError, RuntimeError):
            return None

    def identify(self) -> tuple[str, str]:
        return "model", ""

    def describe(self) -> ModelDescription:
        return ModelDescription(*self.identify(), notes=self._notes())

    def install(self, publisher: Publisher) -> None:
        target = self._target()
        stand_in = stand_in_for(
            getattr(target, self._attribute), publisher, self._recorder, self._clock, self
        )
        self._stand_in: Callable[[], StandIn | None] = weakref.ref(stand_in)
        setattr(target, self._attribute, stand_in)

    def ready_for(self, wants: int, wants_live: int) -> None:
        if wants & TENSORS and self._why_no_tensors:
            problem = (
                f"the tensors of {self.identify()[0]} cannot be read through a tap: {self._why_no_tensors}"
            )
            self._recorder.no_tensors = problem
            if not wants & TIMES:
                raise PlanError(problem)
        if wants & TIMES and self._why_untimed:
            problem = (
                f"the operators of {self.identify()[0]} are not timed, only whole runs: {self._why_untimed}"
            )
            if not wants & ~TIMES:
                raise PlanError(problem)
            self.shared.setdefault("warnings", Warnings()).say_once(problem)

    def remove(self) -> None:
        if stand_in := self._stand_in():
            inner, target = stand_in.retire(), self._target()
            if getattr(target, self._attribute, None) is stand_in:
                setattr(target, self._attribute, inner)

    def _notes(self) -> list[str]:
        notes = {
            "Its operators are not timed": self._why_untimed,
            "Its tensors cannot be read": self._why_no_tensors,
        }
        return [f"{what}: {why}." for what, why in notes.items() if why]


class InterpreterAdoption(WholeRunAdoption):
    """A run is one `Invoke` of the native interpreter.

    The model is hashed once, and parsed once somebody needs it, however many interpreters are made from it.
    """

    is_key_exact = True

    def __init__(self, target: Any, module: Any, plan_for_twin: MakePlan) -> None:
        self._is_runner = not isinstance(target, module.Interpreter)
        interpreter = target._interpreter if self._is_runner else target
        self._module, self._plan_for_twin = module, plan_for_twin
        self._interpreter = weakref.ref(interpreter)
        self._is_removed = False
        self._new_lock()
        call_after_fork(self._new_lock)
        with unchecked(interpreter):
            super().__init__(target, "_interpreter_wrapper" if self._is_runner else "_interpreter", "")
            self._fit_clock(interpreter)

    @cached_property
    def model_key(self) -> Hashable | None:  # type: ignore[override]
        interpreter: Any = self._interpreter()
        positional, named = self.arguments
        source: Hashable | None
        if content := getattr(interpreter, "_model_content", None):
            source = len(content), hash(bytes(content))
        elif path := positional[0] if positional else named.get("model_path"):
            source = file_key(os.fsdecode(path))
        else:
            mapping = self._mapping
            source = file_key(str(mapping.path)) if mapping and not mapping.is_deleted else None
        settings = [
            item for item in (*enumerate(positional), *named.items()) if isinstance(item[1], int | Enum)
        ]
        delegates = [getattr(getattr(each, "_library", None), "_name", "") for each in interpreter._delegates]
        entry = getattr(self._target(), "_subgraph_index", None)
        return source and (source, entry, *settings, *delegates)

    def identify(self) -> tuple[str, str]:
        if "identity" not in self.shared:
            if content := getattr(self._interpreter(), "_model_content", None):
                self.shared["identity"] = "model", hashlib.sha256(content).hexdigest()
            elif mapping := self._mapping:
                self.shared["identity"] = mapping.path.stem, mapping.digest()
        return self.shared.get("identity") or super().identify()

    def path(self) -> str:
        has_bytes = getattr(self._interpreter(), "_model_content", None)
        return "" if has_bytes or not self._mapping else str(self._mapping.path)

    def describe(self) -> ModelDescription:
        if mapper := self._parsed():
            return replace(describe_graph(mapper.model, {}, ""), notes=self._notes())
        return super().describe()

    def install(self, publisher: Publisher) -> None:
        interpreter: Any = self._interpreter()
        positional, named = self.arguments
        if resolvers := [each for each in (*positional, *named.values()) if isinstance(each, Enum)]:
            self._recorder.settings["resolver"] = resolvers[0].name
            self._recorder.settings["has_own_delegates"] = bool(interpreter._delegates)
        with unchecked(interpreter):
            has_runners = not self._is_runner and other_holders(interpreter)
            super().install(publisher)
            if has_runners:
                rewire_runners(
                    self._module.SignatureRunner, interpreter._interpreter._inner, self._stand_in()
                )

    def ready_for(self, wants: int, wants_live: int) -> None:
        with self._lock:
            needs_clock = wants & TIMES and self._clock and self._recorder.tape is None
            mapper = self._parsed() if needs_clock or wants & TENSORS else None
            if needs_clock and mapper and self._clock and (interpreter := self._interpreter()):
                assert isinstance(mapper.model.content, bytes)
                with unchecked(interpreter):
                    wrapper = weakref.proxy(self._native())
                self._recorder.use_clock(self._clock, mapper, mapper.model.content, wrapper)
            if wants & TENSORS and mapper and not self._why_no_tensors:
                self._ready_twin(mapper.model)
            super().ready_for(wants, wants_live)

    def remove(self) -> None:
        if not self._is_runner and (interpreter := self._interpreter()):
            with unchecked(interpreter):
                super().remove()
                self._restore_runners()
        else:
            super().remove()
        if self.twin:
            self.twin.drain()  # its plan may have to be built anew
        # A closed tap may be kept, and these hold the weights.
        self._is_removed, self._clock = True, None
        self._recorder = TapRecorder(self._native, is_interpreter=True)
        self.shared = {"identity": self.shared.get("identity")}

    @cached_property
    def _mapping(self) -> Mapping | None:
        if (interpreter := self._interpreter()) is None:
            return None
        with unchecked(interpreter):
            return find_mapping(self._native())

    def _restore_runners(self) -> None:
        if stand_in := self._stand_in():  # only runners and views can still hold it
            rewire_runners(self._module.SignatureRunner, stand_in, stand_in.retire())

    def _fit_clock(self, interpreter: Any) -> None:
        if self._module.__name__ != _LITERT:
            self._why_untimed = "only the Interpreter of ai_edge_litert can be timed in place"
        elif isinstance(found := clock_of(self._native(), has_delegates=bool(interpreter._delegates)), str):
            self._why_untimed = found
        else:
            self._clock = found
            self.properties = {"threads": str(found.threads)}

    def _ready_twin(self, model: Model) -> None:
        if is_stateful(model):
            self._why_no_tensors = _STATEFUL
            return
        try:
            tolerance = tolerance_of(model, is_on_cpu=not getattr(self._interpreter(), "_delegates", None))
            self._recorder.twin = self.ready_twin(self._build_twin), model, tolerance
        except PlanError as error:
            self._why_no_tensors = str(error)

    def _parsed(self) -> Mapper | None:
        """Return the model's mapper, or None after noting why the model cannot be read."""
        with self._lock:
            interpreter = self._interpreter()  # this keeps the file mapped
            if "parsed" not in self.shared and interpreter and not self._is_removed:
                try:
                    self.shared["parsed"] = Mapper(self._read(interpreter))
                except Exception as error:
                    raise_if_interruption(error)
                    self.shared["parsed"] = f"optap cannot read its model ({error})"
            found: Mapper | str | None = self.shared.get("parsed")
            if isinstance(found, str):
                self._why_untimed, self._why_no_tensors = self._why_untimed or found, found
                return None
            return found

    def _read(self, interpreter: Any) -> Model:
        name, hash = self.identify()
        if not (content := getattr(interpreter, "_model_content", None)):
            if not self._mapping:
                raise ModelError("its file cannot be found; make the Interpreter from model_content")
            content = self._mapping.read(hash)
        if not (model := read_litert_model(ModelFile(name, bytes(content)))):
            raise ModelError("it is not a .tflite file")
        return replace(model, hash=hash)

    def _notes(self) -> list[str]:
        if (mapper := self._parsed()) and is_stateful(mapper.model):
            self._why_no_tensors = _STATEFUL
        return super()._notes()

    def _build_twin(self) -> Plan:
        if not (mapper := self._parsed()):
            raise PlanError("the tap is closed")
        return self._plan_for_twin(mapper.model)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()
