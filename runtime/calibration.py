"""Records a model's ranges on inputs that are at hand."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import sinks
from instrument import MinMaxRecorder, UsageError
from runtime.engines.base import GraphEngine
from runtime.engines.onnxruntime.dataflow import quantized_activations
from runtime.errors import InferenceError, InputError
from runtime.inputs.signature import Signature, format_shape, format_specs
from runtime.model.graph import Array, Model, OnnxModel
from runtime.session import Session, served_model
from sinks.files import StrPath
from sinks.text import counted

_log = logging.getLogger("optap")


def calibrate(
    session: Session,
    samples: Iterable[Sequence[Array]],
    out: StrPath,
    *,
    signature: str | None = None,
    append: bool = False,
) -> int:
    """Run each sample, a list of inputs, and write each tensor's minimum and maximum to the file `out`.

    Return the number of runs. Unless it is to `append`, a recording that was there is renamed, as in
    `out.old1`. After an error, such as a run that cannot be recorded, `out` is as it was. A warning is
    logged if there are no samples, or if some hold no finite number. A quantized model is refused.
    """
    from sinks.minmax.writer import RangesDraft

    _refuse_quantized(session)
    hashes = dict(enumerate(model.hash for model in served_model(session).current().descriptions))
    with RangesDraft(out, hashes, append=append) as draft:
        runs = _record(session, samples, draft.path, signature)
        if not runs and draft.has_predecessor and not append:
            raise InputError(f"there were no samples, so {out} still holds its earlier ranges")
        aside = draft.install()
    if not runs:
        _log.warning("there were no samples, so no ranges were added to %s", out)
    if aside:
        _log.warning(
            "the earlier ranges in %s are now in %s; to add to them, pass --append (in Python, append=True)",
            *(out, aside),
        )
    return runs


def _record(session: Session, samples: Iterable[Sequence[Array]], out: StrPath, signature: str | None) -> int:
    entry, number, blank = session.signature(signature), 0, 0
    with sinks.MinMaxSink(out, on_full="block") as sink, session.attach(MinMaxRecorder(sink)) as tap:
        for number, sample in enumerate(samples, 1):
            if tap.error:
                break
            arrays = _checked(sample, number, entry)
            blank += _is_blank(arrays)
            try:
                session.run(*arrays, signature=signature)
            except InferenceError as error:
                if all(array.size for array in arrays):
                    raise
                raise InferenceError(f"sample {number} has an empty input, and {error}") from error
    if failure := tap.error or sink.statistics().error:
        raise failure
    if blank:
        _log.warning(
            "%s of %s gave an input no usable range: it is empty, or all NaN or infinity",
            f"{blank:,}",
            counted(number, "sample"),
        )
    return tap.runs


def _refuse_quantized(session: Session) -> None:
    """Prepare the session. A package is refused only if none of its models is in float."""
    engines = served_model(session).current().package.engines
    models = [engine.model for engine in engines if isinstance(engine, GraphEngine)]
    if len(models) == len(engines) and all(map(_has_quantized_activations, models)):
        raise UsageError(
            f"{models[0].name} is already quantized, so it has no float ranges to record;"
            " calibrate the float model that it was made from"
        )


def _has_quantized_activations(model: Model) -> bool:
    if isinstance(model, OnnxModel):
        return bool(quantized_activations(model))
    outputs = (subgraph.tensors[i] for subgraph, operator in model.operators() for i in operator.outputs)
    return any(tensor.is_quantized for tensor in outputs)


def _checked(sample: Any, number: int, entry: Signature) -> Sequence[Array]:
    """Return the sample as checked arrays. A single array is accepted if its rows are the inputs."""
    is_iterable = isinstance(sample, Iterable) and getattr(sample, "ndim", None) != 0
    values = tuple(sample) if is_iterable else ()
    try:
        return entry.check(values)
    except InputError as error:
        is_bare = not is_iterable or isinstance(sample, np.ndarray | Mapping)
        if not is_bare and len(values) == len(entry.inputs) and not any(map(_is_list, values)):
            raise InputError(f"sample {number}: {error}") from error
        raise InputError(
            f"sample {number} is {_described(sample)}, but must be a list with one array for each input:"
            f" {format_specs(entry.inputs)}; give samples as [[x1], [x2], ...]"
        ) from error


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {format_shape(value.shape)}"
    if _is_list(value) and value:
        return f"a list of {counted(len(value), 'item')}, the first {_described(value[0])}"
    return "an empty list" if _is_list(value) else f"of type {type(value).__name__}"


def _is_blank(arrays: Sequence[Array]) -> bool:
    """Tell whether a sample gives no range. One empty input among others, such as a new cache, is fine."""
    filled = [array for array in arrays if array.size]
    is_empty = bool(arrays) and not filled
    return is_empty or any(array.dtype.kind == "f" and not np.isfinite(array).any() for array in filled)
