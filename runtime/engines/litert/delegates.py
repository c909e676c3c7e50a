"""Serves a model through the user's delegates, whose work optap cannot see into."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from instrument import Probe, UsageError, call_after_fork
from runtime.config.keys import as_text
from runtime.engines.base import Setup, library_path
from runtime.engines.litert.clock import why_no_clock
from runtime.engines.litert.interpreter import LiteRtModel
from runtime.engines.litert.layout import DELEGATE_TAG, Mapper
from runtime.engines.litert.recorder import TimedPlan
from runtime.engines.litert.twins import TappedPlan
from runtime.errors import ModelError, PlanError
from runtime.model.graph import Model
from runtime.model.state import why_state_is_fixed
from runtime.plans import TAPPED, Plan, WholeModelPlan, WrapperPlan
from runtime.stepwise.planning import OperatorKey

_STEPPING_SETTINGS = (
    "op_backend_all",
    "op_backend_types",
    "op_backend_map",
    "use_scheduler",
    "disable_compile",
)


def _is_loaded(delegate: Any) -> bool:
    """Whether this entry of `Config.delegates` is the user's own object, and not a path with options."""
    return not isinstance(delegate, tuple)


def _name_of(delegate: Any) -> str:
    """A delegate goes by its library's name, as `edgetpu` for libedgetpu.so.1."""
    path = getattr(getattr(delegate, "_library", None), "_name", "") if _is_loaded(delegate) else delegate[0]
    return Path(path).name.partition(".")[0].removeprefix("lib") or "delegate"


def _load_delegate(delegate: Any) -> Any:
    """Return a new delegate for a path, and the user's own as it is."""
    if _is_loaded(delegate):
        return delegate
    from ai_edge_litert.interpreter import Delegate

    class Quiet(Delegate):  # type: ignore[misc]
        """LiteRT's finaliser raises, or destroys a null pointer, if the delegate failed to load."""

        def __del__(self) -> None:
            if getattr(self, "_delegate_ptr", None):
                super().__del__()

    path, options = delegate
    try:
        return Quiet(library_path(path), options)
    except (OSError, AttributeError, ValueError) as error:
        reason = str(error) or "it refuses to start; check its options and its device"
        raise ModelError(f"cannot load the delegate {path}: {reason}") from error


class DelegatedPlans:
    """One interpreter runs the whole model: the delegates in order, then XNNPACK, then builtin kernels."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self._model, self._config = model, (config := setup.config)
        clashes = [name for name in _STEPPING_SETTINGS if getattr(config, name)]
        clashes += ["executor"] * (config.executor != "linear")
        if clashes:
            raise UsageError(f"delegates run the model in one interpreter, so leave {clashes[0]} unset")
        self.name = "+".join(map(_name_of, config.delegates))
        self.properties = {"delegates": as_text(config.delegates)}
        self.backend_names: dict[OperatorKey, str] = {}
        """What runs each operator. It is known once the serving plan is built, if that has a clock."""
        self._is_shared = any(map(_is_loaded, config.delegates))
        self.notes = [
            f"Operators cannot be timed under a delegate: {reason}."
            if (reason := why_no_clock())
            else f"Operators that {self.name} runs together are timed together, as one {DELEGATE_TAG} event."
        ]
        if self._is_shared:
            self.notes.append("A loaded delegate serves one interpreter, so tensors are computed without it.")

    def build(self, name: str) -> Plan:
        """Build the tapped plan, which never gives the answer, or for any other name the serving one."""
        if name == TAPPED:
            if reason := why_state_is_fixed(self._model):
                raise PlanError(reason)
            own = [delegate for delegate in self._config.delegates if not _is_loaded(delegate)]
            return TappedPlan(self._model, self._model, lambda tapped: self._load(tapped, own))
        whole = self._load(self._model, self._config.delegates)
        self.backend_names |= whole.backend_names()
        if not whole.clock:
            return WholeModelPlan(whole)
        return TimedPlan(whole, Mapper(whole.model, whole.interpreter.partition_owners))

    def for_all_threads(self, serving: Plan) -> Plan:
        """A loaded delegate cannot be had again for another instance, so its requests take turns."""
        return _OneAtATime(serving) if self._is_shared else serving

    def _load(self, model: Model, given: Sequence[Any]) -> LiteRtModel:
        config = self._config
        use_xnnpack = "xnnpack" in config.backends
        threads = config.litert_thread_count(config.xnnpack_threads if use_xnnpack else config.litert_threads)
        loaded = [(_name_of(delegate), _load_delegate(delegate)) for delegate in given]
        return LiteRtModel(model, threads=threads, use_xnnpack=use_xnnpack, delegates=loaded)


class _OneAtATime(WrapperPlan):
    is_thread_safe = True

    def __init__(self, plan: Plan) -> None:
        self.inner, self._turn = plan, threading.RLock()
        call_after_fork(self._after_fork)

    def run(self, request: Any, probe: Probe | None) -> Any:
        with self._turn:
            return self.inner.run(request, probe)

    def _after_fork(self) -> None:
        self._turn = threading.RLock()
