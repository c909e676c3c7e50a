"""A session's settings, and where each came from."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from instrument import UsageError
from runtime.config.keys import (
    AUTO_THREADS,
    DEFAULT_BACKENDS,
    DEFAULT_PROVIDERS,
    FLAG_OF_FIELD,
    ONNXRUNTIME_FIELDS,
    PARSERS,
    WithOptions,
    parse_keys,
)

ARGUMENT, ENVIRONMENT, PACKAGE, DEFAULT = "argument", "environment", "package", "default"

_PREFIX = "OPTAP_"
_KEYS_OF_COMMANDS = "CONTROL_DIR", "RUN_"  # they share the prefix, and are no settings of a session


@dataclass(frozen=True, kw_only=True)
class Config:
    """A session's settings. docs/sessions.md lists each field with its key and its effect."""

    threads: int | Literal["auto"] = 1
    """How many threads an engine may use for one run. "auto" is the engine's own default."""
    backends: tuple[str, ...] = DEFAULT_BACKENDS
    """The backends that may run operators, in order of preference."""
    providers: tuple[str | WithOptions, ...] = field(default=DEFAULT_PROVIDERS, hash=False)
    """onnxruntime's execution providers, in order of preference: names, or (name, options) pairs."""
    onnx_options: Any = field(default_factory=dict, hash=False)
    """An onnxruntime.SessionOptions, which is left unchanged, or a mapping of its attributes and entries."""
    custom_op_libraries: tuple[str, ...] = ()
    """Shared libraries with custom operators for onnxruntime."""
    delegates: tuple[Any, ...] = field(default=(), hash=False)
    """LiteRT delegates, in order: libraries' paths, (path, options) pairs, or loaded delegates."""
    executor: str = "linear"
    timing: str = "auto"
    """How operators are timed: "auto" uses the serving engine's clock if it can, "stepwise" never does."""
    xnnpack_threads: int | None = None
    litert_threads: int | None = None
    op_backend_all: str | None = None
    op_backend_types: Mapping[str, str] = field(default_factory=dict, hash=False)
    op_backend_map: Mapping[int, str] = field(default_factory=dict, hash=False)
    use_scheduler: bool = False
    disable_compile: bool = False
    memory_planner: str = "firstfit"
    use_mmap: bool = False
    fp16: bool = False
    workspace: Path | None = None
    profiling_mode: bool = False
    tracing_mode: bool = False
    trace_path: Path | None = None
    minmax_dump: bool = False
    minmax_path: Path | None = None
    graph_dot_dump: int = 0
    log: bool = False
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
            value = vars(self)[name] = PARSERS[name](name, getattr(self, name))
            origin, first_value = self._known.get(name, (DEFAULT, value))
            is_argument = name in vars(self)["_given"] or value != first_value
            known[name] = ARGUMENT if is_argument else origin, value
        vars(self)["_known"] = known

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in fields(cls) if not field.name.startswith("_")]

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None, **arguments: Any) -> Config:
        """Make a Config from the variables that start with OPTAP_. `arguments` take precedence over them."""
        variables = os.environ if environ is None else environ
        keys = {k[len(_PREFIX) :]: v for k, v in variables.items() if k.upper().startswith(_PREFIX)}
        keys = {k: v for k, v in keys.items() if not k.startswith(_KEYS_OF_COMMANDS)}
        return cls(**arguments).over(parse_keys(keys, prefix=_PREFIX), ENVIRONMENT)

    def litert_thread_count(self, for_backend: int | None = None) -> int:
        """Return a LiteRT backend's own setting, or else `threads`. LiteRT's default is one thread."""
        return for_backend or (1 if self.threads == AUTO_THREADS else self.threads)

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
            kinds = "ONNX models on onnxruntime", ".tflite and .circle models on LiteRT"
            setting = f"{name} ({FLAG_OF_FIELD[name]})" if name in FLAG_OF_FIELD else name
            cause = f"the setting {setting} is only for {kinds[name not in ONNXRUNTIME_FIELDS]}"
            if self.origin(name) == ARGUMENT:
                raise UsageError(f"{cause}, and this model is none; leave it out")
            warnings.warn(f"{cause}, so it has no effect here; the {self.origin(name)} sets it", stacklevel=3)

    def without(self, names: Collection[str]) -> Config:
        """Return a copy in which nothing has set these fields."""
        default = Config()
        return self._with({name: getattr(default, name) for name in names}, DEFAULT)

    def _with(self, values: Mapping[str, Any], origin: str) -> Config:
        parsed = {name: PARSERS[name](name, value) for name, value in values.items()}
        known = {**self._known, **{name: (origin, value) for name, value in parsed.items()}}
        return replace(self, **parsed, _known=known)
