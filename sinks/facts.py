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


def facts_as_json(all_facts: Iterable[RequestFacts]) -> list[str]:
    """Return compact JSON for each. What recurs from one run to the next is encoded once."""
    texts: list[str] = []
    heads: dict[Any, str] = {}
    last_attributes, tail = None, ""
    for shapes, cpu_ns, gc_ns, attributes, trace_id, span_id, trace_flags in all_facts:
        try:
            head = heads[shapes]
        except KeyError:
            head = heads[shapes] = _head(shapes)
        except TypeError:  # a publisher gave lists
            head = _head(shapes)
        if attributes is not last_attributes:
            last_attributes = attributes
            tail = f',"attributes":{_to_json(dict(attributes))}' if attributes else ""
        span = (
            f',"trace_id":"{trace_id}","span_id":"{span_id}","trace_flags":{trace_flags}' if trace_id else ""
        )
        if cpu_ns:
            texts.append(f'{head}"cpu_ns":{cpu_ns},"gc_ns":{gc_ns}{tail}{span}}}')
        else:
            texts.append(f'{head}"gc_ns":{gc_ns}{tail}{span}}}')
    return texts


def _head(shapes: Any) -> str:
    """Return the text up to the first number. Shapes that are not sequences of integers are left out."""
    try:
        plain = [list(map(operator.index, shape)) for shape in islice(shapes, MAX_SHAPES)]
    except Exception:
        return "{"
    return f'{{"input_shapes":{_to_json(plain)},' if plain else "{"
