"""What a log says of a call beside its times: the shapes of its inputs, and the JSON of its other facts."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import numpy as np

SHAPE = "shape"
"""The name by which a run's input shapes are grouped and selected, as an attribute is by its own."""
REQUEST = "request"
"""Likewise for the name of the request that it lies in."""
TRACE = "trace_id"

_CLASSES_PER_DOUBLING = 4
_DECODER = json.JSONDecoder()


class Shapes(NamedTuple):
    """The shapes of a run's inputs. They sort by size."""

    elements: int
    text: str
    """Such as "(1x128, 1x4)", or "1x128 (3 inputs)" for several alike."""

    @classmethod
    def of(cls, shapes: list[list[int]]) -> Shapes:
        texts = ["x".join(map(str, shape)) or "scalar" for shape in shapes]
        distinct = [
            text + f" ({texts.count(text)} inputs)" * (texts.count(text) > 1) for text in dict.fromkeys(texts)
        ]
        text = f"({', '.join(distinct)})" if len(distinct) > 1 else "".join(distinct)
        return cls(sum(abs(math.prod(shape)) for shape in shapes), text)


def size_class(elements: Any) -> Any:
    """Number sizes so that those of one class differ by under a fifth."""
    return (np.log2(np.asarray(elements, np.float64) + 1) * _CLASSES_PER_DOUBLING).astype(np.int64)


def facts_of(detail: str | None) -> dict[str, Any]:
    """Parse one event's detail. It gives an empty dict for a run of which the log says nothing."""
    try:
        facts = _DECODER.raw_decode(detail or "{}")[0]
    except ValueError:
        return {}
    return facts if isinstance(facts, dict) else {}


def attribute_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
