"""The graph that onnxruntime really runs, after its fusions."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from runtime.engines.onnxruntime.opener import WEIGHTS_FILE, Opener
from runtime.formats.onnx_weights import densify, nested_graphs, stored_tensors
from runtime.graph.model import OnnxFile


class Optimised(NamedTuple):
    """A session, with the graph that it runs."""

    session: Any
    proto: Any
    folder: Path
    """The temporary folder that holds the graph's weights."""

    def fingerprint(self) -> list[bytes]:
        """Return what is equal for two sessions only if they run the same kernels on the same weights."""
        graph = type(self.proto.graph)()
        graph.CopyFrom(self.proto.graph)
        for tensor in stored_tensors(graph):
            place = {entry.key: entry.value for entry in tensor.external_data}
            # onnxruntime may leave the weights of the user's own data files where they are.
            if place.get("location") == WEIGHTS_FILE:
                with (self.folder / WEIGHTS_FILE).open("rb") as file:
                    file.seek(int(place.get("offset", 0)))
                    tensor.raw_data = hashlib.sha256(file.read(int(place.get("length", -1)))).digest()
                tensor.ClearField("external_data")
        for node in graph.node:
            node.ClearField("name")
            node.attribute.sort(key=lambda attribute: attribute.name)
        return sorted(part.SerializeToString() for part in (*graph.node, *graph.initializer))


@contextmanager
def optimised_model(opener: Opener, file: OnnxFile, addition: bytes = b"") -> Iterator[Optimised]:
    """Open a session that saves its graph. The session may be kept after the `with` block."""
    import onnx

    with tempfile.TemporaryDirectory(prefix="optap-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimised.onnx")
        session = opener.open(file, addition=addition, save_optimised_as=path)
        proto = onnx.load(path, load_external_data=False)
        densify(proto.graph, path.parent)
        yield Optimised(session, proto, path.parent)


def names_read_by(node: Any) -> list[str]:
    """Its inputs, then what its branches or body read from the scopes around them."""
    names = list(node.input)
    for _, graph in nested_graphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read_by(inner)]
        names += [name for name in (*read, *(value.name for value in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]
