"""Reads an ONNX file's structure. The weights stay in the file's bytes, for onnxruntime to load."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.model.graph import ABSENT, OnnxFile, OnnxModel, Operator, Subgraph, Tensor
from runtime.model.onnx_weights import all_graphs, data_files_of, densify, nested_graphs, stored_tensors

_IR_VERSION_TAG = 0x08
_NEWEST_PLAUSIBLE_IR_VERSION = 63
_LARGEST_SHAPE_CONSTANT_ELEMENTS = 64
_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def is_onnx(content: bytes) -> bool:
    """ONNX has no magic number, but every writer starts with the format's version."""
    return (
        len(content) > 2 and content[0] == _IR_VERSION_TAG and 0 < content[1] <= _NEWEST_PLAUSIBLE_IR_VERSION
    )


def require_onnx() -> Any:
    """Return the onnx library, or raise ModelError with the way to install it."""
    try:
        import onnx
    except ImportError as error:
        raise ModelError("ONNX models need an extra: pip install onnx onnxruntime") from error
    return onnx


def read_onnx(content: bytes, name: str, path: Path | None) -> OnnxModel:
    """Its external data lies beside `path`. The hash covers that data too."""
    onnx = require_onnx()
    try:
        proto = onnx.load_model_from_string(content)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs or no operator set")
        file = OnnxFile(content, path, data_files_of(proto.graph, path))
        densify(proto.graph, with_values=False)
        _drop_weights(proto.graph)
        return describe_onnx(onnx.shape_inference.infer_shapes(proto).graph, name, _hash_of(file), file)
    except (ModelError, OSError):
        raise
    except Exception as error:  # protobuf and onnx share no base class for their errors
        raise ModelError(f"it is a damaged ONNX file ({' '.join(str(error).split())})") from error


def describe_onnx(
    graph: Any, name: str, hash: str, file: OnnxFile, ort_numbering: Mapping[int, list[int]] | None = None
) -> OnnxModel:
    """Make the model of a GraphProto whose shapes have been inferred."""
    subgraphs: dict[int, Subgraph] = {}
    _read_graph(graph, subgraphs)
    graphs = list(all_graphs(graph))
    return OnnxModel(
        tuple(subgraphs[index] for index in sorted(subgraphs)),
        name=name,
        hash=hash,
        file=file,
        node_names={index: [node.name for node in each.node] for index, each in enumerate(graphs)},
        constant_names=frozenset(name for each in graphs for name in _constant_names(each)),
        ort_numbering=ort_numbering or {},
    )


def _hash_of(file: OnnxFile) -> str:
    digest = file.digest.copy()
    for data_file in file.data_files:
        with data_file.path.open("rb") as data:
            digest.update(hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()


def _constant_names(graph: Any) -> Iterator[str]:
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node if node.op_type == "Constant" for name in node.output)


def _drop_weights(graph: Any) -> None:
    """Shape inference copies the model twice, and reads only small constants."""
    for tensor in stored_tensors(graph):
        if np.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT_ELEMENTS:
            tensor.ClearField("raw_data")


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
            {a.name: a.s.decode(errors="replace") for a in node.attribute}
            if node.op_type == "Einsum"
            else {},
            node_name=node.name if isinstance(node.name, str) else "",
            torch_origin=_torch_origin(node),
            calls={name: _read_graph(nested, subgraphs) for name, nested in nested_graphs(node)},
        )
        for position, node in enumerate(graph.node)
    )
    outputs = tuple(place(value.name) for value in graph.output)
    tensors = tuple(known.get(name) or Tensor(name, "unknown", (), has_rank=False) for name in places)
    subgraphs[index] = Subgraph(index, tensors, operators, inputs, outputs, graph.name)
    return index


def _torch_origin(node: Any) -> tuple[str, str] | None:
    """The exporter writes a Python list: the path of each enclosing module, and then the name of the call."""
    for entry in getattr(node, "metadata_props", ()):
        if entry.key == _TORCH_SCOPES_KEY and (scopes := re.findall(r"'([^']*)'", str(entry.value))):
            return scopes[-2] if len(scopes) > 1 else "", scopes[-1]
    return None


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
