"""Writing a file whole or not at all and never over one unasked, and what can be wrong with a file."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from instrument import OptapError, UsageError
from sinks.delivery.resources import OwnFile

__all__ = [
    "StrPath",
    "is_uri",
    "local_path",
    "refuse_existing",
    "rejected_path",
    "without_keys",
    "written_atomically",
]

StrPath = str | os.PathLike[str]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")  # one letter would be a drive


class FormatError(OptapError, ValueError):
    """The file is foreign, damaged, or of a newer format."""


class OutputExistsError(OptapError, FileExistsError):
    """Writing would destroy a file."""


class DamagedLogWarning(UserWarning):
    """A part of a log could not be read, and the rest was used."""


def is_uri(path: StrPath) -> bool:
    """Also true of a URI that `Path` has robbed of a slash."""
    first, slash, _ = os.fspath(path).partition("/")
    return bool(slash and _SCHEME.fullmatch(first))


def without_keys(log: StrPath) -> str:
    """Return a log's name for messages. A URI may hold a secret key, which is left out."""
    return re.sub(r"://[^/:@]*:[^@?]*@", "://", os.fspath(log))


def local_path(path: StrPath) -> Path:
    """Return the absolute path. Refuse a URI, even one that was already joined to a folder."""
    absolute = Path(path).absolute()
    for folder in absolute.parents if ":" in str(absolute) else ():
        if _SCHEME.fullmatch(folder.name) and (is_uri(path) or not folder.is_dir()):
            raise UsageError(
                f"a URI ({folder.name}//...) cannot be used here; give a local path. Only a log may be"
                " a URI, given as a string"
            )
    return absolute


def refuse_existing(path: StrPath, overwrite: bool) -> None:
    """An empty file holds nothing to lose."""
    local_path(path)
    path = Path(path)
    if path.is_dir():
        raise OutputExistsError(f"{path} is a folder; give the name of a file")
    if not overwrite and path.exists() and path.stat().st_size:
        raise OutputExistsError(f"{path} exists; pass --force (in Python, overwrite=True) to replace it")


def rejected_path(path: StrPath) -> Path:
    """Return where to keep a model that was meant for `path`, but is not good enough."""
    path = Path(path)
    return path.with_name(f"{path.stem}.rejected{path.suffix}")


@contextmanager
def written_atomically(path: StrPath, *, overwrite: bool, private: bool = False) -> Iterator[Path]:
    """Yields a hidden name to write to, which becomes `path` if the block ends well.

    A `private` file is its owner's alone from before its first byte. Whatever holds tensors must be one.
    """
    refuse_existing(path, overwrite)
    path = Path(path)
    if path.exists() and not path.is_file():  # a device or a pipe, which a rename would destroy
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"_{uuid.uuid4().hex}.draft")
    try:
        if private:
            draft.touch(0o600, exist_ok=False)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_all(file: OwnFile, data: bytes | bytearray) -> None:
    """Unbuffered, so that neither a kill loses it nor a forked child writes it again."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]


def open_for_writing(path: Path, flags: int) -> OwnFile:
    local_path(path).parent.mkdir(parents=True, exist_ok=True)
    return OwnFile(path, os.O_CREAT | flags)


def write_file(path: Path, data: bytes | bytearray) -> None:
    """As `Path.write_bytes`, for a thread whose descriptors the program may close meanwhile."""
    with OwnFile(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC | os.O_APPEND) as file:
        write_all(file, data)
