"""Opens a model or a package, from a path or from bytes. The content tells the format, not the name."""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from instrument import UsageError
from runtime.errors import ModelError
from runtime.model.flatbuffer import circle_dialect, tflite_dialect
from runtime.model.flatbuffer_reader import read_flatbuffer
from runtime.model.foreign import foreign_format
from runtime.model.graph import MappedFile, Model, OnnxModel
from runtime.model.nnpackage import PackageFiles, Wiring
from runtime.model.onnx_reader import is_onnx, read_onnx
from runtime.model.ort_reader import is_ort, read_ort

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview

FORMATS = ".tflite, .circle, .onnx, .ort or nnpackage"

_MAX_ONNX_BYTES = 2**31
_ZIP_MAGIC = b"PK\3\4"
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class ModelFile:
    """One model's file, as an engine is offered it."""

    name: str
    """The file's name without its suffix, or "model" if it came as bytes."""
    content: Any
    """Its bytes or, with `Config.use_mmap`, a read-only map of them."""
    path: Path | None = None
    mapped: MappedFile | None = None


class ModelFiles:
    """Opening reads only a package's `settings`, since they bear on how its models are loaded."""

    def __init__(self, source: ModelSource) -> None:
        self._source = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else Path(source)
        self._package: PackageFiles | None = None
        if isinstance(self._source, bytes):
            self._origin, self._name = "the model's bytes", "model"
            archive: Any = self._source.startswith(_ZIP_MAGIC) and io.BytesIO(self._source)
        else:
            self._origin, self._name = str(source), self._source.name
            archive = (self._source.is_dir() or _is_zip(self._source)) and self._source
        if archive:
            with self.naming_the_origin():
                self._package = PackageFiles(archive)
        self.settings = self._package.settings if self._package else {}

    def read(self, *, use_mmap: bool = False) -> list[ModelFile]:
        """Unless it is mapped, a file is read whole, so changing it later does not disturb a session."""
        members = self._package.members() if self._package else [(self._source, self._name)]
        return [_read(source, name, use_mmap) for source, name in members]

    def wiring(self, signatures: Sequence[Any]) -> Wiring | None:
        """Return how the models are connected, given each one's default Signature; None for a lone model."""
        return self._package.wiring(signatures) if self._package else None

    @contextmanager
    def naming_the_origin(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, UsageError) as error:
            cause = foreign_format(self._source) or error
            raise ModelError(f"cannot open {self._origin}: {cause}") from error.__cause__


def load_model(source: ModelSource) -> Model:
    """Read a model in one of the built-in formats, for work that takes one model and not several."""
    files = ModelFiles(source)
    with files.naming_the_origin():
        file, *others = files.read()
        model = read_litert_model(file) or read_onnx_model(file)
        if model is None:
            raise unknown_format(file)
    if others:
        raise ModelError("this takes a single model, not a package of several; give one of its files")
    return model


def read_litert_model(file: ModelFile) -> Model | None:
    """Read a .tflite or .circle file. Return None for any other kind."""
    if file.content[4:8] == b"TFL3":
        model = read_flatbuffer(file.content, tflite_dialect())
        return replace(model, name=file.name, content=file.mapped or file.content)
    if file.content[4:8] == b"CIR0":
        return replace(read_flatbuffer(file.content, circle_dialect()), name=file.name)
    return None


def read_onnx_model(file: ModelFile) -> OnnxModel | None:
    """Read an .onnx or .ort file. Return None for any other kind."""
    if is_ort(file.content):
        return read_ort(bytes(file.content), file.name, file.path)
    if not is_onnx(file.content):
        return None
    if len(file.content) >= _MAX_ONNX_BYTES:
        raise ModelError("it is over the limit of 2 GiB for an ONNX file; save its weights as external data")
    return read_onnx(bytes(file.content), file.name, file.path)


def unknown_format(file: ModelFile) -> ModelError:
    """Make the error for a file that no engine takes."""
    if file.content[: len(_LFS_POINTER_START)] == _LFS_POINTER_START:
        return ModelError("it holds a Git LFS pointer in place of the model; run `git lfs pull` in its clone")
    if not file.content:
        return ModelError(f"{file.path.name if file.path else file.name} is empty")
    return ModelError(f"it is not a {FORMATS} model")


def _is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def _read(source: Path | bytes, file_name: str, use_mmap: bool) -> ModelFile:
    name = PurePosixPath(file_name).stem
    if isinstance(source, bytes):
        return ModelFile(name, source)
    path = source.absolute()
    if not (use_mmap and source.stat().st_size):
        try:
            return ModelFile(name, source.read_bytes(), path)
        except MemoryError:
            raise ModelError(
                f"its {source.stat().st_size:,} bytes do not fit in memory; if it is a .tflite model, "
                "map it with Config(use_mmap=True) or OPTAP_USE_MMAPED_DATA=1"
            ) from None
    with source.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return ModelFile(name, content, path, MappedFile(path, os.fstat(file.fileno())))
