"""The files of a trainer: its checkpoint, an .npz of plain arrays, and the model with its new weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.errors import ModelError
from runtime.inputs.samples import read_arrays
from runtime.model.graph import Array, MappedFile, Operator, Tensor
from runtime.model.shipping import write_replacement
from runtime.training.graph import TrainingGraph
from runtime.training.step import TrainingState
from sinks import FormatError
from sinks.files import StrPath, written_atomically

FORMAT_VERSION = 1


def save_checkpoint(
    path: StrPath, trained: TrainingGraph, state: TrainingState, optimizer: str, *, overwrite: bool
) -> None:
    arrays = {f"tensor_{i}": np.stack([w, *state.moments.get(i, ())]) for i, w in state.weights.items()}
    labels = {"version": FORMAT_VERSION, "fingerprint": trained.fingerprint(), "optimizer": optimizer}
    with written_atomically(path, overwrite=overwrite, private=True) as draft, draft.open("wb") as file:
        np.savez(file, **labels, steps=state.steps, **arrays)  # type: ignore[arg-type]


def load_checkpoint(path: StrPath, trained: TrainingGraph, optimizer: str) -> TrainingState:
    """Load a state for the graph's weights. Raise FormatError for another trainer's file."""
    try:
        file = read_arrays(Path(path))
        if file["version"] > FORMAT_VERSION:
            raise FormatError(f"{path} is a checkpoint of version {file['version']}; upgrade optap")
        if file["fingerprint"] != trained.fingerprint() or file["optimizer"] != optimizer:
            raise FormatError(f"{path} is of another model, choice of operators or optimizer")
        weights, moments = {}, {}
        for i, old in trained.weights.items():
            stack = file[f"tensor_{i}"].astype(np.float32).reshape(-1, *old.shape)
            weights[i], moments[i] = stack[0], tuple(stack[1:])
        return TrainingState(weights, moments, int(file["steps"]))
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(f"{path} is not a whole optap checkpoint") from error


def as_tflite(trained: TrainingGraph, weights: Mapping[int, Array], *, float16: bool = False) -> bytes:
    """Encode the model with new `weights`.

    Other weights stay as compact as the original had them. New ones are float32, except that with `float16`
    those that were float16 are rounded to it again.
    """
    original, (graph,) = trained.original, trained.model.subgraphs
    tensors, operators = list(graph.tensors), list(graph.operators)
    for i, values in weights.items():
        tensors[i] = Tensor.constant(tensors[i].name, values)
    read = {*graph.outputs, *(i for operator in operators for i in operator.inputs)}
    for operator in _compact_weights(trained):
        (stored,), (widened,) = operator.inputs, operator.outputs
        if widened in weights:
            if not float16 or tensors[stored].dtype != np.float16:
                continue
            # A tensor of its own, since the stored one may also feed weights that were not trained.
            tensors.append(Tensor.constant(tensors[stored].name, _rounded(weights[widened])))
            operator = replace(operator, inputs=(len(tensors) - 1,))
        if widened in read:
            tensors[widened] = original.subgraphs[0].tensors[widened]
            operators.append(operator)
            read.update(operator.inputs)
    graph = replace(
        graph,
        tensors=tuple(t if i in read else replace(t, buffer=None) for i, t in enumerate(tensors)),
        operators=tuple(sorted(operators, key=lambda operator: operator.index)),
    )
    return write_replacement(replace(trained.model, subgraphs=(graph,)), original)


def _compact_weights(trained: TrainingGraph) -> list[Operator]:
    """Return the operators that widen float16 or integer constants to float32."""
    tensors, operators = trained.model.subgraphs[0].tensors, trained.original.subgraphs[0].operators
    return [op for op in operators if op.type == "DEQUANTIZE" and tensors[op.outputs[0]].is_constant]


def growth_warning(trained: TrainingGraph, weights: Mapping[int, Array], size_bytes: int) -> str | None:
    """Say why a file of that size is larger than the original, if float32 weights made it notably so."""
    tensors, content = trained.model.subgraphs[0].tensors, trained.original.content
    stored = [tensors[op.inputs[0]] for op in _compact_weights(trained) if op.outputs[0] in weights]
    old_bytes = content.status.st_size if isinstance(content, MappedFile) else len(content or b"")
    if not stored or size_bytes < 1.05 * old_bytes:
        return None
    before = f", up from {old_bytes:,}" if old_bytes else ""  # it did not come from a .tflite file
    was_float16 = any(tensor.dtype == np.float16 for tensor in stored)
    cure = (
        "pass --float16 (float16=True in Python) to round them again" if was_float16 else "quantize it again"
    )
    return f"the trained weights are now float32, so the model takes {size_bytes:,} bytes{before}; {cure}"


def _rounded(values: Array) -> Array:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise ModelError("a trained weight is too large for float16; export the model as float32")
    return values.astype(np.float16)
