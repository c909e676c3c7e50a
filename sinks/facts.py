"""A request's facts as the JSON that logs hold."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any

from instrument import RequestFacts

MAX_SHAPES = 64

_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=str).encode


PackedFacts = tuple[Any, ...]
"""As a WholeRun ends: the shapes, the two times, and one tuple with the attributes and the span."""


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
            attributes, trace_id, span_id, trace_flags, _ = last_context = context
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
    """Return the text up to the first number. Shapes that are not sequences of integers are left out."""
    try:
        plain = [list(map(operator.index, shape)) for shape in islice(shapes, MAX_SHAPES)]
    except Exception:
        return "{"
    return f'{{"input_shapes":{_to_json(plain)},' if plain else "{"
