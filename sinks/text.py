"""Users' names and values, made fit for a file or a terminal."""

from __future__ import annotations

import json
from typing import Any

from instrument import RequestFacts
from sinks.facts import facts_as_json, packed_facts

__all__ = ["counted", "printable"]


def as_text(value: object) -> str:
    """Valid UTF-8, with whatever was not written as backslash escapes."""
    raw = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return raw.decode(errors="backslashreplace")


def as_json(value: Any) -> str:
    """Strict JSON. NaN and the infinities become strings, as does anything else that JSON lacks."""
    if type(value) is RequestFacts:
        return facts_as_json([packed_facts(value)])[0]
    try:
        plain = json.loads(json.dumps(value, default=_plain), parse_constant=str)
    except (TypeError, ValueError, RecursionError):  # keys that are not text, or a cycle
        plain = repr(value)
    return json.dumps(plain, separators=(",", ":"))


def printable(text: str) -> str:
    """With control characters written as escapes, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if hasattr(value, "keys") else as_text(value)
