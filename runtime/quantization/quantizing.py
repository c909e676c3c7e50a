"""Turns a float model and its recorded ranges into a quantized file."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import sinks
from instrument.errors import OptapError, UsageError
from instrument.tensors import TensorKey
from runtime.formats.loading import ModelSource, load_model
from runtime.graph.model import Model
from runtime.quantization.errors import QuantizationError
from runtime.quantization.float_graph import refuse_quantized, uniquely_named, with_constants_folded
from runtime.quantization.litert import quantize_with_litert, require_quantizer
from runtime.quantization.onnx_qdq import quantize_onnx, refuse_quantized_onnx
from runtime.quantization.ranges import Range, ranges_by_name, ranges_of_model
from runtime.session import Session
from sinks.files import StrPath, refuse_existing, written_atomically

if TYPE_CHECKING:
    from sinks.minmax.reader import Recording

SCHEMES = ("int8", "int16", "weight-only")


def quantize(
    model: ModelSource | Model,
    ranges: StrPath | Sequence[StrPath] | Recording | None,
    out: StrPath,
    *,
    scheme: str = "int8",
    rule: str = "percentile",
    keep_float: Collection[int] = (),
    float_io: bool = True,
    overwrite: bool = False,
) -> Path:
    """Write the model, quantized, to the file `out`. Nothing is written unless the result loads.

    `ranges` is one or more recorded files; the weight-only scheme needs none. `keep_float` holds the
    indexes of operators to leave as they are, in every subgraph that has such an index.

    An ONNX model gives an ONNX file, and takes only int8 with `float_io`; any other gives a .tflite file.
    """
    if scheme not in SCHEMES:
        raise UsageError(f"there is no scheme {scheme!r}; choose one of {', '.join(SCHEMES)}")
    refuse_existing(out, overwrite)
    source = model if isinstance(model, Model) else load_model(model)
    if source.onnx:
        refuse_quantized_onnx(source)
    else:
        require_quantizer()
        refuse_quantized(source)
    if unknown := set(keep_float) - {operator.index for _, operator in source.operators()}:
        raise UsageError(
            f"{source.name} has no operator {min(unknown)} to keep in float; see `optap inspect`"
        )
    if source.onnx and (scheme != "int8" or not float_io):
        raise UsageError("an ONNX model can be quantized only to int8, with float inputs and outputs")
    own: dict[TensorKey, Range] = {}
    if scheme != "weight-only":
        recording = _recording(ranges, scheme)
        own = ranges_of_model(source, recording.ranges(rule), recording.hashes)
    with _root_logger_kept():
        if source.onnx:
            content = quantize_onnx(source, own, keep_float)
        else:
            graph = uniquely_named(with_constants_folded(source))
            named = {} if scheme == "weight-only" else ranges_by_name(graph, own)
            content = quantize_with_litert(
                graph, named, scheme=scheme, keep_float=keep_float, float_io=float_io
            )
    _check_that_it_loads(content, scheme)
    with written_atomically(out, overwrite=overwrite) as draft:
        draft.write_bytes(content)
    return Path(out)


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Both quantizers call `logging.info`, which gives a root logger that has no handler one for good."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        yield
    finally:
        root.removeHandler(placeholder)


def _recording(ranges: StrPath | Sequence[StrPath] | Recording | None, scheme: str) -> Recording:
    if not ranges:
        raise UsageError(f"{scheme} needs ranges; record them with `optap calibrate`, or choose weight-only")
    if isinstance(ranges, str | os.PathLike):
        return sinks.read_ranges(ranges)
    return sinks.read_ranges(list(ranges)) if isinstance(ranges, Sequence) else ranges


def _check_that_it_loads(content: bytes, scheme: str) -> None:
    try:
        with Session(content) as session:
            session.prepare()
    except OptapError as error:
        raise QuantizationError(
            f"the {scheme} model does not load ({error}); keep that operator in float or change scheme"
        ) from error
