"""onert's configuration keys, and the values that they and Config's fields accept."""

from __future__ import annotations

import difflib
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from instrument import UsageError
from runtime.config.operator_names import normalised_type

WithOptions = tuple[str, Mapping[str, str]]
"""A provider's name or a library's path, with its options."""

_NAME_AND_OPTIONS = re.compile(r"(.+?):\s*([\w.-]+\s*=.*)", re.DOTALL)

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
ONNXRUNTIME_FIELDS = frozenset({"providers", "onnx_options", "custom_op_libraries"})
LITERT_FIELDS = frozenset(
    {"delegates", "executor", "xnnpack_threads", "litert_threads", "use_scheduler", "disable_compile"}
    | {"op_backend_all", "op_backend_types", "op_backend_map", "memory_planner", "fp16"}
)
FLAG_OF_FIELD = {
    "providers": "--provider",
    "onnx_options": "--onnx-option",
    "custom_op_libraries": "--custom-ops",
    "delegates": "--delegate",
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


def as_text(value: Any) -> str:
    """Write a setting's value as its key takes it. An engine's own object goes by its class."""
    if isinstance(value, Mapping):
        return ";".join(f"{key}={item}" for key, item in value.items())
    if _is_pair(value):
        options = ",".join(f"{key}={item}" for key, item in value[1].items())
        return f"{value[0]}:{options}" if options else str(value[0])
    if isinstance(value, tuple):
        return ";".join(map(as_text, value))
    if value is None:
        return ""
    return str(value) if isinstance(value, str | int | os.PathLike) else f"a {type(value).__name__}"


def _parse_onnx_options(name: str, value: Any) -> Any:
    """Take a SessionOptions as it is, and turn a mapping or `key=value;key=value` into a dict."""
    library = sys.modules.get("onnxruntime")
    if library and isinstance(value, library.SessionOptions):
        return value
    if isinstance(value, str):
        return _pairs(name, value.split(";"))
    if value is None or _has_text_keys(value):
        return dict(value or {})
    raise UsageError(f"{name} takes an onnxruntime.SessionOptions or a mapping of settings, not {value!r}")


def _parse_providers(name: str, value: Any) -> tuple[str | WithOptions, ...]:
    """Each provider is a name or, as onnxruntime has it, a name with a mapping of options."""
    expected = f"{name} takes names such as CPUExecutionProvider, or (name, options) pairs, not {value!r}"
    providers: list[str | WithOptions] = []
    for item in _items(value):
        if isinstance(item, str) and not _NAME_AND_OPTIONS.fullmatch(item):
            providers += filter(None, map(str.strip, item.split(",")))
        elif pair := _with_options(name, item):
            providers.append(pair if pair[1] else pair[0])
        else:
            raise UsageError(expected)
    if not providers:
        raise UsageError(expected)
    return tuple(providers)


def _parse_libraries(name: str, value: Any) -> tuple[str, ...]:
    """Paths stay text, since the system searches for a bare file name and not for `./name`."""
    items = _items(value)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{name} takes the paths of shared libraries, not {value!r}")
    return tuple(map(os.fspath, items))


def _parse_delegates(name: str, value: Any) -> tuple[Any, ...]:
    """Each delegate is a loaded one, which stays as it is, or a library's path with its options."""
    delegates = []
    for item in _items(value):
        is_loaded = hasattr(item, "_get_native_delegate_pointer")
        if not (delegate := item if is_loaded else _with_options(name, item)):
            raise UsageError(
                f"{name} takes libraries' paths, (path, options) pairs or what load_delegate returns, "
                f"not {item!r}"
            )
        delegates.append(delegate)
    return tuple(delegates)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [text.strip() for text in value.split(";") if text.strip()]
    if value is None:
        return []
    is_several = isinstance(value, Iterable) and not isinstance(value, Mapping) and not _is_pair(value)
    return list(value) if is_several else [value]


def _with_options(name: str, item: Any) -> WithOptions | None:
    if isinstance(item, str) and (match := _NAME_AND_OPTIONS.fullmatch(item)):
        return match[1].strip(), _pairs(name, match[2].split(","))
    if isinstance(item, str | os.PathLike):
        return os.fspath(item), {}
    if _is_pair(item):
        return os.fspath(item[0]), {key: str(option) for key, option in item[1].items()}
    return None


def _is_pair(item: Any) -> bool:
    return (
        isinstance(item, tuple | list)
        and len(item) == 2
        and isinstance(item[0], str | os.PathLike)
        and _has_text_keys(item[1])
    )


def _has_text_keys(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _pairs(name: str, texts: list[str]) -> dict[str, str]:
    pairs = {}
    for text in filter(str.strip, texts):
        key, equals, value = text.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"{name} takes options as key=value, not {text!r}")
        pairs[key.strip()] = value.strip()
    return pairs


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
    "providers": _parse_providers,
    "onnx_options": _parse_onnx_options,
    "custom_op_libraries": _parse_libraries,
    "delegates": _parse_delegates,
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
