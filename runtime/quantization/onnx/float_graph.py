"""Brings an ONNX file into the one plain form that the quantizing modules work on, and adds nodes to it."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.model.graph import Array, OnnxFile
from runtime.model.onnx_reader import all_graphs, densify, nested_graphs, without_links
from runtime.quantization.recipe import OperatorId

_PER_CHANNEL_IR_VERSION = 7
_RESIZE_MODES_OPSET = 11
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class FloatGraph:
    """A model without local functions, in an opset that has the nodes that a scheme needs."""

    skeleton: Any
    """The ModelProto without its float32 constants."""
    weights: Mapping[str, Array]
    """The float32 constants of all its graphs."""
    origins: list[list[OperatorId]]
    """For each node of each graph, the operator in the user's file that it is, or is a part of."""
    names: frozenset[str]
    """Every name that is taken."""


def float_graph_of(file: OnnxFile, least_opset: int) -> FloatGraph:
    import onnx
    import onnx.inliner

    content, folder = without_links(file)
    proto = onnx.load_model_from_string(content)
    densify(proto.graph, folder)
    if folder:
        onnx.load_external_data_for_model(proto, str(folder))
    proto.ir_version = max(proto.ir_version, _PER_CHANNEL_IR_VERSION)
    stored = {tensor.name for tensor in proto.graph.initializer}
    replace_all(proto.graph.input, [value for value in proto.graph.input if value.name not in stored])

    # Inlining and converting keep the names of graphs and results, which lead back to the operators.
    marks = {}
    for index, graph in enumerate(all_graphs(proto.graph)):
        made = {name: (index, place) for place, node in enumerate(graph.node) for name in node.output if name}
        marks[f"subgraph {index} of the float file"] = graph.name, made
        graph.name = f"subgraph {index} of the float file"
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    _raise_opset(proto, least_opset)
    names = {name for graph in all_graphs(proto.graph) for name in _names_in(graph)}
    definitions = Counter(name for graph in all_graphs(proto.graph) for name in defined_names(graph))
    weights: dict[str, Array] = {}
    for graph in all_graphs(proto.graph):
        _take_weights(graph, weights, names, definitions)
    return FloatGraph(proto, weights, list(_origins(proto.graph, marks, (0, 0))), frozenset(names))


def standard_type(node: Any) -> str:
    """Return the node's type, or an empty text if it comes from another domain than ONNX's own."""
    return str(node.op_type) if node.domain in _STANDARD_DOMAINS else ""


def attribute(node: Any, name: str, default: Any = None) -> Any:
    from onnx import helper

    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def read_names(node: Any) -> Iterator[str]:
    """Yield the names that a node reads, also from inside its branches or body."""
    yield from filter(None, node.input)
    for _, graph in nested_graphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from read_names(inner)


def defined_names(graph: Any) -> set[str]:
    results = {name for node in graph.node for name in node.output}
    return results | {value.name for value in (*graph.input, *graph.initializer)}


def _fresh_name(wanted: str, taken: set[str]) -> str:
    """Return a name like `wanted` that is not in `taken`, and add it there."""
    name, number = wanted, 1
    while name in taken:
        name = f"{wanted}_{(number := number + 1)}"
    taken.add(name)
    return name


def replace_all(field: Any, items: list[Any]) -> None:
    del field[:]
    field.extend(items)


def _names_in(graph: Any) -> set[str]:
    return defined_names(graph) | {each.name for each in (*graph.node, *graph.value_info)}


def _raise_opset(proto: Any, least_opset: int) -> None:
    """Take only nodes and weights from the converter, which drops or rewrites the rest."""
    from onnx import helper, version_converter

    imports = [each for each in proto.opset_import if each.domain in _STANDARD_DOMAINS]
    if not imports:
        proto.opset_import.add(domain="", version=least_opset)
    if not imports or (opset := imports[0].version) >= least_opset:
        return
    converted = version_converter.convert_version(proto, least_opset).graph
    replace_all(proto.graph.node, list(converted.node))
    replace_all(proto.graph.initializer, list(converted.initializer))
    for each in imports:
        each.version = least_opset
    for node in (node for graph in all_graphs(proto.graph) for node in graph.node):
        if standard_type(node) == "Resize" and opset < _RESIZE_MODES_OPSET:
            # The converter leaves these at the newer defaults, which place the pixels differently.
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            others = [each for each in node.attribute if each.name not in modes]
            replace_all(node.attribute, others + [helper.make_attribute(*mode) for mode in modes.items()])


def _take_weights(graph: Any, weights: dict[str, Array], names: set[str], definitions: Counter[str]) -> None:
    """Move the graph's float32 constants to `weights`, but for those that are its outputs."""
    from onnx import TensorProto, numpy_helper

    ends = {value.name for value in (*graph.input, *graph.output)}

    def take(name: str, values: Array) -> None:
        unique = name if definitions[name] == 1 else _fresh_name(name, names)  # two branches may share a name
        weights[unique] = values
        if unique != name:
            for node in (node for each in all_graphs(graph) for node in each.node):
                node.input[:] = [unique if read == name else read for read in node.input]

    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in ends:
            take(tensor.name, numpy_helper.to_array(tensor))
            del graph.initializer[place]
    taken = []
    for place, node in enumerate(graph.node):
        if (values := _constant_result(node, weights)) is not None and node.output[0] not in ends:
            take(node.output[0], values)
            taken.append(place)
    for place in reversed(taken):
        del graph.node[place]


def _constant_result(node: Any, weights: Mapping[str, Array]) -> Array | None:
    from onnx import TensorProto, numpy_helper

    kind = standard_type(node)
    if kind == "Constant" and node.attribute[0].t.data_type == TensorProto.FLOAT:
        return np.asarray(numpy_helper.to_array(node.attribute[0].t))
    if kind in ("Identity", "Transpose") and (values := weights.get(node.input[0])) is not None:
        return values if kind == "Identity" else values.transpose(attribute(node, "perm"))
    return None


def _origins(
    graph: Any, marks: Mapping[str, tuple[str, dict[str, OperatorId]]], outer: OperatorId
) -> Iterator[list[OperatorId]]:
    """Yield them in the order of `all_graphs`, and give each graph its own name back.

    A node that is not in the user's file belongs to the operator that it helps to compute.
    """
    graph.name, made = marks.get(graph.name, (graph.name, {}))
    origins = []
    for node in reversed(graph.node):
        origins.append(next((made[name] for name in node.output if name in made), outer))
        for name in read_names(node):
            made.setdefault(name, origins[-1])
    origins.reverse()
    yield origins
    for node, origin in zip(graph.node, origins, strict=True):
        for _, nested in nested_graphs(node):
            yield from _origins(nested, marks, origin)


class Builder:
    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        """Those of the graph that is being written."""
        self.constants: dict[str, Array] = {}
        self._taken = set(taken)
        self._by_content: dict[object, str] = {}

    def name(self, wanted: str) -> str:
        return _fresh_name(wanted, self._taken)

    def constant(self, wanted: str, values: object, dtype: Any = None) -> str:
        """Return the name of a constant. Equal ones are stored once, so shared weights stay shared."""
        array = np.asarray(values, dtype, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._by_content:
            self._by_content[key] = self.name(wanted)
            self.constants[self._by_content[key]] = array
        return self._by_content[key]

    def node(self, kind: str, inputs: Sequence[str], wanted: str, **attributes: object) -> str:
        """Add a node, and return the name of its result."""
        from onnx import helper

        result = self.name(wanted)
        self.nodes.append(helper.make_node(kind, inputs, [result], result, **attributes))
        return result

    def node_like(self, original: Any, inputs: Sequence[str]) -> None:
        """Add a copy of a node, with other inputs."""
        node = type(original)()
        node.CopyFrom(original)
        node.input[:] = inputs
        self.nodes.append(node)

    def as_float(self, name: str) -> str:
        from onnx import TensorProto

        return self.node("Cast", [name], f"{name}/float", to=TensorProto.FLOAT)

    def rename_last(self, name: str) -> str:
        """Give the result of the newest node this very name."""
        self.nodes[-1].output[0] = name
        return name
