"""What only the logs of earlier releases need, so that they still open whole.

The tables that such a log lacks read as empty, and need nothing here.
"""

from __future__ import annotations

import socket

from sinks.arrow.catalog import Catalog
from sinks.arrow.reader import LogFolder, Segment, ignore_damage, read_rows
from sinks.arrow.schema import DESCRIPTIONS


def has_ended(folder: LogFolder, writer: str) -> bool:
    """Version 0.1 made no markers. Its writer is dead if it ran on this host and no process has its pid."""
    import psutil

    sources = Segment(folder.filesystem, f"{folder.root}/sources", writer, True, 0)
    rows = read_rows([sources], DESCRIPTIONS["sources"], ignore_damage)
    is_gone = [row["host"] == socket.gethostname() and not psutil.pid_exists(row["pid"]) for row in rows]
    return bool(is_gone) and all(is_gone)


def expired_segments(catalog: Catalog) -> int:
    """Version 0.1 kept no record of what a cap deleted, but each writer counted the segments."""
    return sum(row["expired_segments"] for row in catalog.tables["drops"].values())
