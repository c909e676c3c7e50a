"""Lays out the flame graph: a mean run, its layers beneath it, and their operators at the bottom."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from typing import NamedTuple

from sinks.analysis.report import units
from sinks.analysis.report.names import operator_label
from sinks.arrow.catalog import Row
from sinks.layer_names import NO_LAYER
from sinks.text import counted

_LEAST_SHARE = 0.0005
_HUES = 8


class Box(NamedTuple):
    label: str
    per_run_ns: int
    tip: str
    hue: int | None
    """The number of its colour, or None for grey."""
    children: list[Box]


def flame_of(section: Row, layers: list[Row], operators: list[Row]) -> Box:
    """Return the box of a whole run. Boxes too thin to see are left out, which leaves a gap."""
    layers_in: dict[str | None, list[Row]] = defaultdict(list)
    for layer in layers:
        if layer["repeats"] == 1:
            layers_in[layer["parent"]].append(layer)
    operators_in: dict[str, list[Row]] = defaultdict(list)
    for operator in operators:
        operators_in[operator["layer"] or f"{NO_LAYER}/{operator['type']}"].append(operator)
    mean_ns = max(1, section["mean_ns"])

    def box(label: str, title: str, per_run_ns: int, children: list[Box]) -> Box:
        tip = f"{title}\n{units.duration(per_run_ns)} per run, {per_run_ns / mean_ns:.1%}"
        # Alike blocks, whose names differ only in a number, get one colour.
        hue = zlib.crc32(re.sub(r"[\d_.# ]", "", label).encode()) % _HUES
        return Box(
            label, per_run_ns, tip, hue, [c for c in children if c.per_run_ns > _LEAST_SHARE * mean_ns]
        )

    def inside(name: str | None) -> list[Box]:
        boxes = []
        for layer in layers_in[name]:
            title = f"{layer['name']}\n{counted(layer['operators'], 'operator')}"
            boxes.append(box(layer["label"], title, layer["per_run_ns"], inside(layer["name"])))
        for row in operators_in[name] if name else ():
            boxes.append(
                box(operator_label(row), f"{operator_label(row)} {row['short_name']}", row["per_run_ns"], [])
            )
        return boxes

    parts = inside(None)
    rest_ns = mean_ns - sum(part.per_run_ns for part in parts)
    parts.append(box("outside operators", "Outside operators", rest_ns, [])._replace(hue=None))
    whole = box(f"the mean run, {units.duration(mean_ns)}", section["name"], mean_ns, parts)
    # Operators that ran side by side add up to more than the run.
    return whole._replace(hue=None, per_run_ns=mean_ns - min(0, rest_ns))
