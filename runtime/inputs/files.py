"""Finds the files of samples under a path, in the order in which people number them."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from instrument import UsageError
from runtime.errors import InputError
from runtime.inputs.metadata import PixelScale
from sinks.files import StrPath
from sinks.text import counted

ARRAYS = (".npy", ".npz")
PHOTOS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
SOUNDS = (".wav", ".flac")

PIXEL_SCALES: dict[str, PixelScale] = {
    "0..255": ((0.0,), (1.0,)),
    "0..1": ((0.0,), (255.0,)),
    "-1..1": ((127.5,), (127.5,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}

_LEFT_BY_SYSTEMS = ("__macosx", "thumbs.db", "desktop.ini")
_NAMES_SHOWN = 3

_log = logging.getLogger("optap")


@dataclass(frozen=True)
class InputFiles:
    """A file or a folder of samples, and how to read it. It is taken wherever the path of samples is."""

    path: StrPath
    pixels: str | None = None
    """What the model takes for a pixel: "0..255", "0..1", "-1..1" or "imagenet"."""
    sample_rate: int | None = None
    """The rate, in Hz, of the sound that the model takes."""
    classes: StrPath | None = None
    """A text file with a line for each of the model's classes, for labels that are names."""
    _warnings: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.pixels not in (None, *PIXEL_SCALES):
            raise UsageError(f"there is no pixel scale {self.pixels!r}; choose {', '.join(PIXEL_SCALES)}")
        if self.sample_rate is not None and self.sample_rate < 1:
            raise UsageError(f"a sample rate is in Hz, such as 16000, and not {self.sample_rate}")

    @classmethod
    def of(cls, inputs: StrPath) -> InputFiles:
        return inputs if isinstance(inputs, InputFiles) else cls(inputs)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    def files(self, *, mixed: bool = False) -> list[Path]:
        """Return the files of samples, and warn of the others. With `mixed`, the folders take turns."""
        path = Path(self)
        if not path.is_dir():
            return [path]
        files: list[Path] = []
        others: list[Path] = []
        for file in _walk(path, frozenset()):
            (files if file.suffix.lower() in (*ARRAYS, *PHOTOS, *SOUNDS) else others).append(file)
        if others:
            names = first_few([str(file.relative_to(path)) for file in others])
            self.warn(
                f"skipped {counted(len(others), 'file')} in {path}, as no array, photo or sound: {names}"
            )
        return _in_turns(files) if mixed else files

    def warn(self, message: str) -> None:
        """Log a warning once, however often the files are read."""
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning("%s", message)


def by_number(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts img_2 before img_10, whatever the case of the letters."""
    parts = re.split("([0-9]+)", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)


@contextmanager
def naming(file: StrPath) -> Iterator[None]:
    """Put the file's name before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error.__cause__


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden. A link to a folder is followed, unless it leads back up."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir(), key=lambda entry: (by_number(entry.stem), entry.name)):
        if not entry.name.startswith(".") and entry.name.lower() not in _LEFT_BY_SYSTEMS:
            yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _in_turns(files: list[Path]) -> list[Path]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    return [file for turn in itertools.zip_longest(*by_folder.values()) for file in turn if file]
