"""Chooses the layers of a call that get a span, and finds their times."""

from __future__ import annotations

from dataclasses import dataclass

from sinks.delivery.calls import Call, operators_of


@dataclass(slots=True)
class Layer:
    """A layer, or an operator that lies in none. It lasts from its first operator to its last."""

    path: tuple[str, ...]
    start_ns: int
    end_ns: int
    busy_ns: int = 0
    """The time in its own operators, which is less than it lasts if others ran in between."""
    operators: int = 0


def layers_of(call: Call, limit: int) -> tuple[list[Layer], int]:
    """Return the costliest layers, each after the one that it lies in, and how many are left out."""
    operators, times_ns = operators_of(call.steps), call.times_ns
    spans_ns = [times_ns[2 * at : 2 * at + 2] for at in operators.positions if 2 * at + 1 < len(times_ns)]
    own_ns = [end_ns - start_ns for start_ns, end_ns in spans_ns]
    for (start_ns, end_ns), outer in zip(spans_ns, operators.outer, strict=False):
        if outer >= 0:
            own_ns[outer] -= end_ns - start_ns
    layers: dict[tuple[str, ...], Layer] = {}
    for at, (start_ns, end_ns) in enumerate(spans_ns):
        if end_ns <= start_ns:  # it was merged into another operator
            continue
        is_around_others = own_ns[at] < end_ns - start_ns
        path = operators.layers[at] or (
            () if is_around_others else (operators.names[at] or operators.types[at],)
        )
        for depth in range(1, len(path) + 1):
            if (layer := layers.get(path[:depth])) is None:
                layer = layers[path[:depth]] = Layer(path[:depth], start_ns, end_ns)
            layer.start_ns, layer.end_ns = min(layer.start_ns, start_ns), max(layer.end_ns, end_ns)
            layer.busy_ns += max(0, own_ns[at])
            layer.operators += 1
    # A layer costs at least as much as any inside it, so it is never left out while one of those stays.
    ranked = sorted(layers.values(), key=lambda layer: (-layer.busy_ns, len(layer.path)))
    return ranked[:limit], max(0, len(ranked) - limit)
