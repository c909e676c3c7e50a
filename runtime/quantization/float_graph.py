"""Checks a float model, and puts it in the form that a quantizer needs."""

from __future__ import annotations

from dataclasses import replace

from runtime.engines.litert.engine import LiteRtEngine
from runtime.model.graph import Model, Subgraph, Tensor
from runtime.model.tflite_writer import write_tflite
from runtime.quantization.errors import QuantizationError
from runtime.session import Session, served_model


def refuse_quantized(model: Model) -> None:
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.quantization and tensor.quantization.scale.size and "int" in tensor.element_type:
                raise QuantizationError(
                    f"{model.name} is already quantized ({tensor.name!r} is {tensor.element_type});"
                    " give its float original"
                )


def tflite_bytes(model: Model) -> bytes:
    return model.content if isinstance(model.content, bytes) else write_tflite(model)


def uniquely_named(model: Model) -> Model:
    """Append its index to each empty or repeated tensor name, since quantizers address tensors by name."""
    taken = {""}
    subgraphs = []
    for subgraph in model.subgraphs:
        tensors = []
        for index, tensor in enumerate(subgraph.tensors):
            name = tensor.name
            while name in taken:
                name += f"#{subgraph.index}.{index}"
            taken.add(name)
            tensors.append(replace(tensor, name=name))
        subgraphs.append(replace(subgraph, tensors=tuple(tensors)))
    return replace(model, subgraphs=tuple(subgraphs), content=None)


def with_constants_folded(model: Model) -> Model:
    """Return the graph as it is served and recorded, in which float16 weights are float32 constants."""
    with Session(tflite_bytes(model)) as session:
        (engine,) = served_model(session).current().package.engines
        assert isinstance(engine, LiteRtEngine)
        folded = engine.folded
    return replace(model, subgraphs=tuple(map(_without_unread_weights, folded.subgraphs)), content=None)


def _without_unread_weights(subgraph: Subgraph) -> Subgraph:
    used = {*subgraph.consumers, *subgraph.outputs}
    tensors = tuple(
        Tensor(tensor.name, "float32", ()) if tensor.is_constant and index not in used else tensor
        for index, tensor in enumerate(subgraph.tensors)
    )
    return replace(subgraph, tensors=tensors)
