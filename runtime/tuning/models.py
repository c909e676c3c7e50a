"""`tune`, for a model file or a module."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from instrument import UsageError
from runtime.comparing.answers import Floors
from runtime.comparing.timing import OnProgress, no_progress
from runtime.errors import InputError, ModelError
from runtime.inputs.samples import random_samples, read_samples
from runtime.inputs.signature import format_specs, signatures_of
from runtime.model.graph import OnnxModel
from runtime.model.loading import load_model
from runtime.tuning.pytorch import subject_of
from runtime.tuning.results import Tuning
from runtime.tuning.runners import LiteRTRunner, OnnxRunner
from runtime.tuning.search import tune_subjects
from runtime.tuning.subject import Feeds, Subject
from runtime.tuning.trials import private_folder
from sinks.files import StrPath

_RANDOM_SAMPLES = 8
_DEFAULT = Floors()


def tune(
    model: Any,
    inputs: StrPath | Iterable[Any] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    min_cosine: float = _DEFAULT.cosine,
    min_same_answers: float = _DEFAULT.same_answers,
    min_sqnr_db: float | None = None,
    max_batch: int = 32,
    progress: OnProgress | None = None,
) -> Tuning:
    """Try the changes that could make a model faster, and return what each gained.

    `model` is an .onnx, .ort or .tflite file, or a torch.nn.Module. `inputs` is a file or folder of samples,
    or samples that are each a list of arrays, or a mapping of them by name. Without any, they are random.
    A module needs samples, each a tensor, a tuple of arguments or a mapping of keywords.
    `settings` say how a file is run today, such as {"threads": 1}; the rest are the engine's defaults.

    A change that alters answers must reach the minimums on samples that were held out. If the best needs
    a new model file, `out` gets it. After Ctrl-C, the best so far is returned.
    """
    with private_folder() as folder:
        if isinstance(model, str | os.PathLike):
            subject = subject_of_file(model, inputs, settings or {})
        elif settings:
            raise UsageError("a module is run with this thread's own settings; leave `settings` out")
        else:
            subject = subject_of(model, inputs, folder)
        return tune_subjects(
            [subject],
            out=out,
            overwrite=overwrite,
            floors=Floors(min_cosine, min_same_answers, min_sqnr_db),
            max_batch=max_batch,
            progress=progress or no_progress,
        )


def subject_of_file(
    path: StrPath, inputs: StrPath | Iterable[Any] | None, settings: Mapping[str, Any]
) -> Subject:
    """Describe a model file, with the first of its samples."""
    model = load_model(path)
    runner = OnnxRunner if isinstance(model, OnnxModel) else LiteRTRunner
    if Path(path).is_dir() or not (runner is OnnxRunner or _is_tflite(Path(path))):
        raise ModelError(f"{path} is not a file that an engine runs as it is; give an .onnx, .ort or .tflite")
    if unknown := sorted(settings.keys() - set(runner.SETTINGS)):
        raise UsageError(f"{path} has no setting {unknown[0]!r}; choose from {', '.join(runner.SETTINGS)}")
    signatures, key = signatures_of(model), settings.get("signature")
    if key not in signatures:
        raise UsageError(f"{path} has no signature {key!r}; `optap inspect` lists those that it has")
    signature, is_random = signatures[key], inputs is None
    if inputs is None:
        inputs = random_samples(signature.inputs, _RANDOM_SAMPLES)
    elif isinstance(inputs, str | os.PathLike):
        inputs = read_samples(inputs, signature.inputs, mixed=True)
    names = [spec.name if key else spec.tensor_name or spec.name for spec in signature.inputs]

    def feeds_of(sample: Any) -> Feeds:
        if not isinstance(sample, Mapping | Sequence):
            raise InputError(
                f"each sample must be a list with an array for each of {format_specs(signature.inputs)}"
            )
        arrays = signature.check([sample] if isinstance(sample, Mapping) else sample)
        return dict(zip(names, arrays, strict=True))

    subject = Subject(
        model.name, runner, Path(path).absolute(), settings, is_random=is_random, path=str(path)
    )
    return subject.with_first_of(map(feeds_of, inputs))


def _is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"
