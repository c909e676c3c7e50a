"""The graph that onnxruntime really runs, after its fusions."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.engines.onnxruntime.opener import Opener
from runtime.formats.onnx_reader import nested_graphs
from runtime.graph.model import OnnxFile


@contextmanager
def optimised_model(opener: Opener, file: OnnxFile) -> Iterator[tuple[Any, Path]]:
    """Its ModelProto, and the temporary folder that holds its weights."""
    import onnx

    with tempfile.TemporaryDirectory(prefix="optap-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimised.onnx")
        opener.open(file, save_optimised_as=path)
        yield onnx.load(path, load_external_data=False), path.parent


def names_read_by(node: Any) -> list[str]:
    """Its inputs, then what its branches or body read from the scopes around them."""
    names = list(node.input)
    for _, graph in nested_graphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read_by(inner)]
        names += [name for name in (*read, *(value.name for value in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]
