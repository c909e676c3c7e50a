"""Reads an ONNX file's structure. The weights stay in the file's bytes, for onnxruntime to load."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.graph.model import ABSENT, MappedFile, OnnxFile, OnnxModel, Operator, Subgraph, Tensor

_IR_VERSION_TAG = 0x08
_NEWEST_PLAUSIBLE_IR_VERSION = 63
_LARGEST_SHAPE_CONSTANT_ELEMENTS = 64


def is_onnx(content: bytes) -> bool:
    """ONNX has no magic number, but every writer starts with the format's version."""
    return (
        len(content) > 2 and content[0] == _IR_VERSION_TAG and 0 < content[1] <= _NEWEST_PLAUSIBLE_IR_VERSION
    )


def read_onnx(content: bytes, name: str, path: Path | None) -> OnnxModel:
    """Its external data lies beside `path`. The hash covers that data too."""
    try:
        import onnx
    except ImportError as error:
        raise ModelError("ONNX models need an extra: pip install onnx onnxruntime") from error
    subgraphs: dict[int, Subgraph] = {}
    try:
        proto = onnx.load_model_from_string(content)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs or no operator set")
        locations = _external_locations(proto.graph)
        _drop_weights(proto.graph)
        _read_graph(onnx.shape_inference.infer_shapes(proto).graph, subgraphs)
    except Exception as error:  # protobuf and onnx share no base class for their errors
        raise ModelError(f"it is a damaged ONNX file ({' '.join(str(error).split())})") from error
    data_files = tuple(_data_file(path.parent if path else None, location) for location in locations)
    onnx_file, graphs = OnnxFile(content, path, data_files), list(_graphs(proto.graph))
    digest = onnx_file.digest.copy()
    for data_file in data_files:
        with data_file.path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return OnnxModel(
        tuple(subgraphs[index] for index in sorted(subgraphs)),
        name=name,
        hash=digest.hexdigest(),
        file=onnx_file,
        node_names={index: [node.name for node in graph.node] for index, graph in enumerate(graphs)},
        constant_names=frozenset(name for graph in graphs for name in _constant_names(graph)),
    )


def nested_graphs(node: Any) -> Iterator[tuple[str, Any]]:
    """The branches or body of a node, each with its attribute's name."""
    return ((attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g"))


def stored_tensors(graph: Any) -> Iterator[Any]:
    """Yield the weights and tensor attributes of a graph and of those nested in it."""
    for each in _graphs(graph):
        yield from each.initializer
        yield from (
            attribute.t for node in each.node for attribute in node.attribute if attribute.HasField("t")
        )


def _graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph and those nested in it, in the order of their subgraph indexes."""
    yield graph
    for node in graph.node:
        for _, nested in nested_graphs(node):
            yield from _graphs(nested)


def _constant_names(graph: Any) -> Iterator[str]:
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node if node.op_type == "Constant" for name in node.output)


def _external_locations(graph: Any) -> list[str]:
    entries = (entry for tensor in stored_tensors(graph) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _drop_weights(graph: Any) -> None:
    """Shape inference copies the model twice, and reads only small constants."""
    for tensor in stored_tensors(graph):
        if np.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT_ELEMENTS:
            tensor.ClearField("raw_data")


def _data_file(folder: Path | None, location: str) -> MappedFile:
    if folder is None:
        raise ModelError(f"its weights are in {location!r}; open the model by its path, beside that file")
    if Path(location).anchor or ".." in Path(location).parts:
        raise ModelError(f"its external data {location!r} lies outside the model's folder")
    path = folder / location
    if not path.is_file():
        raise ModelError(f"its external data {location!r} is missing; put that file beside the model")
    return MappedFile(path, path.stat())


def _read_graph(graph: Any, subgraphs: dict[int, Subgraph]) -> int:
    """Add it, then the graphs nested in it, and return its index."""
    index = len(subgraphs)
    subgraphs[index] = Subgraph(index, (), (), (), ())  # holds its place ahead of the nested ones
    weights = {t.name: Tensor(t.name, _element_type(t.data_type), tuple(t.dims)) for t in graph.initializer}
    known = {value.name: _tensor(value) for value in (*graph.value_info, *graph.output, *graph.input)}
    known |= weights
    places: dict[str, int] = {}

    def place(name: str) -> int:
        return places.setdefault(name, len(places)) if name else ABSENT

    inputs = tuple(place(value.name) for value in graph.input if value.name not in weights)
    operators = tuple(
        Operator(
            position,
            node.op_type,
            tuple(map(place, node.input)),
            tuple(place(name) for name in node.output if name),
            calls={name: _read_graph(nested, subgraphs) for name, nested in nested_graphs(node)},
        )
        for position, node in enumerate(graph.node)
    )
    outputs = tuple(place(value.name) for value in graph.output)
    tensors = tuple(known.get(name) or Tensor(name, "unknown", (), has_rank=False) for name in places)
    subgraphs[index] = Subgraph(index, tensors, operators, inputs, outputs, graph.name)
    return index


def _tensor(value: Any) -> Tensor:
    declared = value.type.tensor_type
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim)
    shape = tuple(1 if size < 0 else size for size in sizes)
    return Tensor(
        value.name,
        _element_type(declared.elem_type),
        shape,
        None if shape == sizes else tuple(max(size, -1) for size in sizes),
        has_rank=declared.HasField("shape"),
    )


def _element_type(code: int) -> str:
    import onnx

    if code == onnx.TensorProto.UNDEFINED:
        return "unknown"
    if code == onnx.TensorProto.STRING:
        return "string"
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)
