"""A model as a Graphviz graph."""

from __future__ import annotations

from collections.abc import Mapping

from runtime.model.graph import ABSENT, Model
from sinks.text import printable


def as_dot(model: Model, backends: Mapping[tuple[int, int], str], *, with_constants: bool) -> str:
    """Return the model as DOT text. `backends` maps (subgraph, operator index) to a backend's name."""
    lines = [f"digraph {_quoted(model.name)} {{"]
    for subgraph in model.subgraphs:
        number, tensors = subgraph.index, subgraph.tensors
        lines.append(f'subgraph cluster_{number} {{ label="subgraph {number}";')
        shown: set[int] = set()
        for operator in subgraph.operators:
            node = f"op_{number}_{operator.index}"
            label = _quoted(f"{operator.index} {operator.type}", backends.get((number, operator.index), ""))
            inputs = [
                i for i in operator.inputs if i != ABSENT and (with_constants or not tensors[i].is_constant)
            ]
            lines.append(f"{node} [shape=box, label={label}];")
            lines += [f"tensor_{number}_{i} -> {node};" for i in inputs]
            lines += [f"{node} -> tensor_{number}_{i};" for i in operator.outputs]
            shown.update(inputs, operator.outputs)
        for i in sorted(shown):
            label = _quoted(tensors[i].name, f"{tensors[i].element_type} {list(tensors[i].shape)}")
            lines.append(f"tensor_{number}_{i} [label={label}];")
        lines.append("}")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
