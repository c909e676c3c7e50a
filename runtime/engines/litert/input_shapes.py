"""Asks LiteRT's native objects what shapes their inputs have now."""

from __future__ import annotations

from typing import Any

Shapes = tuple[tuple[int, ...], ...]


def interpreter_shapes(native: Any, subgraph: int = 0) -> Shapes:
    """The first subgraph's inputs are in the model's order, and those of another in its signature's."""
    tensors = native.InputIndices().tolist() if not subgraph else []
    for key, signature in native.GetSignatureDefs().items() if subgraph else ():
        if native.GetSubgraphIndexFromSignature(key) == subgraph:
            tensors = signature["inputs"].values()
    return tuple(tuple(native.TensorSize(tensor, subgraph).tolist()) for tensor in tensors)


def compiled_model_shapes(native: Any, signature: int | str = 0) -> Shapes:
    """`signature` is an index or a key."""
    index = native.GetSignatureIndex(signature) if isinstance(signature, str) else signature
    entry = native.GetSignatureByIndex(index)
    details = native.GetInputTensorDetails(entry["key"])
    return tuple(tuple(details[name]["shape"]) for name in entry["inputs"])
