"""Writes a changed model as a .tflite file that can take the place of the user's own, metadata included."""

from __future__ import annotations

import io
import re
import struct
import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np

from runtime.model.flatbuffer import Table
from runtime.model.graph import ABSENT, Model
from runtime.model.operator_versions import oldest_runtime, with_versions
from runtime.model.tflite_writer import write_tflite

_RUNTIME = "min_runtime_version"
_RUNTIME_BYTES = 16
_CONVERSION = "CONVERSION_METADATA"
_FOR_APPS = "TFLITE_METADATA"
_BUFFER_LOCATION = "buffer_location"
_BY_POSITION = "model_control_dependencies", "OfflineMemoryAllocation", "debug_metadata"
"""Optional entries that count operators or lay out tensors, and mislead a runtime once those differ."""

_FLOAT16, _DYNAMIC_RANGE, _FULL_INTEGER, _INT16 = range(1001, 1005)
_DAMAGE = struct.error, ValueError, TypeError, IndexError


def write_replacement(model: Model, original: Model) -> bytes:
    """Encode `model`, which was made from `original`, with the latter's labels, description and metadata.

    Operator versions and metadata are brought in line with what the model now holds.
    """
    model = with_versions(model)
    model = replace(model, metadata=_updated_metadata(model, original))
    return _with_zip(write_tflite(model, description=original.description), original.appended_zip)


def _with_zip(content: bytes, archive: bytes) -> bytes:
    """Append the archive, with its offsets counted from the start of the whole file as readers expect."""
    if not archive:
        return content
    file = io.BytesIO(content + archive)
    with zipfile.ZipFile(file, "a") as moved:
        # Setting the comment makes zipfile write the directory anew. The members are left as they are.
        moved.comment = moved.comment
    return file.getvalue()


def _updated_metadata(model: Model, original: Model) -> dict[str, bytes]:
    """Return the original's metadata as it holds for `model`. Entries of unknown meaning stay as they are."""
    metadata = dict(original.metadata)
    metadata.pop(_BUFFER_LOCATION, None)  # we write all weights inside the flatbuffer
    if _layout(model) != _layout(original):
        metadata = {name: value for name, value in metadata.items() if name not in _BY_POSITION}
    stated = tuple(map(int, re.findall(rb"\d{1,4}", metadata.get(_RUNTIME, b""))[:3]))
    release = ".".join(map(str, max(oldest_runtime(model), stated)))
    metadata[_RUNTIME] = release.encode().ljust(_RUNTIME_BYTES, b"\0")
    if _CONVERSION in metadata and _optimizations(model) != _optimizations(original):
        with suppress(*_DAMAGE):
            metadata[_CONVERSION] = _with_optimizations(metadata[_CONVERSION], _optimizations(model))
    if _FOR_APPS in metadata:
        with suppress(*_DAMAGE):
            metadata[_FOR_APPS] = _with_quantized_bounds(metadata[_FOR_APPS], model, original)
    return metadata


def _layout(model: Model) -> list[Any]:
    return [
        ([(op.type, op.inputs, op.outputs) for op in graph.operators], [t.size_bytes for t in graph.tensors])
        for graph in model.subgraphs
    ]


def _optimizations(model: Model) -> list[int]:
    """Return the converter's number for the kind of quantization that the model has, if it has one."""
    read = [graph.tensors[i] for graph in model.subgraphs for i in graph.consumers if i != ABSENT]
    activations = {t.element_type for t in read if t.quantization and not (t.is_constant or t.is_variable)}
    if activations:
        return [_INT16 if "int16" in activations else _FULL_INTEGER]
    if any(t.quantization for t in read):
        return [_DYNAMIC_RANGE]
    return [_FLOAT16] if any(t.is_constant and t.element_type == "float16" for t in read) else []


def _with_optimizations(content: bytes, optimizations: list[int]) -> bytes:
    """Give the converter's record a new table of options. Offsets point forwards, so it goes at the end."""
    root = Table.root(content)
    if not root.has(1):
        return content
    record, pointer, old = bytearray(content + bytes(-len(content) % 8)), root.place(1), root.table(1)
    builder = flatbuffers.Builder()
    modes = builder.CreateNumpyVector(np.array(optimizations, np.int32))
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(0, modes, 0)
    for slot in 1, 2, 3:  # whether custom and TensorFlow operators were allowed
        builder.PrependBoolSlot(slot, bool(old.number(slot, "B")), False)
    builder.Finish(builder.EndObject())
    options = builder.Output()
    struct.pack_into("<I", record, pointer, len(record) + struct.unpack_from("<I", options)[0] - pointer)
    return bytes(record + options)


def _with_quantized_bounds(content: bytes, model: Model, original: Model) -> bytes:
    """An input's or output's least and greatest values are stated as stored, so they follow its type."""
    record = bytearray(content)
    described = Table.root(content).tables(3)
    for table, graph, old in zip(described, model.subgraphs, original.subgraphs, strict=False):
        for slot, ports, old_ports in (2, graph.inputs, old.inputs), (3, graph.outputs, old.outputs):
            for port, index, old_index in zip(table.tables(slot), ports, old_ports, strict=False):
                tensor = graph.tensors[index]
                if not (port.has(5) and tensor.quantization) or old.tensors[old_index].quantization:
                    continue
                scale, zero_point = tensor.quantization.scale[0], tensor.quantization.zero_point[0]
                limits = np.iinfo(tensor.element_type)
                for bound in 0, 1:
                    places = port.table(5).places(bound, 4)
                    real = np.frombuffer(content, "<f4", len(places), places.start)
                    stored = np.clip(np.round(real / scale) + zero_point, limits.min, limits.max)
                    record[places.start : places.stop] = stored.astype("<f4").tobytes()
    return bytes(record)
