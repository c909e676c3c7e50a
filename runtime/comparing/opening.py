"""Makes two sides, lined up, of whatever `compare` was given: sessions, files or PyTorch modules."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from runtime.comparing.side import Inputs, Side, line_up, pair_outputs, real_samples
from runtime.config.settings import Config
from runtime.errors import InputError, ModelError, ModelSourceError
from runtime.model.graph import Array
from runtime.session import Session


@contextmanager
def opened_sides(
    a: Any, b: Any, inputs: Inputs, signature: str | None
) -> Iterator[tuple[Side, Side, Iterator[list[Array]]]]:
    """Yield both sides and their samples. Afterwards files are closed, and modules are as they were."""
    with ExitStack() as stack:
        models = [_opened(model, stack) for model in (a, b)]
        files = [Side(model, signature) if isinstance(model, Session) else None for model in models]
        specs = next((side.inputs for side in files if side), ())
        example = None
        if not isinstance(inputs, str | os.PathLike):
            example, inputs = _peeked(iter(inputs))
        sides = []
        for given, model, side in zip((a, b), models, files, strict=True):
            if side is None:
                from runtime.comparing.module_side import ModuleSide, left_as_it_was

                stack.enter_context(left_as_it_was(model))
                name = type(model).__name__ if model is given else Path(given).stem
                side = ModuleSide(model, name, specs, example)
            sides.append(side)
        first, second = sides
        line_up(first, second)
        sample, samples = _peeked(real_samples(inputs, first, second))
        pair_outputs(first, second, sample)
        yield first, second, samples


def _peeked(samples: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    for sample in samples:
        return sample, itertools.chain([sample], samples)
    raise InputError("there is no sample to compare with; give at least one")


def _opened(model: Any, stack: ExitStack) -> Any:
    """Return a Session or a module. Whoever has a module or an InferenceSession has loaded its library."""
    torch, onnxruntime = map(sys.modules.get, ("torch", "onnxruntime"))
    if isinstance(model, Session) or (torch and isinstance(model, torch.nn.Module)):
        return model
    if onnxruntime and isinstance(model, onnxruntime.InferenceSession):
        config = Config(onnx_options=model.get_session_options(), providers=model.get_providers())
        return stack.enter_context(Session(model._model_path or model._model_bytes, config))
    if not isinstance(model, str | os.PathLike | bytes):
        raise ModelSourceError(
            "compare takes a Session, a model's path, an onnxruntime.InferenceSession or a torch.nn.Module, "
            f"not {type(model).__name__!r}"
        )
    if isinstance(model, bytes) or Path(model).suffix.lower() != ".pt2":
        return stack.enter_context(Session(model))
    try:
        from runtime.comparing.module_side import load_program
    except ImportError as error:
        raise ModelError(f"{model} needs PyTorch; install the version that wrote it ({error})") from error
    return load_program(Path(model))
