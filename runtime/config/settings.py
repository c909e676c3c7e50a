"""A session's settings, onert's keys for them, and where each came from."""
# ruff: noqa: RUF009  (`_setting` only calls `field`)

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from instrument import UsageError
from runtime.config import keys
from runtime.config.keys import TYPE_KEY_PREFIX, Parser, WithOptions, one_of, parse_flag, parse_path

ARGUMENT, ENVIRONMENT, PACKAGE, DEFAULT = "argument", "environment", "package", "default"

_PREFIX = "OPTAP_"
_KEYS_OF_COMMANDS = "CONTROL_DIR", "RUN_"  # they share the prefix, and are no settings of a session
_KEYS_WITHOUT_EFFECT = ("ACL_LAYOUT", "NCNN_LAYOUT", "INTERNAL_OUTPUT_ALLOC")
_parse_planner = one_of("bump", "firstfit", wic="firstfit")
_ONNX, _LITERT = "ONNX models on onnxruntime", ".tflite and .circle models on LiteRT"


def _setting(default: Any, parse: Parser, *names: str, only_for: str = "", flag: str = "") -> Any:
    """Declare a field of Config. `names` are its keys, and `flag` is the commands' option for it."""
    about = {"parse": parse, "keys": names, "only_for": only_for, "flag": flag}
    if default == {}:
        return field(default_factory=dict, hash=False, metadata=about)
    return field(default=default, hash=not isinstance(default, tuple), metadata=about)  # it may hold mappings


@dataclass(frozen=True, kw_only=True)
class Config:
    """A session's settings. docs/sessions.md lists each field with its key and its effect."""

    threads: int | Literal["auto"] = _setting(1, keys.parse_threads_or_auto, "NUM_THREADS")
    """How many threads an engine may use for one run. "auto" is the engine's own default."""
    backends: tuple[str, ...] = _setting(keys.DEFAULT_BACKENDS, keys.parse_backends, "BACKENDS")
    """The backends that may run operators, in order of preference."""
    providers: tuple[str | WithOptions, ...] = _setting(
        keys.DEFAULT_PROVIDERS, keys.parse_providers, "ONNX_PROVIDERS", only_for=_ONNX, flag="--provider"
    )
    """onnxruntime's execution providers, in order of preference: names, or (name, options) pairs."""
    onnx_options: Any = _setting(
        {}, keys.parse_onnx_options, "ONNX_OPTIONS", only_for=_ONNX, flag="--onnx-option"
    )
    """An onnxruntime.SessionOptions, which is left unchanged, or a mapping of its attributes and entries."""
    custom_op_libraries: tuple[str, ...] = _setting(
        (), keys.parse_libraries, "ONNX_CUSTOM_OPS", only_for=_ONNX, flag="--custom-ops"
    )
    """Shared libraries with custom operators for onnxruntime."""
    delegates: tuple[Any, ...] = _setting(
        (), keys.parse_delegates, "DELEGATES", only_for=_LITERT, flag="--delegate"
    )
    """LiteRT delegates, in order: libraries' paths, (path, options) pairs, or loaded delegates."""
    executor: str = _setting("linear", one_of("linear", "dataflow", "parallel"), "EXECUTOR", only_for=_LITERT)
    timing: str = _setting("auto", one_of("auto", "stepwise"), "TIMING")
    """How operators are timed: "auto" uses the serving engine's clock if it can, "stepwise" never does."""
    xnnpack_threads: int | None = _setting(None, keys.parse_threads, "XNNPACK_THREADS", only_for=_LITERT)
    litert_threads: int | None = _setting(None, keys.parse_threads, "RUY_THREADS", only_for=_LITERT)
    op_backend_all: str | None = _setting(None, keys.parse_backend, "OP_BACKEND_ALLOPS", only_for=_LITERT)
    op_backend_types: Mapping[str, str] = _setting({}, keys.parse_type_pins, only_for=_LITERT)
    op_backend_map: Mapping[int, str] = _setting(
        {}, keys.parse_index_pins, "OP_BACKEND_MAP", only_for=_LITERT
    )
    use_scheduler: bool = _setting(False, parse_flag, "USE_SCHEDULER", only_for=_LITERT)
    disable_compile: bool = _setting(False, parse_flag, "DISABLE_COMPILE", only_for=_LITERT)
    memory_planner: str = _setting("firstfit", _parse_planner, "CPU_MEMORY_PLANNER", only_for=_LITERT)
    use_mmap: bool = _setting(False, parse_flag, "USE_MMAPED_DATA")
    fp16: bool = _setting(False, parse_flag, "FP16_ENABLE", only_for=_LITERT)
    workspace: Path | None = _setting(None, parse_path, "WORKSPACE_DIR")
    profiling_mode: bool = _setting(False, parse_flag, "PROFILING_MODE")
    tracing_mode: bool = _setting(False, parse_flag, "TRACING_MODE")
    trace_path: Path | None = _setting(None, parse_path, "TRACE_FILEPATH")
    minmax_dump: bool = _setting(False, parse_flag, "MINMAX_DUMP")
    minmax_path: Path | None = _setting(None, parse_path, "MINMAX_FILEPATH")
    graph_dot_dump: int = _setting(0, keys.whole_number(0, 2), "GRAPH_DOT_DUMP")
    log: bool = _setting(False, parse_flag, "ENABLE_LOG", "ONERT_LOG_ENABLE")
    _known: Mapping[str, tuple[str, Any]] = field(default_factory=dict, repr=False, compare=False)
    """Each field's origin and first value. Another value means that `dataclasses.replace` changed it."""

    def __new__(cls, **given: Any) -> Self:
        # A value that equals the default still outranks a package's, so we note which were given.
        config = super().__new__(cls)
        vars(config)["_given"] = () if "_known" in given else tuple(given)
        return config

    def __post_init__(self) -> None:
        known = {}
        for name in self.field_names():
            value = vars(self)[name] = _PARSERS[name](name, getattr(self, name))
            origin, first_value = self._known.get(name, (DEFAULT, value))
            is_argument = name in vars(self)["_given"] or value != first_value
            known[name] = ARGUMENT if is_argument else origin, value
        vars(self)["_known"] = known

    @classmethod
    def field_names(cls) -> list[str]:
        return list(_SETTINGS)

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None, **arguments: Any) -> Config:
        """Make a Config from the variables that start with OPTAP_. `arguments` take precedence over them."""
        variables = os.environ if environ is None else environ
        texts = {k[len(_PREFIX) :]: v for k, v in variables.items() if k.upper().startswith(_PREFIX)}
        texts = {k: v for k, v in texts.items() if not k.startswith(_KEYS_OF_COMMANDS)}
        return cls(**arguments).over(parse_keys(texts, prefix=_PREFIX), ENVIRONMENT)

    def litert_thread_count(self, for_backend: int | None = None) -> int:
        """Return a LiteRT backend's own setting, or else `threads`. LiteRT's default is one thread."""
        return for_backend or (1 if self.threads == keys.AUTO_THREADS else self.threads)

    def origin(self, name: str) -> str:
        """Return where a field's value came from: argument, environment, package or default."""
        return self._known[name][0]

    def over(self, values: Mapping[str, Any], origin: str) -> Config:
        """Return a copy in which `values`, from `origin`, fill the fields that nothing has set yet."""
        taken = {name: value for name, value in values.items() if self.origin(name) == DEFAULT}
        config = self._with(taken, origin)
        types = {**values.get("op_backend_types", {}), **config.op_backend_types}
        return config._with({"op_backend_types": types}, config.origin("op_backend_types"))

    def updated(self, values: Mapping[str, Any]) -> Config:
        """Return a copy in which `values` replace the present ones, as if they had been arguments."""
        if "op_backend_types" in values:
            values = {**values, "op_backend_types": {**self.op_backend_types, **values["op_backend_types"]}}
        return self._with(values, ARGUMENT)

    def refuse(self, names: Collection[str]) -> None:
        """Raise UsageError if an argument has set one of these fields, which are for another engine.

        The environment and a package also serve other models, so what they set only gives a warning.
        """
        default = Config()
        for name in sorted(names):
            # A provider is named only on purpose, whereas other defaults stand for "nothing".
            is_named = name == "providers" and self.origin(name) != DEFAULT
            if not is_named and getattr(self, name) == getattr(default, name):
                continue
            flag, models = _SETTINGS[name]["flag"], _SETTINGS[name]["only_for"]
            cause = f"the setting {f'{name} ({flag})' if flag else name} is only for {models}"
            if self.origin(name) == ARGUMENT:
                raise UsageError(f"{cause}, and this model is none; leave it out")
            warnings.warn(f"{cause}, so it has no effect here; the {self.origin(name)} sets it", stacklevel=3)

    def without(self, names: Collection[str]) -> Config:
        """Return a copy in which nothing has set these fields."""
        default = Config()
        return self._with({name: getattr(default, name) for name in names}, DEFAULT)

    def _with(self, values: Mapping[str, Any], origin: str) -> Config:
        parsed = {name: _PARSERS[name](name, value) for name, value in values.items()}
        known = {**self._known, **{name: (origin, value) for name, value in parsed.items()}}
        return replace(self, **parsed, _known=known)


_SETTINGS = {setting.name: setting.metadata for setting in fields(Config) if setting.metadata}
_PARSERS = {name: about["parse"] for name, about in _SETTINGS.items()}
KEYS = {key: name for name, about in _SETTINGS.items() for key in about["keys"]}
"""The field of Config that each of onert's keys sets."""
ONNXRUNTIME_FIELDS = frozenset(name for name, about in _SETTINGS.items() if about["only_for"] == _ONNX)
LITERT_FIELDS = frozenset(name for name, about in _SETTINGS.items() if about["only_for"] == _LITERT)


def parse_keys(
    texts: Mapping[str, Any], *, prefix: str = "", is_strict: bool = False, is_lenient: bool = False
) -> dict[str, Any]:
    """Turn onert's keys and their values into Config's fields. A key with an empty value is skipped.

    A misspelt key raises UsageError, or only warns if `is_lenient`. Any other unknown key gives a warning,
    or raises if `is_strict`.
    """
    values: dict[str, Any] = {}
    for raw_key, text in texts.items():
        key = raw_key.strip().upper()
        if isinstance(text, str) and not (text := text.strip().strip("\"'").strip()):
            continue
        if key in KEYS:
            values[KEYS[key]] = _PARSERS[KEYS[key]](prefix + key, text)
        elif key in _KEYS_WITHOUT_EFFECT:
            warnings.warn(f"{prefix}{key} has no effect in optap", stacklevel=3)
        elif key.startswith(TYPE_KEY_PREFIX):
            pin = keys.parse_type_pins(prefix + key, {key.removeprefix(TYPE_KEY_PREFIX): text})
            values.setdefault("op_backend_types", {}).update(pin)
        elif close := difflib.get_close_matches(key, [*KEYS, *_KEYS_WITHOUT_EFFECT], 1):
            advice = f"did you mean {prefix}{close[0]}?"
            if not is_lenient:
                raise UsageError(f"there is no key {prefix}{key}; {advice}")
            warnings.warn(f"there is no key {prefix}{key}, so it is ignored; {advice}", stacklevel=3)
        elif is_strict:
            raise UsageError(f"there is no key {prefix}{key}; choose from {', '.join(KEYS)}")
        else:
            warnings.warn(f"{prefix}{key} is not one of optap's keys, and is ignored", stacklevel=3)
    return values
