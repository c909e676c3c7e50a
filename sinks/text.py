"""Users' names and values and a request's facts, made fit for a file or a terminal."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

from instrument import RequestFacts

__all__ = ["counted", "printable"]

MAX_SHAPES = 64

_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=str).encode


PackedFacts = tuple[Any, ...]
"""The shapes, the two times, and one tuple with the attributes and the span."""


def packed_facts(facts: RequestFacts) -> PackedFacts:
    return *facts[:3], facts[3:]


def facts_as_json(all_facts: Iterable[PackedFacts]) -> list[str]:
    """Return compact JSON for each. What recurs from one run to the next is encoded once."""
    texts: list[str] = []
    heads: dict[Any, str] = {}
    last_shapes: Any = object()
    last_context = last_attributes = None
    for shapes, cpu_ns, gc_ns, context in all_facts:
        if shapes is not last_shapes:
            try:
                head = heads.get(shapes) or heads.setdefault(shapes, _head(shapes))
            except TypeError:  # a publisher gave lists
                head = _head(shapes)
            last_shapes = shapes
        if context is not last_context:
            attributes, trace_id, span_id, trace_flags, *_ = last_context = context
            if attributes is not last_attributes:
                last_attributes, named = (
                    attributes,
                    f',"attributes":{_to_json(attributes)}' if attributes else "",
                )
            span = (
                f',"trace_id":"{trace_id}","span_id":"{span_id}","trace_flags":{trace_flags}'
                if trace_id
                else ""
            )
            tail = f"{named}{span}}}"
        texts.append(
            f'{head}"cpu_ns":{cpu_ns},"gc_ns":{gc_ns}{tail}' if cpu_ns else f'{head}"gc_ns":{gc_ns}{tail}'
        )
    return texts


def _head(shapes: Any) -> str:
    """Return the text up to the first number."""
    return f'{{"input_shapes":{_to_json(plain)},' if (plain := plain_shapes(shapes)) else "{"


def plain_shapes(shapes: Any) -> list[list[int]]:
    """Shapes that are not sequences of integers are left out."""
    try:
        return [list(map(operator.index, shape)) for shape in islice(shapes, MAX_SHAPES)]
    except Exception:
        return []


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
