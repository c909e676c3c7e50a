"""ArrowSink: a tracer's runs, into a log folder."""

from __future__ import annotations

import atexit
import os
from pathlib import Path

from instrument import UsageError
from sinks.arrow.folders import LogFolder
from sinks.arrow.local_output import LocalOutput
from sinks.arrow.output import LogOutput, RemoteOutput
from sinks.delivery.queue import CLOSE_TIMEOUT_S, DEFAULT_CAPACITY, OnFull, QueuedEventSink, SinkStatistics
from sinks.files import StrPath, without_keys


class ArrowSink(QueuedEventSink):
    """Adds to the log at `path`, a folder or a URI such as `s3://bucket/log`. Others may write there too.

    The queue holds `capacity` events. When it is full, `on_full` either drops the whole run, which is counted
    in the log, or blocks the request. A segment is sealed at `segment_bytes` or after ten minutes, and so are
    those that dead writers left open. With `max_total_bytes`, a local folder's oldest files are deleted to
    make room.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        capacity: int = DEFAULT_CAPACITY,
        on_full: OnFull = "drop",
        segment_bytes: int = 16 * 2**20,
        max_total_bytes: int | None = None,
    ) -> None:
        if segment_bytes < 1 or (max_total_bytes is not None and max_total_bytes < 1):
            raise UsageError("segment_bytes and max_total_bytes must be at least 1")
        self._segment_bytes = segment_bytes
        self._max_total_bytes = max_total_bytes
        self._location, self._folder = os.fspath(path), LogFolder.at(path)
        if self._folder.local:
            self.path: Path | str = self._folder.local
            super().__init__(str(self.path), capacity, on_full)
            return
        if max_total_bytes is not None:
            raise UsageError("max_total_bytes needs a local folder; give the bucket a lifecycle rule instead")
        self.path = self._location  # a Path would drop one of the URI's slashes
        super().__init__(without_keys(path), capacity, on_full)
        atexit.register(self.close)  # so that it runs before pyarrow's own hook, which shuts S3 down

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> SinkStatistics:
        """Write what is queued; what is left after `timeout_s` counts as dropped. Safe to repeat."""
        statistics = super().close(timeout_s)
        if not self._folder.local:
            atexit.unregister(self.close)
        return statistics

    def _open(self, *, is_child: bool) -> LogOutput:
        if not is_child:
            LogFolder.created(self._location)
        if self._folder.local:
            return LocalOutput(self._folder, self._segment_bytes, self._max_total_bytes)
        return RemoteOutput(self._location, self._segment_bytes)
