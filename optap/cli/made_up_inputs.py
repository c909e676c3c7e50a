"""Random inputs for a command that was given none, in the shapes of `--shape`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from runtime import InferenceError, InputError, Session, TensorSpec
from runtime.inputs import format_shape, random_samples

Shape = tuple[int, ...]

_SAMPLES = 8
_MAX_SIZE_DIGITS = 18


def refuse_shape_with_inputs(inputs: object, shape_options: Sequence[str] | None) -> None:
    if inputs and shape_options:
        raise InputError("--shape is for random inputs, and --inputs have their own shapes; give only one")


def made_up_samples(
    session: Session, signature: str | None, shape_options: Sequence[str]
) -> tuple[list[list[NDArray[Any]]], str]:
    """Return random samples and a line that describes them. The first is run, to check that they work."""
    specs = session.signature(signature).inputs
    shapes = dict(_parse_shape(text, specs) for text in shape_options)
    described = _describe(specs, shapes)
    advice = "Give real ones with --inputs" + ", or sizes with --shape" * any(map(_is_dynamic, specs))
    try:
        samples = random_samples([replace(s, shape=shapes.get(s, s.shape)) for s in specs], _SAMPLES)
    except (MemoryError, ValueError) as error:  # numpy's two ways to refuse a size
        raise InputError(f"random inputs are too large to make: {described}") from error
    try:
        session.run(*samples[0], signature=signature)
    except InferenceError as error:
        raise InputError(f"the model refuses random inputs: {described}. {advice} ({error})") from error
    return samples, f"Inputs were random: {described}. {advice}."


def _parse_shape(text: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, Shape]:
    name, equals, sizes = text.rpartition("=")
    listing = ", ".join(f"{spec.name!r} ({spec})" for spec in specs) or "no inputs"
    if not equals and len(specs) != 1:
        raise InputError(f"--shape {text} needs an input's name, as NAME={text}; the model takes {listing}")
    named = [s for s in specs if s.name == name] or [s for s in specs if s.tensor_name == name]
    if equals and not named:
        raise InputError(f"--shape {text}: there is no input {name!r}; the model takes {listing}")
    spec = named[0] if equals else specs[0]
    words = sizes.strip("[]() ").replace(",", " ").split()
    if not all(word.isdecimal() and len(word) <= _MAX_SIZE_DIGITS for word in words):
        raise InputError(f"--shape {text}: give whole numbers with commas between them, as in 1,128")
    shape = tuple(map(int, words))
    if not spec.fits(shape):
        raise InputError(f"--shape {text} does not fit input {spec.name!r}, which is {spec}")
    return spec, shape


def _describe(specs: Sequence[TensorSpec], shapes: Mapping[TensorSpec, Shape]) -> str:
    def one(spec: TensorSpec) -> str:
        guess = f" (a guess for {spec})" if _is_dynamic(spec) and spec not in shapes else ""
        return f"{spec.name!r} {format_shape(shapes.get(spec, spec.shape))}{guess}"

    return ", ".join(map(one, specs)) or "none"


def _is_dynamic(spec: TensorSpec) -> bool:
    return not spec.has_rank or -1 in spec.shape_signature
