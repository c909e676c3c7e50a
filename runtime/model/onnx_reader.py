"""Reads an ONNX file's structure, and finds its weights. Those stay in the file, for onnxruntime to load."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.libraries import require_onnx
from runtime.model.graph import ABSENT, MappedFile, OnnxFile, OnnxModel, Operator, Subgraph, Tensor
from runtime.model.onnx_weights import without_weights

_IR_VERSION_TAG = 0x08
_NEWEST_PLAUSIBLE_IR_VERSION = 63
_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def is_onnx(content: bytes) -> bool:
    """ONNX has no magic number, but every writer starts with the format's version."""
    return (
        len(content) > 2 and content[0] == _IR_VERSION_TAG and 0 < content[1] <= _NEWEST_PLAUSIBLE_IR_VERSION
    )


def read_onnx(content: bytes, name: str, path: Path | None) -> OnnxModel:
    """Its external data lies beside `path`. The hash covers that data too."""
    onnx = require_onnx()
    try:
        proto = onnx.load_model_from_string(without_weights(content))
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs or no operator set")
        file = OnnxFile(content, path, _data_files_of(proto.graph, path))
        densify(proto.graph, with_values=False)
        return describe_onnx(onnx.shape_inference.infer_shapes(proto).graph, name, file)
    except (ModelError, OSError):
        raise
    except Exception as error:  # protobuf and onnx share no base class for their errors
        raise ModelError(f"it is a damaged ONNX file ({' '.join(str(error).split())})") from error


def describe_onnx(
    graph: Any, name: str, file: OnnxFile, ort_numbering: Mapping[int, list[int]] | None = None
) -> OnnxModel:
    """Make the model of a GraphProto whose shapes have been inferred."""
    subgraphs: dict[int, Subgraph] = {}
    _read_graph(graph, subgraphs)
    graphs = list(all_graphs(graph))
    return OnnxModel(
        tuple(subgraphs[index] for index in sorted(subgraphs)),
        name=name,
        hash=_hash_of(file),
        file=file,
        node_names={index: [node.name for node in each.node] for index, each in enumerate(graphs)},
        constant_names=frozenset(name for each in graphs for name in _constant_names(each)),
        ort_numbering=ort_numbering or {},
    )


def nested_graphs(node: Any) -> Iterator[tuple[str, Any]]:
    """The branches or body of a node, each with its attribute's name."""
    return ((attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g"))


def all_graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph and those nested in it, in the order of their subgraph indexes."""
    yield graph
    for node in graph.node:
        for _, nested in nested_graphs(node):
            yield from all_graphs(nested)


def stored_tensors(graph: Any) -> Iterator[Any]:
    """Yield the weights and tensor attributes of a graph and of those nested in it."""
    for each in all_graphs(graph):
        yield from each.initializer
        yield from (part for sparse in each.sparse_initializer for part in (sparse.values, sparse.indices))
        yield from (
            attribute.t for node in each.node for attribute in node.attribute if attribute.HasField("t")
        )


def densify(graph: Any, folder: Path | None = None, *, with_values: bool = True) -> None:
    """Make each sparse initializer a plain one, as onnxruntime does. External data lies in `folder`."""
    from onnx import numpy_helper

    for each in all_graphs(graph):
        for sparse in each.sparse_initializer:
            name = sparse.values.name
            if not with_values:
                each.initializer.add(name=name, data_type=sparse.values.data_type, dims=sparse.dims)
                continue
            values = numpy_helper.to_array(sparse.values, str(folder or ""))
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if values.size:
                indices = numpy_helper.to_array(sparse.indices, str(folder or ""))
                dense.flat[
                    indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
                ] = values
            each.initializer.append(numpy_helper.from_array(dense, name))
        each.ClearField("sparse_initializer")


def _data_files_of(graph: Any, model_path: Path | None) -> tuple[MappedFile, ...]:
    """Find the graph's external data, or raise ModelError if a file is missing or out of bounds."""
    locations = sorted({entry.value for entry in _location_entries(graph)})
    return tuple(_data_file(model_path, location) for location in locations)


def without_links(file: OnnxFile) -> tuple[bytes, Path | None]:
    """Return the model's bytes and the folder of its external data, with any links to that data resolved.

    Given bytes and a folder, neither onnx nor onnxruntime follows a link out of the folder.
    """
    if not file.folder:
        return file.read(), None
    folder, targets = file.folder.resolve(), {data.path: data.path.resolve() for data in file.data_files}
    if all(target == folder / path.relative_to(file.folder) for path, target in targets.items()):
        return file.read(), file.folder
    import onnx

    proto = onnx.load_model_from_string(file.read())
    root = Path(os.path.commonpath([target.parent for target in targets.values()]))
    for entry in _location_entries(proto.graph):
        entry.value = targets[file.folder / entry.value].relative_to(root).as_posix()
    return proto.SerializeToString(), root


def _location_entries(graph: Any) -> Iterator[Any]:
    return (e for tensor in stored_tensors(graph) for e in tensor.external_data if e.key == "location")


def _data_file(model_path: Path | None, location: str) -> MappedFile:
    if model_path is None:
        raise ModelError(f"its weights are in {location!r}; open the model by its path, beside that file")
    if Path(location).anchor or ".." in Path(location).parts:
        raise ModelError(f"its external data {location!r} lies outside the model's folder")
    path = model_path.parent / location
    if not path.is_file():
        raise ModelError(f"its external data {location!r} is missing; put that file beside the model")
    # In Hugging Face's cache, the model and its data are both links into one folder of blobs.
    if not any(
        map(path.resolve().is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))
    ):
        raise ModelError(
            f"its external data {location!r} is a link that leads outside the model's folder; "
            "put the file itself beside the model"
        )
    return MappedFile(path, path.stat())


def _hash_of(file: OnnxFile) -> str:
    digest = file.digest.copy()
    for data_file in file.data_files:
        with data_file.path.open("rb") as data:
            digest.update(hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()


def _constant_names(graph: Any) -> Iterator[str]:
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node if node.op_type == "Constant" for name in node.output)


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
