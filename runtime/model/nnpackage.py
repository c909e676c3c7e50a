"""Reads an nnpackage, from a folder or a zip: its models, its settings, and how the models are connected."""

from __future__ import annotations

import json
import posixpath
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from runtime.config.settings import parse_keys
from runtime.errors import ModelError

MAX_TEXT_BYTES = 2**20
MAX_ZIPPED_MODEL_BYTES = 2**31
MAX_MODELS = 1024
_MANIFEST = "metadata/MANIFEST"
_PATH_FIELDS = ("workspace", "trace_path", "minmax_path")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class Port(NamedTuple):
    """An input or an output of a model's first subgraph."""

    model: int
    position: int


class Wiring(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sources: Mapping[Port, Port]
    """For a model's input, the earlier model's output that feeds it."""


@dataclass(frozen=True)
class _Folder:
    root: Path

    def locate(self, name: str) -> Path:
        """Letter case may differ, as it may where the package was made."""
        try:
            return self._find(name)
        except (OSError, UnicodeError) as error:  # a name that this file system cannot hold
            raise ModelError(f"cannot look for {name!r} ({error})") from error

    def _find(self, name: str) -> Path:
        path = self.root
        for part in name.split("/"):
            siblings = sorted(path.iterdir()) if path.is_dir() and not (path / part).exists() else []
            path = next((s for s in siblings if s.name.lower() == part.lower()), path / part)
        if not path.resolve().is_relative_to(self.root.resolve()):
            raise ModelError(f"{name!r} is a link that leads outside the package")
        if not path.is_file():
            raise ModelError(f"it has no {name}")
        return path

    def read(self, name: str, limit_bytes: int) -> bytes:
        path = self.locate(name)
        _require_within(name, path.stat().st_size, limit_bytes)
        return path.read_bytes()


@dataclass(frozen=True)
class _Zip:
    file: Any

    def read(self, name: str, limit_bytes: int) -> bytes:
        """The package may lie in a folder inside the archive."""
        try:
            with zipfile.ZipFile(self.file) as archive:
                members = {info.filename.replace("\\", "/").lower(): info for info in archive.infolist()}
                manifests = [m for m in members if f"/{m}".endswith(f"/{_MANIFEST.lower()}")]
                root = min(manifests, key=len, default="")[: -len(_MANIFEST)]
                if (member := members.get(root + name.lower())) is None:
                    raise ModelError(f"it has no {name}")
                _require_within(name, member.file_size, limit_bytes)
                return archive.read(member)
        except ModelError:
            raise
        except _ZIP_ERRORS as error:
            raise ModelError(f"the archive is damaged or encrypted ({error})") from error


class PackageFiles:
    """Opening reads the MANIFEST and the config file; `members` reads the models."""

    def __init__(self, source: Any) -> None:
        """`source` is a folder, or a zip's path or file object."""
        self._files = _Folder(source) if isinstance(source, Path) and source.is_dir() else _Zip(source)
        text = self._text(_MANIFEST)
        try:
            manifest = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"its MANIFEST is not JSON: {error}") from error
        self._manifest = _fields(manifest, "its MANIFEST")
        if str(self._manifest.get("major-version", "1")).strip() != "1":
            raise ModelError(f"it has major-version {self._manifest['major-version']}, and optap reads 1")
        configs = _texts(self._manifest, "configs")
        self.settings = _settings(self._text(f"metadata/{_inside(configs[0])}")) if configs else {}
        """Config's fields."""

    def members(self) -> list[tuple[Path | bytes, str]]:
        """Return each model's file or content, with its name."""
        names, files = [_inside(name) for name in _texts(self._manifest, "models")], self._files
        if not 0 < len(names) <= MAX_MODELS:
            raise ModelError(f"its MANIFEST must list from 1 to {MAX_MODELS} models")
        if isinstance(files, _Folder):
            return [(files.locate(name), name) for name in names]
        return [(files.read(name, MAX_ZIPPED_MODEL_BYTES), name) for name in names]

    def wiring(self, signatures: Sequence[Any]) -> Wiring | None:
        """Check the connections against each model's default Signature. A lone model may have none."""
        if len(signatures) == 1 and not (
            self._manifest.get("pkg-inputs") and self._manifest.get("pkg-outputs")
        ):
            return None
        return _connect(signatures, self._manifest)

    def _text(self, name: str) -> str:
        try:
            return self._files.read(name, MAX_TEXT_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{name} is not UTF-8 text; save it as UTF-8") from error


def _require_within(name: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise ModelError(f"{name} has {size_bytes:,} bytes, over the limit of {limit_bytes:,}")


def _inside(name: str) -> str:
    path = posixpath.normpath(name.strip().replace("\\", "/"))
    if path.startswith("/") or path.split("/")[0] == ".." or PureWindowsPath(path).drive or "\0" in path:
        raise ModelError(f"{name!r} lies outside the package")
    return path


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ModelError(f"{what} must be a JSON object")
    return {key.strip().lower(): item for key, item in value.items()}


def _texts(fields: Mapping[str, Any], key: str) -> list[str]:
    value = fields.get(key) or []
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ModelError(f"{key} in its MANIFEST must be a list of strings")
    return [text for text in texts if text.strip()]


def _settings(text: str) -> dict[str, Any]:
    keys = {}
    for number, line in enumerate(text.splitlines(), start=1):
        key, equals, value = line.partition("#")[0].partition("=")
        if equals:
            keys[key] = value
        elif key.strip():
            raise ModelError(f"line {number} of its config file is not KEY=value")
    settings = parse_keys(keys, is_lenient=True)  # onert opens such a package, and its user may not own it
    # These load native code or write files anywhere, which only the user may ask for.
    has_provider_options = not all(isinstance(provider, str) for provider in settings.get("providers", ()))
    if has_provider_options or settings.keys() & {"onnx_options", "custom_op_libraries", "delegates"}:
        raise ModelError(
            "its config file cannot set DELEGATES, ONNX_CUSTOM_OPS, ONNX_OPTIONS or a provider's options; "
            "give them in Config or on the command line"
        )
    for name in settings.keys() & _PATH_FIELDS:
        _inside(str(settings[name]))
    return settings


def _connect(graphs: Sequence[Any], manifest: Mapping[str, Any]) -> Wiring:
    def port(text: str, side: str) -> Port:
        parts = [part.strip() for part in text.split(":")]
        if len(parts) != 3 or not all(part.isdecimal() and len(part) < 10 for part in parts):
            raise ModelError(f"{text!r} in its MANIFEST is not model:subgraph:position")
        model, subgraph, position = map(int, parts)
        if model >= len(graphs) or subgraph or position >= len(getattr(graphs[model], side)):
            raise ModelError(f"{text!r} in its MANIFEST is not among the {side} of a model's first subgraph")
        return Port(model, position)

    inputs = tuple(port(text, "inputs") for text in _texts(manifest, "pkg-inputs"))
    outputs = tuple(port(text, "outputs") for text in _texts(manifest, "pkg-outputs"))
    if not outputs:
        raise ModelError("its MANIFEST lists several models but no pkg-outputs")
    edges = manifest.get("model-connect") or []
    fed, sources = list(inputs), {}
    for entry in edges if isinstance(edges, list) else [edges]:
        edge = _fields(entry, "each model-connect entry")
        source = port(str(edge.get("from")), "outputs")
        given = graphs[source.model].outputs[source.position]
        for text in _texts(edge, "to"):
            target = port(text, "inputs")
            taken = graphs[target.model].inputs[target.position]
            if target.model <= source.model:
                raise ModelError(f"the connection to {text} must lead to a later model")
            if given.dtype != taken.dtype:
                raise ModelError(f"{text} takes {taken.dtype}, but is fed {given.dtype}")
            sources[target] = source
            fed.append(target)
    for model, graph in enumerate(graphs):
        for position in range(len(graph.inputs)):
            if (count := fed.count(Port(model, position))) != 1:
                raise ModelError(f"input {model}:0:{position} must have one source, but has {count}")
    return Wiring(inputs, outputs, sources)
