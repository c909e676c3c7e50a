"""onert's configuration keys, and the values that they and Config's fields accept."""

from __future__ import annotations

import difflib
import operator
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from instrument import UsageError
from runtime.config.engine_options import (
    parse_delegates,
    parse_libraries,
    parse_onnx_options,
    parse_providers,
)
from runtime.config.operator_names import normalised_type

Parser = Callable[[str, Any], Any]
"""Takes a setting's name, which errors quote, and its text or value. Returns the checked value."""

ONNXRUNTIME = "onnxruntime"
"""An engine and not a backend, though `backends` may name it."""
DEFAULT_BACKENDS = ("xnnpack", "litert", "numpy", ONNXRUNTIME)
DEFAULT_PROVIDERS = ("CPUExecutionProvider",)
AUTO_THREADS: Final = "auto"
"""As `threads`, it leaves the number to the engine."""

KEYS = {
    "NUM_THREADS": "threads",
    "BACKENDS": "backends",
    "ONNX_PROVIDERS": "providers",
    "ONNX_OPTIONS": "onnx_options",
    "ONNX_CUSTOM_OPS": "custom_op_libraries",
    "DELEGATES": "delegates",
    "EXECUTOR": "executor",
    "TIMING": "timing",
    "XNNPACK_THREADS": "xnnpack_threads",
    "RUY_THREADS": "litert_threads",
    "OP_BACKEND_ALLOPS": "op_backend_all",
    "OP_BACKEND_MAP": "op_backend_map",
    "USE_SCHEDULER": "use_scheduler",
    "DISABLE_COMPILE": "disable_compile",
    "CPU_MEMORY_PLANNER": "memory_planner",
    "USE_MMAPED_DATA": "use_mmap",
    "FP16_ENABLE": "fp16",
    "WORKSPACE_DIR": "workspace",
    "PROFILING_MODE": "profiling_mode",
    "TRACING_MODE": "tracing_mode",
    "TRACE_FILEPATH": "trace_path",
    "MINMAX_DUMP": "minmax_dump",
    "MINMAX_FILEPATH": "minmax_path",
    "GRAPH_DOT_DUMP": "graph_dot_dump",
    "ENABLE_LOG": "log",
    "ONERT_LOG_ENABLE": "log",
}
TYPE_KEY_PREFIX = "OP_BACKEND_"

_KEYS_WITHOUT_EFFECT = ("ACL_LAYOUT", "NCNN_LAYOUT", "INTERNAL_OUTPUT_ALLOC")
_ONERT_BACKENDS = {"cpu": ("litert", "numpy"), "ruy": ("litert",)}
_ABSENT_BACKENDS = ("acl_cl", "acl_neon", "gpu_cl", "trix", "ggml", "bcq", "builtin", "train")
_FLAGS = dict.fromkeys(("1", "true", "on", "yes", "y"), True)
_FLAGS |= dict.fromkeys(("0", "false", "off", "no", "n"), False)
_MAX_THREADS = 1024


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
            values[KEYS[key]] = PARSERS[KEYS[key]](prefix + key, text)
        elif key in _KEYS_WITHOUT_EFFECT:
            warnings.warn(f"{prefix}{key} has no effect in optap", stacklevel=3)
        elif key.startswith(TYPE_KEY_PREFIX):
            pin = _type_pins(prefix + key, {key.removeprefix(TYPE_KEY_PREFIX): text})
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


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def _choice(choices: Mapping[str, Any]) -> Parser:
    def parse(name: str, value: Any) -> Any:
        word = str(value).strip().lower()
        if word not in choices:
            raise UsageError(f"{name} cannot be {value!r}; {suggestion(word, choices)}")
        return choices[word]

    return parse


def _whole_number(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = low - 1
    if not low <= number <= high:
        raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return number


def _threads(default: int | None) -> Parser:
    """-1 is onert's way to ask for the default."""
    return lambda name, value: (
        default if value is None or value == "-1" else _whole_number(name, value, 1, _MAX_THREADS)
    )


def _threads_or_auto(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == AUTO_THREADS:
        return AUTO_THREADS
    try:
        return _threads(1)(name, value)
    except UsageError as error:
        raise UsageError(f"{error}; {AUTO_THREADS} leaves the number to the engine") from None


def _our_backends(name: str, words: list[str]) -> tuple[str, ...]:
    backends: list[str] = []
    for word in filter(None, (word.strip().lower() for word in words)):
        if word in _ABSENT_BACKENDS:
            warnings.warn(f"{name}: optap has no {word} backend, so naming it has no effect", stacklevel=2)
        else:
            backends += _ONERT_BACKENDS.get(word, [word])
    return tuple(dict.fromkeys(backends))


def _words(name: str, value: Any, example: str) -> list[str]:
    if isinstance(value, str):
        return value.replace(",", ";").split(";")
    words = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(word, str) for word in words):
        raise UsageError(f"{name} takes names such as {example}, not {value!r}")
    return words


def _backends(name: str, value: Any) -> tuple[str, ...]:
    words = _words(name, value, DEFAULT_BACKENDS[0])
    if not words:
        raise UsageError(f"{name} must name at least one backend")
    return _our_backends(name, words) or DEFAULT_BACKENDS


def _backend(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise UsageError(f"{name} takes a backend's name, such as numpy, not {value!r}")
    return None if value is None else next(iter(_our_backends(name, [value])), None)


def _type_pins(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(type, str) for type in value):
        raise UsageError(f"{name} takes operator types and backends, as in {{'ADD': 'numpy'}}, not {value!r}")
    return {normalised_type(type): pin for type, word in value.items() if (pin := _backend(name, word))}


def _index_pins(name: str, value: Any) -> dict[int, str]:
    texts = filter(str.strip, str(value).split(";"))
    pairs: list[Any] = list(value.items()) if isinstance(value, Mapping) else [t.split("=") for t in texts]
    if any(len(p) != 2 or not str(p[0]).strip().isdecimal() or not str(p[1]).strip() for p in pairs):
        raise UsageError(f"{name} takes operator indexes and backends, as in 4=numpy;5=litert, not {value!r}")
    return {int(index): pin for index, word in pairs if (pin := _backend(name, word))}


def _path(name: str, value: Any) -> Path | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not {value!r}")
    return None if value is None else Path(value)


parse_flag = _choice(_FLAGS)

PARSERS: Mapping[str, Parser] = {
    "threads": _threads_or_auto,
    "backends": _backends,
    "providers": parse_providers,
    "onnx_options": parse_onnx_options,
    "custom_op_libraries": parse_libraries,
    "delegates": parse_delegates,
    "executor": _choice({name: name for name in ("linear", "dataflow", "parallel")}),
    "timing": _choice({name: name for name in ("auto", "stepwise")}),
    "xnnpack_threads": _threads(None),
    "litert_threads": _threads(None),
    "op_backend_all": _backend,
    "op_backend_types": _type_pins,
    "op_backend_map": _index_pins,
    "memory_planner": _choice({"bump": "bump", "firstfit": "firstfit", "wic": "firstfit"}),
    "graph_dot_dump": lambda name, value: _whole_number(name, value, 0, 2),
    **dict.fromkeys(("workspace", "trace_path", "minmax_path"), _path),
    **dict.fromkeys(("use_scheduler", "disable_compile", "use_mmap", "fp16", "log"), parse_flag),
    **dict.fromkeys(("profiling_mode", "tracing_mode", "minmax_dump"), parse_flag),
}
