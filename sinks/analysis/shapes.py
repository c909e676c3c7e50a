"""The input shapes of a run, as people read them."""

from __future__ import annotations

import math
from typing import NamedTuple

__all__ = ["Shapes"]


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
