"""For the commands that run a model: the options of its engine, its session, and random inputs."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray

from optap.cli.options import option_group
from runtime import Config, InferenceError, InputError, Session, TensorSpec
from runtime.inputs import format_shape, random_samples

Shape = tuple[int, ...]

_SAMPLES = 8
_MAX_SIZE_DIGITS = 18


def _repeated(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Engine (each may be repeated)")


def _config(
    threads: Annotated[
        str | None,
        typer.Option(metavar="N|auto", help="How many threads the engine may use; auto leaves that to it."),
    ] = None,
    provider: Annotated[
        list[str] | None, _repeated("NAME[:KEY=VALUE,...]", "An onnxruntime execution provider.")
    ] = None,
    onnx_option: Annotated[
        list[str] | None, _repeated("KEY=VALUE", "An onnxruntime session option or config entry.")
    ] = None,
    custom_ops: Annotated[
        list[str] | None, _repeated("LIBRARY", "A library of custom operators for onnxruntime.")
    ] = None,
    delegate: Annotated[list[str] | None, _repeated("LIBRARY[:KEY=VALUE,...]", "A LiteRT delegate.")] = None,
) -> Config:
    """Make the settings from the command's options and, beneath them, the OPTAP_ variables."""
    given: dict[str, Any] = {
        "threads": threads,
        "providers": provider or None,
        "onnx_options": ";".join(onnx_option or ()) or None,
        "custom_op_libraries": custom_ops or None,
        "delegates": delegate or None,
    }
    return Config.from_env(**{name: value for name, value in given.items() if value is not None})


with_engine_options = option_group("config", _config)


def open_session(model: Path, config: Config) -> Session:
    """Open and prepare a session, so that a model that cannot run is refused before anything is written."""
    session = Session(model, config)
    session.prepare()
    return session


def config_of_each(models: Sequence[Path], config: Config) -> list[Config]:
    """Of settings that several models share, give those of one engine only to the models that it runs."""
    given = {name for name in Config.field_names() if config.origin(name) != "default"} - {"threads"}
    if len(set(models)) == 1 or not given:
        return [config] * len(models)
    foreign = []
    for model in models:
        with Session(model) as session:
            foreign.append(session.foreign_settings)
    return [config.without(names - frozenset.intersection(*foreign)) for names in foreign]


def refuse_shape_with_inputs(inputs: object, shape_options: Sequence[str] | None) -> None:
    if inputs and shape_options:
        raise InputError("--shape is for random inputs, and --inputs have their own shapes; give only one")


def random_inputs(
    session: Session, signature: str | None, shape_options: Sequence[str]
) -> tuple[list[list[NDArray[Any]]], str]:
    """Return random samples and a line that describes them. The first is run, to check that they work."""
    specs = session.signature(signature).inputs
    given = dict(_parse_shape(text, specs) for text in shape_options)
    # Inputs that are declared alike, as token ids and their mask are, usually need the same sizes.
    alike = {spec.shape_signature: shape for spec, shape in given.items() if spec.has_rank}
    shapes = {spec: given.get(spec, alike.get(spec.shape_signature, spec.shape)) for spec in specs}
    described = _describe(shapes, given)
    advice = "Give real ones with --inputs" + ", or sizes with --shape" * any(map(_is_dynamic, specs))
    try:
        samples = random_samples([replace(s, shape=shapes[s]) for s in specs], _SAMPLES)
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


def _describe(shapes: Mapping[TensorSpec, Shape], given: Container[TensorSpec]) -> str:
    def one(spec: TensorSpec) -> str:
        guess = f" (a guess for {spec})" if _is_dynamic(spec) and spec not in given else ""
        return f"{spec.name!r} {format_shape(shapes[spec])}{guess}"

    return ", ".join(map(one, shapes)) or "none"


def _is_dynamic(spec: TensorSpec) -> bool:
    return not spec.has_rank or -1 in spec.shape_signature
