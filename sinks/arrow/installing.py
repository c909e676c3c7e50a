"""Puts a finished log in the place that the user named, without mixing it with an old one or losing that."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from sinks.arrow.earlier_releases import COUNT_TABLES
from sinks.arrow.presence import State, unclosed_writers
from sinks.arrow.reader import LogFolder
from sinks.arrow.schema import DESCRIPTIONS, SEGMENTED, WRITERS
from sinks.files import OutputExistsError, StrPath, without_keys

__all__ = ["holds_a_log", "install_log"]

_TABLES = *SEGMENTED, *DESCRIPTIONS, *COUNT_TABLES, "expired", "expired_totals", WRITERS
_OWN_FILE = re.compile(r".*[0-9a-f]{12}(-\d+)?\.(arrow|open|live|died)")


def holds_a_log(out: StrPath, *, append: bool) -> bool:
    """Also refuse a place that cannot be written, and a log that is to be set aside but is in use."""
    folder = LogFolder.created(out)
    if not append and set(unclosed_writers(folder).values()) - {State.DEAD}:
        raise OutputExistsError(
            f"another process is writing the log in {without_keys(out)}; give another name, or pass --append"
        )
    return bool(_own_files(folder))


def install_log(finished: Path, out: StrPath, *, append: bool) -> str | None:
    """Copy a log to `out`, whole or not at all.

    Unless it is to `append`, a log that was there moves to a sub-folder, whose name is returned. Files
    that are no part of a log stay where they are.
    """
    folder, new = LogFolder.at(out), _own_files(LogFolder.at(finished))
    old = _own_files(folder) if holds_a_log(out, append=append) and not append else []
    try:
        for name in reversed(new):  # descriptions before rows
            folder.put(name, (finished / name).read_bytes())
    except BaseException:
        for name in new:
            folder.delete(name)
        raise
    return _set_aside(folder, old) if old else None


def _own_files(folder: LogFolder) -> list[str]:
    return [file.place for file in folder.files(*_TABLES) if _OWN_FILE.fullmatch(file.name)]


def _set_aside(folder: LogFolder, names: list[str]) -> str:
    filesystem, root = folder.filesystem, folder.root
    choices = (f"old{number}" for number in itertools.count(1))
    aside = next(c for c in choices if not folder.has(c))
    for table in {"events", *(name.partition("/")[0] for name in names)}:
        filesystem.create_dir(f"{root}/{aside}/{table}")
    for name in names:
        filesystem.move(f"{root}/{name}", f"{root}/{aside}/{name}")
    return aside
