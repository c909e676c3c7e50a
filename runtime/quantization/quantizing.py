"""Turns a float model and its recorded ranges into a quantized file."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from instrument import OptapError, TensorKey, UsageError
from runtime.formats.loading import ModelSource, load_model
from runtime.graph.model import Model
from runtime.quantization.errors import QuantizationError
from runtime.quantization.formats import format_of
from runtime.quantization.ranges import Range, ranges_of_model
from runtime.quantization.recipe import SCHEMES, SCHEMES_WITH_RANGES, Recipe
from runtime.session import Session
from sinks import Recording, read_ranges
from sinks.files import StrPath, refuse_existing, written_atomically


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
    file_format = format_of(source)
    file_format.check(scheme, float_io)
    if unknown := set(keep_float) - {operator.index for _, operator in source.operators()}:
        raise UsageError(
            f"{source.name} has no operator {min(unknown)} to keep in float; see `optap inspect`"
        )
    own: dict[TensorKey, Range] = {}
    if scheme in SCHEMES_WITH_RANGES:
        recording = _recording(ranges, scheme)
        own = ranges_of_model(source, recording.ranges(rule), recording.hashes)
    kept = frozenset((graph.index, op.index) for graph, op in source.operators() if op.index in keep_float)
    with _root_logger_kept():
        content = file_format.quantize(Recipe(scheme, own, kept, float_io)).content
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
        return read_ranges(ranges)
    return read_ranges(list(ranges)) if isinstance(ranges, Sequence) else ranges


def _check_that_it_loads(content: bytes, scheme: str) -> None:
    try:
        with Session(content) as session:
            session.prepare()
    except OptapError as error:
        raise QuantizationError(
            f"the {scheme} model does not load ({error}); keep that operator in float or change scheme"
        ) from error
