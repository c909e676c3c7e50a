"""The zip archive at the end of a .tflite file, in which MediaPipe looks for labels and vocabularies."""

from __future__ import annotations

import io
import struct
import zipfile
from contextlib import suppress
from typing import Any

_END_RECORD = b"PK\5\6"
_MAX_END_RECORD_BYTES = 22 + 0xFFFF


def zip_at_end(content: Any) -> bytes:
    """Return the archive that ends these bytes, or this map of a file. It is empty if there is none."""
    if content.rfind(_END_RECORD, max(len(content) - _MAX_END_RECORD_BYTES, 0)) < 0:
        return b""
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError, OSError, OverflowError, struct.error):
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            start = min(entry.header_offset for entry in archive.infolist())
        return bytes(content[start:]) if start > 0 else b""
    return b""


def with_zip(content: bytes, archive: bytes) -> bytes:
    """Append the archive, with its offsets counted from the start of the whole file as readers expect."""
    if not archive:
        return content
    file = io.BytesIO(content + archive)
    with zipfile.ZipFile(file, "a") as moved:
        # Setting the comment makes zipfile write the directory anew. The members are left as they are.
        moved.comment = moved.comment
    return file.getvalue()
