"""The file or the bytes from which an application made its InferenceSession."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runtime.errors import ModelError
from runtime.formats.loading import ModelFile, read_onnx_model
from runtime.graph.model import OnnxModel


class Findings(NamedTuple):
    hash: str = ""
    model: OnnxModel | None = None
    obstacle: str = ""
    """Why there is no model."""


class Origin:
    """Making one only notes where the model is."""

    def __init__(self, session: Any) -> None:
        path = getattr(session, "_model_path", None)
        self._path = Path(os.fsdecode(path)).absolute() if path else None
        self._content: bytes | None = getattr(session, "_model_bytes", None)
        self._stamp = self._read_stamp()
        self._output_names = [output.name for output in session.get_outputs()]
        self.name = self._path.stem if self._path else "model"

    def read(self) -> Findings:
        """Read and parse the model, as far as that can be done."""
        content = self._content
        if self._path:
            with suppress(OSError):
                content = self._path.read_bytes() if self._stamp and self._path.is_file() else None
            if content is None or self._read_stamp() != self._stamp:
                return Findings(obstacle=f"{self._path} has changed or gone since the session was made")
        if not content:
            return Findings(obstacle="the session has kept neither the model's path nor its bytes")
        try:
            model = read_onnx_model(ModelFile(self.name, content, self._path))
        except (ModelError, OSError) as error:
            return Findings(hashlib.sha256(content).hexdigest(), None, str(error))
        if model is None:
            return Findings(hashlib.sha256(content).hexdigest(), None, "the model is not in the .onnx format")
        graph = model.subgraphs[0]
        if [graph.tensors[index].name for index in graph.outputs] != self._output_names:
            return Findings(obstacle=f"{self._path or 'the file'} is not the model that the session runs")
        model.file.release(keeps_copy=False)
        return Findings(model.hash, model)

    def _read_stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            if self._path:
                status = self._path.stat()
                return status.st_ino, status.st_size, status.st_mtime_ns
        return None
