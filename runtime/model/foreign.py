"""Files that optap cannot run: what each is, and how to get a model that it can."""

from __future__ import annotations

import io
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from instrument import UsageError
from sinks.files import StrPath

_HEAD_BYTES = 64
_FROM_PYTORCH = (
    "start the program that loads it with `optap run -- python app.py`, give its module to optap.tap,"
    " or export it with torch.onnx.export"
)
_FROM_TENSORFLOW = "convert it to .tflite with tf.lite.TFLiteConverter, or to .onnx with tf2onnx"


class _Format(NamedTuple):
    what: str
    cure: str
    suffixes: str
    member: str = ""
    """A pattern for the name of a file that such an archive or folder has."""
    start: bytes = b""
    """A pattern for its first bytes."""


_FORMATS = (
    _Format(
        "a program from torch.export",
        f"`optap compare` checks an export against it; to time it, {_FROM_PYTORCH}",
        ".pt2",
        r"archive_format|serialized_exported_program\.json",
    ),
    _Format("a PyTorch model in TorchScript", _FROM_PYTORCH, ".torchscript .ptl", r"constants\.pkl"),
    _Format("a PyTorch checkpoint", _FROM_PYTORCH, ".pt .pth", r"data\.pkl", rb"\x80.{1,12}l\xfc\x9cF\xf9 "),
    _Format("a TensorFlow SavedModel or graph", _FROM_TENSORFLOW, ".pb .pbtxt", r"saved_model\.pb(txt)?"),
    _Format("a Keras model", _FROM_TENSORFLOW, ".keras", r"model\.weights\.h5"),
    _Format("an HDF5 file, as Keras saves them", _FROM_TENSORFLOW, ".h5 .hdf5", start=rb"\x89HDF"),
    _Format(
        "a set of safetensors or PyTorch weights, with no graph",
        _FROM_PYTORCH,
        ".safetensors",
        r".*\.safetensors|pytorch_model.*\.bin",
        rb'.{4}\0{4}\{"',
    ),
    _Format("a GGUF model for llama.cpp", "export the original model to .onnx", ".gguf", start=b"GGUF"),
    _Format("numpy data", "give the model first, and this with --inputs", ".npy .npz", start=b"\x93NUMPY"),
)
_OWN_SUFFIXES = ".tflite", ".circle", ".onnx", ".ort"
_OWN_START = re.compile(rb".{4}(TFL3|CIR0|ORTM)|version https://git-lfs|\Z", re.DOTALL)
"""A model that optap reads, a Git LFS pointer and an empty file have errors of their own."""


def foreign_format(source: Path | bytes) -> str | None:
    """Of something that could not be opened, say what it is and what to do, if that is known."""
    try:
        head, members = _head_and_members(source)
    except OSError:
        return None
    is_package = any(member.lower() == "manifest" for member in members)
    if is_package or (not members and _OWN_START.match(head)):
        return None
    by_content = [
        each
        for each in _FORMATS
        if (each.start and re.match(each.start, head, re.DOTALL))
        or (each.member and any(re.fullmatch(each.member, member) for member in members))
    ]
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    for found in by_content or [each for each in _FORMATS if suffix in each.suffixes.split()]:
        return f"it is {found.what}, which optap does not load; {found.cure}"
    return None


def is_misnamed(out: StrPath, suffix: str) -> bool:
    """Tell whether the name promises another format than the one that `suffix` stands for."""
    formats = [*_OWN_SUFFIXES, *(each.suffixes for each in _FORMATS)]
    given, wanted = ({f for f in formats if s.lower() in f.split()} for s in (Path(out).suffix, suffix))
    return bool(given and wanted and given != wanted)


def refuse_misnamed(out: StrPath, suffix: str) -> None:
    if is_misnamed(out, suffix):
        raise UsageError(
            f"{out} would hold a {suffix} model, since optap does not convert it;"
            f" name it {Path(out).with_suffix(suffix)}"
        )


def _head_and_members(source: Path | bytes) -> tuple[bytes, list[str]]:
    """Return a file's first bytes, and the names of the files in an archive or a folder."""
    if isinstance(source, Path) and source.is_dir():
        return b"", [path.name for path in (*source.iterdir(), *source.glob("metadata/*"))]
    if isinstance(source, Path) and not source.is_file():  # a pipe cannot be read twice
        return b"", []
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        head = file.read(_HEAD_BYTES)
        try:
            names = zipfile.ZipFile(file).namelist() if head.startswith(b"PK") else []
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            names = []
    return head, [re.split(r"[/\\]", name)[-1] for name in names]
