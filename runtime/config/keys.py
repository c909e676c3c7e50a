"""The values that onert's configuration keys and Config's fields accept, as text or as objects."""

from __future__ import annotations

import difflib
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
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
TYPE_KEY_PREFIX = "OP_BACKEND_"
_ONERT_BACKENDS = {"cpu": ("litert", "numpy"), "ruy": ("litert",)}
_ABSENT_BACKENDS = ("acl_cl", "acl_neon", "gpu_cl", "trix", "ggml", "bcq", "builtin", "train")
_FLAGS = dict.fromkeys(("1", "true", "on", "yes", "y"), True)
_FLAGS |= dict.fromkeys(("0", "false", "off", "no", "n"), False)
_MAX_THREADS = 1024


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


def parse_onnx_options(name: str, value: Any) -> Any:
    """Take a SessionOptions as it is, and turn a mapping or `key=value;key=value` into a dict."""
    library = sys.modules.get("onnxruntime")
    if library and isinstance(value, library.SessionOptions):
        return value
    if isinstance(value, str):
        return _pairs(name, value.split(";"))
    if value is None or _has_text_keys(value):
        return dict(value or {})
    raise UsageError(f"{name} takes an onnxruntime.SessionOptions or a mapping of settings, not {value!r}")


def parse_providers(name: str, value: Any) -> tuple[str | WithOptions, ...]:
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


def parse_libraries(name: str, value: Any) -> tuple[str, ...]:
    """Paths stay text, since the system searches for a bare file name and not for `./name`."""
    items = _items(value)
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{name} takes the paths of shared libraries, not {value!r}")
    return tuple(map(os.fspath, items))


def parse_delegates(name: str, value: Any) -> tuple[Any, ...]:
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


def one_of(*words: str, **meanings: Any) -> Parser:
    """Accept each of the `words` as it is, and each key of `meanings` as its value."""
    choices = {word: word for word in words} | meanings

    def parse(name: str, value: Any) -> Any:
        word = str(value).strip().lower()
        if word not in choices:
            raise UsageError(f"{name} cannot be {value!r}; {suggestion(word, choices)}")
        return choices[word]

    return parse


def whole_number(low: int, high: int) -> Parser:
    def parse(name: str, value: Any) -> int:
        with suppress(TypeError, ValueError):
            if low <= (number := int(value) if isinstance(value, str) else operator.index(value)) <= high:
                return number
        raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}")

    return parse


def parse_threads(name: str, value: Any) -> int | None:
    """-1 is onert's way to ask for the default."""
    return None if value is None or value == "-1" else whole_number(1, _MAX_THREADS)(name, value)


def parse_threads_or_auto(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == AUTO_THREADS:
        return AUTO_THREADS
    try:
        return parse_threads(name, value) or 1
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


def parse_backends(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.replace(",", ";").split(";")
    words = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(word, str) for word in words):
        raise UsageError(f"{name} takes names such as {DEFAULT_BACKENDS[0]}, not {value!r}")
    if not words:
        raise UsageError(f"{name} must name at least one backend")
    return _our_backends(name, words) or DEFAULT_BACKENDS


def parse_backend(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise UsageError(f"{name} takes a backend's name, such as numpy, not {value!r}")
    return None if value is None else next(iter(_our_backends(name, [value])), None)


def parse_type_pins(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(type, str) for type in value):
        raise UsageError(f"{name} takes operator types and backends, as in {{'ADD': 'numpy'}}, not {value!r}")
    return {normalised_type(type): pin for type, word in value.items() if (pin := parse_backend(name, word))}


def parse_index_pins(name: str, value: Any) -> dict[int, str]:
    texts = filter(str.strip, str(value).split(";"))
    pairs: list[Any] = list(value.items()) if isinstance(value, Mapping) else [t.split("=") for t in texts]
    if any(len(p) != 2 or not str(p[0]).strip().isdecimal() or not str(p[1]).strip() for p in pairs):
        raise UsageError(f"{name} takes operator indexes and backends, as in 4=numpy;5=litert, not {value!r}")
    return {int(index): pin for index, word in pairs if (pin := parse_backend(name, word))}


def parse_path(name: str, value: Any) -> Path | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not {value!r}")
    return None if value is None else Path(value)


parse_flag = one_of(**_FLAGS)
