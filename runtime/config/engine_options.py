"""The settings that are handed on to an engine: its options, providers, libraries and delegates."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from instrument import UsageError

WithOptions = tuple[str, Mapping[str, str]]
"""A provider's name or a library's path, with its options."""

_NAME_AND_OPTIONS = re.compile(r"(.+?):\s*([\w.-]+\s*=.*)", re.DOTALL)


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
