"""The `where` of a selection: which attributes a run must have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa

from instrument import UsageError
from sinks.analysis.facts import attribute_text, invoke_rows, values_at
from sinks.analysis.runs import Numbers
from sinks.analysis.shapes import Shapes


class Conditions:
    def __init__(self, where: Mapping[str, object] | Collection[str] | str) -> None:
        self.wanted: dict[str, list[str]] = defaultdict(list)
        """For each name, the values of which a run must have one."""
        if isinstance(where, Mapping):
            for name, value in where.items():
                values = value if isinstance(value, list | tuple | set) else [value]
                self.wanted[name] += map(str, values)
            return
        for condition in [where] if isinstance(where, str) else where:
            name, equals, text = condition.partition("=")
            if not (equals and name.strip()) or name.endswith(("!", "<", ">")):
                raise UsageError(
                    f"{condition!r} is not a condition; write it as tenant=eu or tokens=100..200"
                )
            self.wanted[name.strip()].append(text.strip())

    def met_by(self, batch: pa.RecordBatch, request: Numbers) -> Numbers:
        """Say of each request whether, for each name, one of its calls has a wanted value."""
        invokes = invoke_rows(batch)
        is_met = np.ones(request[-1] + 1, bool)
        for name, texts in self.wanted.items():
            index, values = values_at(batch, invokes, name)
            is_match = np.array([any(_matches(value, text) for text in texts) for value in values], bool)
            is_met &= np.bincount(request[invokes[is_match[index]]], minlength=len(is_met)) > 0
        return is_met


def _matches(value: object, wanted: str) -> bool:
    if value is None:
        return False
    if isinstance(value, Shapes):
        shapes = {part.split()[0] for part in value.text.strip("()").split(", ")}
        asked = wanted.lower().replace("[", "").replace("]", "")
        return asked == value.text or asked.replace(" ", "").replace(",", "x") in shapes
    if attribute_text(value) == (wanted.lower() if value in ("true", "false") else wanted):
        return True
    if isinstance(value, int | float):
        low, dots, high = wanted.partition("..")
        with suppress(ValueError):
            return (
                _number(low or "-inf") <= value <= _number(high or "inf") if dots else value == _number(low)
            )
    return False


def _number(text: str) -> float:
    """Whole numbers stay exact, since a float would make neighbouring long ids equal."""
    return int(text) if text.lstrip("-").isdigit() else float(text)
