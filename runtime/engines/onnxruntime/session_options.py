"""Makes the SessionOptions of each session that optap opens, from a Config."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from instrument import UsageError
from runtime.config.keys import AUTO_THREADS, parse_flag, suggestion
from runtime.config.settings import DEFAULT, Config
from runtime.engine_messages import engine_message
from runtime.errors import ModelError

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


class OptionsMaker:
    """A user's own SessionOptions is never changed: what optap must add goes on a copy."""

    def __init__(self, library: Any, config: Config) -> None:
        self._library, self._config = library, config
        is_mapping = isinstance(config.onnx_options, Mapping)
        self._settings: Mapping[str, Any] = config.onnx_options if is_mapping else {}
        self.given: Any = None if is_mapping else config.onnx_options
        """The user's own SessionOptions, if there is one."""
        self._sets_threads = self.given is None or config.origin("threads") != DEFAULT
        self.serves_as_given = not (self._sets_threads or config.custom_op_libraries)
        """Whether there is nothing to add to `given`, so that the serving session can have it as it is."""
        self._snapshot = self.given and self._copy_of(self.given)
        options = self.for_serving()  # a bad setting is refused before the model is loaded
        self.profiles_every_run: bool = options.enable_profiling
        self.threads: int = options.intra_op_num_threads
        """Zero leaves the number to onnxruntime."""
        self.has_threads = self.threads != 1 or options.execution_mode != library.ExecutionMode.ORT_SEQUENTIAL

    def for_serving(self) -> Any:
        """Return new options with everything that the Config asks for."""
        config = self._config
        if self._snapshot:
            options = self._copy_of(self._snapshot)
        else:
            options = self._library.SessionOptions()
            options.log_severity_level = _LOG_ONLY_FATAL  # errors reach the caller as exceptions
        if self._sets_threads:
            options.intra_op_num_threads = 0 if config.threads == AUTO_THREADS else config.threads
        for key, value in self._settings.items():
            _apply(options, key, value)
        for path in config.custom_op_libraries:
            try:
                options.register_custom_ops_library(
                    str(Path(path).absolute()) if Path(path).exists() else path
                )
            except Exception as error:  # onnxruntime's errors derive straight from Exception
                reason = engine_message(error)
                raise ModelError(f"cannot load the custom-operator library {path}: {reason}") from error
        return options

    def for_twin(self) -> Any:
        """Return the same, but for the settings that make a session write files and logs."""
        options = self.for_serving()
        options.optimized_model_filepath, options.enable_profiling = "", False
        options.log_severity_level = _LOG_ONLY_FATAL
        for key, value in _TWIN_ENTRIES.items():
            with suppress(RuntimeError):  # it has no such entry
                if options.get_session_config_entry(key) != value:
                    options.add_session_config_entry(key, value)
        return options

    def _copy_of(self, options: Any) -> Any:
        """onnxruntime copies options only into a session, so we make one of a model that is never prepared.

        The copy lacks the custom operators and the providers that were registered on the original.
        """
        from onnx import parser

        model = parser.parse_model(
            '<ir_version: 7, opset_import: ["" : 13]> g (float x) => (float y) { y = Identity(x) }'
        )
        try:
            session = self._library.capi._pybind_state.InferenceSession(
                options, model.SerializeToString(), False, False
            )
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
