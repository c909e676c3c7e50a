"""Reads the structure of a .ort file, onnxruntime's flatbuffer form of a graph that it has optimised.

onnxruntime ships classes for this schema, but importing them changes sys.path and loads torch.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

from runtime.errors import ModelError
from runtime.libraries import require_onnx
from runtime.model.flatbuffer import Table
from runtime.model.graph import OnnxFile, OnnxModel
from runtime.model.onnx_reader import describe_onnx

# The positions of the fields in ort.fbs. The first field of a node, value, tensor or attribute is its name.
_NAME = 0
_SESSION_MODEL, _MODEL_GRAPH = 1, 7
_INITIALIZERS, _VALUES, _NODES, _INPUTS, _OUTPUTS, _SPARSE_INITIALIZERS = 0, 1, 2, 5, 6, 7
_NODE_NUMBER, _NODE_TYPE, _NODE_INPUTS, _NODE_OUTPUTS, _NODE_ATTRIBUTES = 4, 5, 8, 9, 10
_ATTRIBUTE_GRAPH = 7
_TENSOR_SIZES, _TENSOR_TYPE = 2, 3
_SPARSE_VALUES, _SPARSE_SIZES = 0, 2
_VALUE_TYPE, _TYPE_KIND, _TYPE_DETAILS = 2, 1, 2
_ELEMENT_TYPE, _SHAPE = 0, 1
_AXES, _AXIS_VALUE, _AXIS_KIND, _AXIS_SIZE = 0, 0, 0, 1

_IS_TENSOR = _IS_FIXED = 1
_MAX_NODE_NUMBER = 10_000_000


def is_ort(content: bytes) -> bool:
    return content[4:8] == b"ORTM"


def read_ort(content: bytes, name: str, path: Path | None) -> OnnxModel:
    """Its operators are the optimised graph's nodes, in the file's order."""
    graph, orders = require_onnx().GraphProto(), list[list[int]]()
    try:
        root = Table.root(content)
        _copy_graph(root.table(_SESSION_MODEL).table(_MODEL_GRAPH), graph, orders)
        if not graph.output:
            raise ValueError("it has no outputs")
        file = OnnxFile(content, path, ())
        return describe_onnx(graph, name, file, dict(enumerate(orders)))
    except (struct.error, ValueError, TypeError, LookupError, RecursionError) as error:
        raise ModelError(f"it is a damaged .ort file ({error})") from error


def _copy_graph(source: Table, graph: Any, orders: list[list[int]]) -> None:
    """Fill a GraphProto, without the weights' values, and note each graph's nodes by their numbers."""
    nodes = source.tables(_NODES)
    positions = {node.number(_NODE_NUMBER, "<I"): position for position, node in enumerate(nodes)}
    if (last := max(positions, default=-1)) > _MAX_NODE_NUMBER:
        raise ValueError(f"it has a node numbered {last}")
    # The numbers of the nodes that were optimised away are in no profile, so any position will do for them.
    orders.append([positions.get(number, 0) for number in range(last + 1)])
    values = {value.text(_NAME): value for value in source.tables(_VALUES)}
    ends = (graph.input, source.texts(_INPUTS)), (graph.output, source.texts(_OUTPUTS))
    for infos, names in (*ends, (graph.value_info, list(values))):
        for name in names:
            _copy_type(values[name], infos.add(name=name).type)
    weights = [(tensor, tensor.sizes(_TENSOR_SIZES)) for tensor in source.tables(_INITIALIZERS)]
    weights += [
        (s.table(_SPARSE_VALUES), s.sizes(_SPARSE_SIZES)) for s in source.tables(_SPARSE_INITIALIZERS)
    ]
    for tensor, sizes in weights:
        graph.initializer.add(
            name=tensor.text(_NAME), data_type=tensor.number(_TENSOR_TYPE, "<i"), dims=sizes
        )
    for node in nodes:
        copy = graph.node.add(name=node.text(_NAME), op_type=node.text(_NODE_TYPE))
        copy.input.extend(node.texts(_NODE_INPUTS))
        copy.output.extend(node.texts(_NODE_OUTPUTS))
        for attribute in node.tables(_NODE_ATTRIBUTES):
            if attribute.has(_ATTRIBUTE_GRAPH):
                inner = copy.attribute.add(name=attribute.text(_NAME)).g
                inner.SetInParent()
                _copy_graph(attribute.table(_ATTRIBUTE_GRAPH), inner, orders)


def _copy_type(value: Table, type: Any) -> None:
    if not value.has(_VALUE_TYPE) or value.table(_VALUE_TYPE).number(_TYPE_KIND, "B") != _IS_TENSOR:
        return
    tensor = value.table(_VALUE_TYPE).table(_TYPE_DETAILS)
    type.tensor_type.elem_type = tensor.number(_ELEMENT_TYPE, "<i")
    if tensor.has(_SHAPE):
        type.tensor_type.shape.SetInParent()
        for axis in tensor.table(_SHAPE).tables(_AXES):
            copy = type.tensor_type.shape.dim.add()
            if (
                axis.has(_AXIS_VALUE)
                and (size := axis.table(_AXIS_VALUE)).number(_AXIS_KIND, "b") == _IS_FIXED
            ):
                copy.dim_value = size.number(_AXIS_SIZE, "<q")
