"""Opens a model from a path or from bytes."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from runtime.errors import ModelError
from runtime.formats.dialect import tflite_dialect
from runtime.formats.flatbuffer_reader import read_flatbuffer
from runtime.graph.model import Model
from runtime.graph.validation import validate

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


def load_model(source: ModelSource) -> Model:
    """A file is read whole, so replacing it later does not disturb a session."""
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_model(bytes(source), "model", "the model's bytes")
    path = Path(source)
    return parse_model(path.read_bytes(), path.stem, str(path))


def parse_model(content: bytes, name: str, origin: str) -> Model:
    """`origin` says in errors where the bytes came from."""
    try:
        if content[4:8] != b"TFL3":
            raise ModelError("it is not a .tflite model")
        model = read_flatbuffer(content, tflite_dialect())
        validate(model)
    except ModelError as error:
        raise ModelError(f"cannot open {origin}: {error}") from error.__cause__
    return replace(model, name=name, hash=hashlib.sha256(content).hexdigest(), content=content)
