"""Where a log lies: in a local folder, or behind a URI that pyarrow opens."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from instrument import UsageError
from sinks.errors import FormatError
from sinks.files import StrPath, is_uri, local_path, without_keys, write_file

__all__ = ["LogFolder"]

_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class LogFolder:
    """A file's `name` is relative to the log, as in `events/x.arrow`."""

    filesystem: fs.FileSystem
    root: str

    @classmethod
    def at(cls, log: StrPath) -> LogFolder:
        text = os.fspath(log)
        if file_uri := _FILE_URI.fullmatch(text):
            text = unquote(file_uri[1])
        if not (is_uri(text) and "://" in text):
            return cls(fs.LocalFileSystem(), local_path(text).as_posix().rstrip("/"))
        try:
            filesystem, root = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).replace(text, without_keys(text))
            raise UsageError(f"cannot open {without_keys(text)}: {cause}") from None
        return cls(filesystem, root.rstrip("/"))

    @classmethod
    def existing(cls, log: StrPath) -> LogFolder:
        """Raise FormatError unless there is a log."""
        folder = cls.at(log)
        root, events = folder.filesystem.get_file_info([folder.root or "/", f"{folder.root}/events"])
        if events.type != fs.FileType.Directory:
            is_missing = root.type == fs.FileType.NotFound
            cause = "does not exist" if is_missing else "is not a log: it has no events/"
            raise FormatError(
                f"{without_keys(log)} {cause};"
                " give the folder that an ArrowSink or `optap profile --out` wrote"
            )
        return folder

    @classmethod
    def created(cls, log: StrPath) -> LogFolder:
        """Make an empty log if there is none, so that a wrong place is refused at once."""
        folder = cls.at(log)
        if folder.local:
            (folder.local / "events").mkdir(parents=True, exist_ok=True)
            return folder
        try:
            folder.filesystem.create_dir(f"{folder.root}/events")
        except (pa.ArrowException, OSError) as error:
            raise UsageError(
                f"cannot write a log in {without_keys(log)}: {error}; check the bucket and the credentials"
            ) from None
        return folder

    @property
    def local(self) -> Path | None:
        return Path(self.root or "/") if isinstance(self.filesystem, fs.LocalFileSystem) else None

    def files(self, table: str) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self.root}/{table}", allow_not_found=True)
        return [file for file in self.filesystem.get_file_info(selector) if file.is_file]

    def put(self, name: str, content: bytes | bytearray, modified_ns: int | None = None) -> None:
        """Write a file, or replace it, so that no reader sees a part of it."""
        if not self.local:
            path = f"{self.root}/{name}"
            if self.filesystem.type_name not in ("s3", "gcs"):  # which have no real folders
                self.filesystem.create_dir(path.rpartition("/")[0])
            with self.filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)
            return
        final = self.local / name
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f"_{final.stem}.{os.getpid()}.draft")
        try:
            write_file(draft, content)
            if modified_ns:
                os.utime(draft, ns=(modified_ns, modified_ns))
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{name}")
