"""What a .tflite file tells of the data that an input takes, and of the classes that an output scores."""

from __future__ import annotations

import io
import struct
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from runtime.model.flatbuffer import Table
from runtime.model.graph import Model, OnnxModel, Subgraph

PixelScale = tuple[tuple[float, ...], tuple[float, ...]]
"""The means and the deviations, for all channels or for each: a model takes (byte - mean) / deviation."""

# The numbers of fields and of kinds in TFLite's metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_CONTENT, _PROCESS_UNITS, _FILES = 3, 4, 6
_NORMALIZATION, _AUDIO, _AXIS_LABELS = 1, 4, 2
_MOST_LABEL_BYTES = 1 << 22

# Trained filters answer their input with values of about 1, so those made for bytes are about 0.02 long.
_LONGEST_FILTER_FOR_BYTES = 0.5


@dataclass(frozen=True)
class Metadata:
    """What is known of one input or output, beyond its type and shape."""

    pixel_scale: PixelScale | None = None
    sample_rate: int | None = None
    class_names: tuple[str, ...] = ()
    needs_small_values: bool = False
    """Whether the weights that read this input are far too large for bytes from 0 to 255."""
    hides_scale: bool = False
    """Whether neither metadata nor weights can be read for the scale that it takes, as in an ONNX model."""


def metadata_of(model: Model, subgraph: Subgraph) -> dict[int, Metadata]:
    """Return the metadata of each input and output, by the tensor's index. What is damaged is left out."""
    found = dict.fromkeys(
        (*subgraph.inputs, *subgraph.outputs), Metadata(hides_scale=isinstance(model, OnnxModel))
    )
    if content := model.metadata.get("TFLITE_METADATA"):
        with suppress(ValueError, LookupError, TypeError, struct.error):
            described = Table.root(content).tables(_SUBGRAPHS)[subgraph.index]
            for field, indexes in (_INPUTS, subgraph.inputs), (_OUTPUTS, subgraph.outputs):
                for index, table in zip(indexes, described.tables(field), strict=False):
                    names = _class_names(table, model.appended_zip)
                    found[index] = Metadata(_pixel_scale(table, content), _sample_rate(table), names)
    for index in subgraph.inputs:
        found[index] = replace(found[index], needs_small_values=_needs_small_values(subgraph, index))
    return found


def _pixel_scale(table: Table, content: bytes) -> PixelScale | None:
    for unit in table.tables(_PROCESS_UNITS):
        if unit.number(0, "B") == _NORMALIZATION:
            means, deviations = (
                tuple(struct.unpack_from("<f", content, at)[0] for at in unit.table(1).places(field, 4))
                for field in (0, 1)
            )
            if len(means) == len(deviations) > 0 and all(deviations):
                return means, deviations
    return None


def _sample_rate(table: Table) -> int | None:
    if table.has(_CONTENT) and table.table(_CONTENT).number(0, "B") == _AUDIO:
        return table.table(_CONTENT).table(1).number(0, "<I") or None
    return None


def _class_names(table: Table, archive: bytes) -> tuple[str, ...]:
    for file in table.tables(_FILES):
        if file.number(2, "b") == _AXIS_LABELS:
            # zipfile and each decompressor have errors of their own, and none may keep a model from serving.
            with suppress(Exception), zipfile.ZipFile(io.BytesIO(archive)).open(file.text(0)) as labels:
                return tuple(labels.read(_MOST_LABEL_BYTES).decode().splitlines())
    return ()


def _needs_small_values(subgraph: Subgraph, index: int) -> bool:
    reader = next((operator for operator in subgraph.operators if index in operator.inputs), None)
    if reader is None or reader.type != "CONV_2D" or len(reader.inputs) < 2:
        return False
    weights = subgraph.stored_input(reader.inputs[1])
    filters = weights.data if weights else None
    if (
        filters is None
        or filters.dtype.kind != "f"
        or filters.shape[3:] not in ((1,), (3,))
        or not filters.size
    ):
        return False
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(filters.reshape(len(filters), -1).astype(np.float64), axis=1)
        return bool(lengths.mean() > _LONGEST_FILTER_FOR_BYTES)
