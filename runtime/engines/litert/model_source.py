"""Finds the file behind an application's Interpreter, which does not keep its path.

LiteRT maps the file into memory, and Linux lists a process's maps.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runtime.errors import ModelError

_MAGIC, _MAGIC_AT = b"TFL3", 4
_DELETED = " (deleted)"


class Mapping(NamedTuple):
    """A .tflite file in this process's memory."""

    start: int
    end: int
    inode: int
    path: Path
    is_deleted: bool

    def digest(self) -> str:
        """Return the file's SHA-256, or "" if it is gone: the map does not tell its exact length."""
        if not self.is_deleted:
            with suppress(OSError), self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return ""

    def read(self, digest: str) -> bytes:
        """Return the model, from memory if the file has been replaced. The interpreter must be alive."""
        with suppress(OSError):
            if digest and hashlib.sha256(content := self.path.read_bytes()).hexdigest() == digest:
                return content
        try:
            return _read_memory(self.start, self.end - self.start)
        except OSError as error:
            raise ModelError(f"{self.path} has changed or gone since the model was loaded") from error


def find_mapping(wrapper: Any) -> Mapping | None:
    """Return the map of an interpreter that was made from a path, or None unless it is certain."""
    mappings = list(_mapped_models())
    for address in _tensor_addresses(wrapper):  # a constant's data lies in the file
        for mapping in mappings:
            if mapping.start <= address < mapping.end:
                return mapping
    return mappings[0] if len({(mapping.inode, mapping.path) for mapping in mappings}) == 1 else None


def _mapped_models() -> Iterator[Mapping]:
    lines = []
    with suppress(OSError):
        lines = [line for line in Path("/proc/self/maps").read_bytes().split(b"\n") if b" r--s " in line]
    for line in lines:
        with suppress(OSError, ValueError):
            span, _, offset, _, inode, name = os.fsdecode(line).split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            path = Path(name.removesuffix(_DELETED))
            mapping = Mapping(start, end, int(inode), path, name.endswith(_DELETED))
            if not int(offset, 16) and _magic_of(mapping) == _MAGIC:
                yield mapping


def _magic_of(mapping: Mapping) -> bytes:
    if mapping.is_deleted:
        return _read_memory(mapping.start + _MAGIC_AT, len(_MAGIC))
    if not mapping.path.is_file():
        return b""
    with mapping.path.open("rb") as file:
        return file.read(_MAGIC_AT + len(_MAGIC))[_MAGIC_AT:]


def _tensor_addresses(wrapper: Any) -> Iterator[int]:
    with suppress(AttributeError, TypeError):  # an older wrapper takes no subgraph
        for subgraph in range(wrapper.NumSubgraphs()):
            for index in range(wrapper.NumTensors(subgraph)):
                with suppress(ValueError, RuntimeError):
                    yield wrapper.tensor(wrapper, index, subgraph).__array_interface__["data"][0]


def _read_memory(address: int, size_bytes: int) -> bytes:
    """Read through the kernel, so that a map which is no longer there gives an error and no crash."""
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size_bytes, address)
