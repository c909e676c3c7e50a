"""Opens onnxruntime sessions with the options and providers that a Config asks for."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from instrument import UsageError
from runtime.config.keys import AUTO_THREADS, ONNXRUNTIME, as_text, parse_flag, suggestion
from runtime.config.settings import DEFAULT, Config
from runtime.engines.base import library_path
from runtime.engines.inspection import Facts, physical_cores, processor_facts
from runtime.engines.onnxruntime.clock import TEST_MODEL
from runtime.errors import ModelError, PlanError, engine_message
from runtime.libraries import require_onnxruntime
from runtime.model.graph import OnnxFile, OnnxModel
from runtime.model.onnx_reader import without_links
from runtime.model.ort_reader import is_ort

NAME = ONNXRUNTIME
CPU_PROVIDER = "CPUExecutionProvider"
WEIGHTS_FILE = "optimised-weights.bin"
ORT_HAS_NO_TWIN = "the graph of a .ort file cannot be changed; open the .onnx file that it was made from"

_UNKNOWN_OPERATOR = "is not a registered function/op"
_LOG_ONLY_FATAL = 4
_WORDS = {
    "graph_optimization_level": {
        "none": "ORT_DISABLE_ALL",
        "basic": "ORT_ENABLE_BASIC",
        "extended": "ORT_ENABLE_EXTENDED",
        "layout": "ORT_ENABLE_LAYOUT",
        "all": "ORT_ENABLE_ALL",
    },
    "execution_mode": {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"},
}
# A twin must not write the files that the user asked of the serving session.
_TWIN_ENTRIES = {"session.save_model_format": "ONNX", "ep.context_enable": "0"}


def settings_of(session: Any) -> Facts:
    """Return the settings with which an InferenceSession runs."""
    options, is_spinning = session.get_session_options(), True
    with suppress(RuntimeError):  # it has no such entry
        is_spinning = options.get_session_config_entry("session.intra_op.allow_spinning") != "0"
    levels = {name: word for word, name in _WORDS["graph_optimization_level"].items()}
    return {
        "engine": NAME,
        "threads": options.intra_op_num_threads or physical_cores(),
        "threads_by_default": not options.intra_op_num_threads,
        "inter_threads": options.inter_op_num_threads or physical_cores(),
        "spinning": is_spinning,
        "optimization": levels.get(options.graph_optimization_level.name),
        "parallel": options.execution_mode.name != "ORT_SEQUENTIAL",
        "providers": list(session.get_providers()),
        "is_batch_free": all(spec.shape and type(spec.shape[0]) is not int for spec in session.get_inputs()),
        "overridable_weights": len(session.get_overridable_initializers()),
        **processor_facts(),
    }


def refuse_given_weights(session: Any, model: OnnxModel) -> None:
    """Raise PlanError if the options of an InferenceSession replace any of the weights in its file.

    They cannot be listed, nor used again, since the application may have freed them. But a copy of the
    options refuses to take a name twice.
    """
    from onnxruntime import OrtValue

    options, given = session._sess.session_options, getattr(session, "_sess_options_initial", None)
    if given and not given.enable_profiling:  # a copy's profile might get the name of the session's
        with suppress(ModelError):
            options = _copy_of(given)  # the session has dropped its external initializers
    dummy, folder = np.zeros(1, np.uint8), model.file.folder or Path()
    value = OrtValue.ortvalue_from_numpy(dummy)
    try:
        for name in sorted(model.constant_names):
            options.add_initializer(name, value)
            options.add_external_initializers([name], [value])
        for name in (data.path.relative_to(folder).as_posix() for data in model.file.data_files):
            options.add_external_initializers_from_files_in_memory([name], [dummy], [dummy.size])
    except (AttributeError, RuntimeError) as error:  # an older onnxruntime lacks the last way
        if "already" in str(error):
            problem = f"the session's options replace {name!r} of its file"
            raise PlanError(f"{problem}; save those weights in a file and load that") from None


class Opener:
    """The serving session and its twins get the same options, but for those that write files.

    A user's own SessionOptions is never changed: what optap must add goes on a copy.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._library = onnxruntime = require_onnxruntime()
        names = [provider if isinstance(provider, str) else provider[0] for provider in config.providers]
        available = onnxruntime.get_available_providers()
        if missing := [name for name in names if name not in available]:
            raise ModelError(f"this onnxruntime has no {missing[0]}; choose from {', '.join(available)}")
        self._given = given = None if isinstance(config.onnx_options, Mapping) else config.onnx_options
        """The user's own SessionOptions, if there is one."""
        self._snapshot = given and _copy_of(given)
        self._sets_threads = given is None or config.origin("threads") != DEFAULT
        self._serves_as_given = not (self._sets_threads or config.custom_op_libraries)
        """Whether there is nothing to add to those, so that the serving session can have them as they are."""
        options = self._serving_options()  # a bad setting is refused before the model is loaded
        self._has_own_providers = (
            config.origin("providers") == DEFAULT and getattr(given, "has_providers", bool)()
        )
        if self._has_own_providers and not self._serves_as_given:
            raise UsageError(
                "a SessionOptions with providers of its own cannot be added to; "
                "set the threads and the custom-operator libraries on it, and not in Config"
            )
        self.is_on_cpu = names == [CPU_PROVIDER] and not self._has_own_providers
        self.is_parallel: bool = options.execution_mode != onnxruntime.ExecutionMode.ORT_SEQUENTIAL
        self._threads = options.intra_op_num_threads or AUTO_THREADS
        self.has_threads = self._threads != 1 or self.is_parallel
        self.has_hidden_kernels = bool(given or config.custom_op_libraries)
        """Whether two sessions with the same graph may still differ, so that a twin must never answer."""

    def properties(self) -> Mapping[str, str]:
        config = self.config
        settings = {
            name: as_text(getattr(config, name))
            for name in ("providers", "onnx_options", "custom_op_libraries")
        }
        return {
            NAME: self._library.__version__,
            "threads": str(self._threads),
            **{name: text for name, text in settings.items() if text},
        }

    def open_serving(self, file: OnnxFile) -> Any:
        """Return the InferenceSession that answers requests."""
        if not self._serves_as_given:
            options = self._serving_options()
            return self._session(_content_for(options, file), options)
        # Nothing may be added to the user's options, so only the model's path can lead to its external data.
        source: bytes | str = file.read()
        if file.folder and file.path:
            _require_unchanged(file)
            if not file.path.is_file() or file.path.read_bytes() != source:
                raise ModelError(f"{file.path} has changed or gone since the model was opened; open it again")
            source = str(file.path)
        return self._session(source, self._given)

    def open(self, file: OnnxFile, *, addition: bytes = b"", save_optimised_as: Path | None = None) -> Any:
        """Return a twin of the serving session. `addition` is a ModelProto to merge into the file's."""
        options = self._twin_options()
        if save_optimised_as:
            options.optimized_model_filepath = str(save_optimised_as)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", WEIGHTS_FILE
            )
        if is_ort(content := _content_for(options, file)):
            raise PlanError(ORT_HAS_NO_TWIN)
        # Protobuf merges messages that follow one another, so the weights need not be parsed.
        return self._session(content + addition, options)

    def open_kernel(self, path: Path) -> Any:
        """An InferenceSession for one node of an optimised graph."""
        options = self._twin_options()
        options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_mode = self._library.ExecutionMode.ORT_SEQUENTIAL
        # With an arena each, no kernel could reuse the memory that the one before left in the cache.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = 1  # sessions cannot share a pool, so each kernel would get its own
        return self._session(str(path), options)

    def _serving_options(self) -> Any:
        """Return new options with everything that the Config asks for."""
        config = self.config
        if self._snapshot:
            options = _copy_of(self._snapshot)
        else:
            options = self._library.SessionOptions()
            options.log_severity_level = _LOG_ONLY_FATAL  # errors reach the caller as exceptions
        if self._sets_threads:
            options.intra_op_num_threads = 0 if config.threads == AUTO_THREADS else config.threads
        for key, value in config.onnx_options.items() if self._given is None else ():
            _apply(options, key, value)
        for path in config.custom_op_libraries:
            try:
                options.register_custom_ops_library(library_path(path))
            except Exception as error:  # onnxruntime's errors derive straight from Exception
                reason = engine_message(error)
                raise ModelError(f"cannot load the custom-operator library {path}: {reason}") from error
        return options

    def _twin_options(self) -> Any:
        """Return the same, but for the settings that make a session write files and logs."""
        options = self._serving_options()
        options.optimized_model_filepath, options.enable_profiling = "", False
        options.log_severity_level = _LOG_ONLY_FATAL
        for key, value in _TWIN_ENTRIES.items():
            with suppress(RuntimeError):  # it has no such entry
                if options.get_session_config_entry(key) != value:
                    options.add_session_config_entry(key, value)
        return options

    def _session(self, source: bytes | str, options: Any) -> Any:
        providers = None if self._has_own_providers else list(self.config.providers)
        try:
            # With the fallback, a provider that refuses its options would quietly give way to the CPU.
            session = self._library.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:  # onnxruntime's errors derive straight from Exception
            advice = "; name its library in Config(custom_op_libraries=...), or with --custom-ops"
            message = engine_message(error)
            raise ModelError(message + advice * (_UNKNOWN_OPERATOR in message)) from error
        session.disable_fallback()
        session._model_bytes = None  # a copy of the weights, which only the fallback needs
        return session


def _content_for(options: Any, file: OnnxFile) -> bytes:
    """Return the model's bytes, and tell `options` where its external data lies."""
    _require_unchanged(file)
    content, folder = without_links(file)
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return content


def _require_unchanged(file: OnnxFile) -> None:
    if changed := [data.path.name for data in file.data_files if not data.is_unchanged()]:
        raise ModelError(f"{changed[0]} has changed since the model was opened; open it again")


def _copy_of(options: Any) -> Any:
    """onnxruntime copies options only into a session, so we make one of a model that is never prepared.

    The copy lacks the custom operators and the providers that were registered on the original.
    """
    from onnxruntime.capi import _pybind_state as native

    try:
        session = native.InferenceSession(options, TEST_MODEL, False, False)
    except Exception as error:
        raise ModelError(f"onnxruntime refuses onnx_options: {engine_message(error)}") from error
    copy = session.session_options
    if options.enable_profiling and (profile := session.end_profiling()):
        Path(profile).unlink(missing_ok=True)
    return copy


def _apply(options: Any, key: str, value: Any) -> None:
    """A key with a dot is a config entry, and any other an attribute, whose value may be given as text."""
    if "." in key:
        options.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
        return
    names = [name for name, member in vars(type(options)).items() if isinstance(member, property)]
    if key not in names:
        raise UsageError(f"onnxruntime has no session option {key}; {suggestion(key, names)}")
    setting = _converted(key, value, getattr(options, key))
    try:
        setattr(options, key, setting)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"the session option {key} cannot be {value!r}") from error


def _converted(key: str, value: Any, present: Any) -> Any:
    kind = type(present)
    if kind is bool:
        return parse_flag(key, value)
    if kind is str:
        return str(value)
    if not isinstance(value, str):
        return value
    if kind is int:
        return int(value) if value.removeprefix("-").isdecimal() else value
    words = _WORDS.get(key) or {name.lower(): name for name in kind.__members__}
    if (member := kind.__members__.get(words.get(value.lower(), value.upper()))) is None:
        raise UsageError(f"the session option {key} cannot be {value!r}; {suggestion(value.lower(), words)}")
    return member
