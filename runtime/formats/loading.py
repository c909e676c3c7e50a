"""Opens a model or a package, from a path or from bytes. The content tells the format, not the name."""

from __future__ import annotations

import hashlib
import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from instrument.errors import UsageError
from runtime.errors import ModelError
from runtime.formats.dialect import circle_dialect, tflite_dialect
from runtime.formats.flatbuffer_reader import read_flatbuffer
from runtime.formats.nnpackage import PackageFiles
from runtime.formats.onnx_reader import is_onnx, read_onnx
from runtime.graph.model import MappedFile, Model
from runtime.graph.package import Package
from runtime.graph.validation import validate

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview

_ZIP_MAGIC = b"PK\3\4"
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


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
            with self._naming_the_origin():
                self._package = PackageFiles(archive)
        self.settings = self._package.settings if self._package else {}

    def load(self, *, use_mmap: bool = False) -> Package:
        """Unless it is mapped, a file is read whole, so changing it later does not disturb a session."""
        with self._naming_the_origin():
            if self._package:
                return self._package.load(lambda source, name: _open(source, name, use_mmap))
            return Package((_open(self._source, self._name, use_mmap),))

    @contextmanager
    def _naming_the_origin(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, UsageError) as error:
            raise ModelError(f"cannot open {self._origin}: {error}") from error.__cause__


def load_model(source: ModelSource) -> Model:
    """For work that takes one model, and not several connected ones."""
    package = ModelFiles(source).load()
    if len(package.models) > 1:
        raise ModelError("this takes a single model, not a package of several; give one of its files")
    return package.models[0]


def _is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def _open(source: Path | bytes, file_name: str, use_mmap: bool) -> Model:
    content: Any = source
    mapped = None
    if isinstance(source, Path) and use_mmap and source.stat().st_size:
        with source.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped = MappedFile(source.absolute(), os.fstat(file.fileno()))
    elif isinstance(source, Path):
        content = source.read_bytes()
    if content[4:8] == b"TFL3":
        model = read_flatbuffer(content, tflite_dialect())
        model = replace(model, content=mapped or content)
    elif content[4:8] == b"CIR0":
        model = read_flatbuffer(content, circle_dialect())
    elif is_onnx(content):
        folder = source.absolute().parent if isinstance(source, Path) else None
        return read_onnx(bytes(content), PurePosixPath(file_name).stem, folder)
    elif content[: len(_LFS_POINTER_START)] == _LFS_POINTER_START:
        raise ModelError("it holds a Git LFS pointer in place of the model; run `git lfs pull` in its clone")
    elif not content:
        raise ModelError(f"{file_name} is empty")
    else:
        raise ModelError("it is not a .tflite, .circle, .onnx or nnpackage model")
    validate(model)
    return replace(model, name=PurePosixPath(file_name).stem, hash=hashlib.sha256(content).hexdigest())
