"""Where and how an ONNX graph stores its weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.model.graph import MappedFile, OnnxFile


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


def data_files_of(graph: Any, model_path: Path | None) -> tuple[MappedFile, ...]:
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
