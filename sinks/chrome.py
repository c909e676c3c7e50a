"""Chrome trace JSON, as Perfetto reads it: an encoder of log rows, for the export too, and the live sink."""

from __future__ import annotations

import bisect
import itertools
import json
import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from instrument import RUN_TAG, EventType, RunRecord
from sinks.arrow.batch import EventEncoder
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import AMOUNTS, OPERATOR_KEY
from sinks.delivery.queue import DEFAULT_CAPACITY, Losses, OnFull, Output, QueuedEventSink
from sinks.delivery.resources import OwnFile
from sinks.files import StrPath, local_path, open_for_writing, refuse_existing, write_all

# The array form, which Perfetto opens even when it is cut short. It refuses an empty one.
HEADER = '[{"ph":"M","name":"process_name","pid":0,"tid":0,"args":{"name":"optap"}}'
FOOTER = "\n]\n"

_MAX_SPANS_KEPT = 4096
_MAX_THREADS_KEPT = 512  # a forgotten thread that returns gets a new track of the same name
_REQUESTS = -1  # in a model's place, for the process of a source's requests
_OPERATOR_TYPES = int(EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
_CATEGORIES = {int(type): str(type.name).lower().removesuffix("_event") for type in EventType}
# Time 0 lies this far before the sink opens, because events that were recorded earlier may still arrive.
_LEAD_NS = 3600 * 10**9
_NAMING = '{"ph":"M"'

_Track = tuple[int, int]
"""A process of the trace, and a thread of the program."""


class _Lane:
    """The outermost spans placed so far, in time order."""

    def __init__(self) -> None:
        self.starts_ns: list[int] = []
        self.ends_ns: list[int] = []

    def is_free_from(self, start_ns: int) -> bool:
        return not self.ends_ns or self.ends_ns[-1] <= start_ns

    def take(self, start_ns: int, end_ns: int) -> bool:
        """Place the span if it encloses or follows every span here, and return whether it was placed."""
        starts_ns, ends_ns = self.starts_ns, self.ends_ns
        first_inside = bisect.bisect_left(starts_ns, start_ns)
        if ends_ns and (ends_ns[-1] > end_ns or (first_inside and ends_ns[first_inside - 1] > start_ns)):
            return False
        starts_ns[first_inside:], ends_ns[first_inside:] = [start_ns], [end_ns]
        if len(starts_ns) > _MAX_SPANS_KEPT:  # the older half becomes one span
            del starts_ns[1 : _MAX_SPANS_KEPT // 2], ends_ns[: _MAX_SPANS_KEPT // 2 - 1]
        return True


class Lanes:
    """Places spans, given in order of ending. Only asyncio tasks and added events need a second lane."""

    def __init__(self) -> None:
        self.tids: dict[int, int] = {}
        """The number of each lane's track in the trace."""
        self._lanes: list[_Lane] = []

    def first_free(self, start_ns: int) -> int:
        free = (i for i, lane in enumerate(self._lanes) if lane.is_free_from(start_ns))
        return next(free, len(self._lanes))

    def place(self, start_ns: int, end_ns: int, first: int) -> int:
        for index in range(first, len(self._lanes)):
            if self._lanes[index].take(start_ns, end_ns):
                return index
        self._lanes.append(_Lane())
        self._lanes[-1].take(start_ns, end_ns)
        return len(self._lanes) - 1


class ChromeEncoder:
    """Encodes one trace, in which each model of each source is a process and each thread a track."""

    def __init__(self, catalog: Catalog, origin_ns: int) -> None:
        """`origin_ns`, since the epoch, becomes time 0: viewers round times as large as the epoch's."""
        self._catalog = catalog
        self._origin_ns = origin_ns
        self._pids: dict[tuple[str, int | None], int] = {}
        self._new_tids = itertools.count(1)
        self._lanes: OrderedDict[_Track, Lanes] = OrderedDict()
        """From the one that was seen longest ago."""
        self._entries: list[Row] = []
        self._to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode

    def encode(self, events: pa.RecordBatch) -> Iterator[str]:
        """Yield the JSON text that follows `HEADER`, one run at a time."""
        for (source, run), rows in itertools.groupby(events.to_pylist(), lambda e: (e["source"], e["run"])):
            self._add_run(source, list(rows), is_run=run is not None)
            self._forget_old_threads()
            yield self._take()

    def encode_counters(self, counters: pa.RecordBatch) -> str:
        for row in counters.to_pylist():
            if math.isfinite(row["value"]):  # anything else hangs Perfetto's importer
                time_ns = row["time_ns"] + self._catalog.wall_offset_ns(row["source"]) - self._origin_ns
                place = {"pid": self._pid(row["source"], row["model"]), "tid": 0}
                reading = {"ts": max(0, time_ns) / 1000, "args": {row["units"] or "value": row["value"]}}
                self._entries.append({"ph": "C", "name": row["name"], **place, **reading})
        return self._take()

    def encode_requests(self, requests: pa.RecordBatch) -> str:
        """Each gets the first free track of its thread, since one that overlaps it is no part of it."""
        for row in requests.to_pylist():
            source, duration_ns = row.pop("source"), row.pop("duration_ns")
            start_ns = max(0, row.pop("start_ns") + self._catalog.wall_offset_ns(source) - self._origin_ns)
            track, name = (self._pid(source, _REQUESTS), row.pop("thread")), row.pop("name")
            args = {name: value for name, value in row.items() if value}
            args |= {name: str(args[name]) for name in ("request", "outer") if name in args}  # viewers round
            if "attributes" in args:
                args["attributes"] = json.loads(args["attributes"])
            first_lane = self._lanes_of(track).first_free(start_ns)
            self._add_span(track, first_lane, start_ns, duration_ns, name=name, cat="request", args=args)
            self._forget_old_threads()
        return self._take()

    def _forget_old_threads(self) -> None:
        while len(self._lanes) > _MAX_THREADS_KEPT:
            self._lanes.popitem(last=False)

    def _take(self) -> str:
        entries, self._entries = self._entries, []
        return "".join(f",\n{self._to_json(entry)}" for entry in entries)

    def _add_run(self, source: str, events: list[Row], *, is_run: bool) -> None:
        offset_ns = self._catalog.wall_offset_ns(source) - self._origin_ns
        for event in events:
            event["start_ns"] = max(0, event["start_ns"] + offset_ns)  # Perfetto drops a negative time
            event["duration_ns"] = max(0, event["duration_ns"])
        run_start_ns = min(event["start_ns"] for event in events)
        first_lanes: dict[_Track, int] = {}
        for event in sorted(events, key=lambda e: (e["start_ns"] + e["duration_ns"], -e["start_ns"])):
            track = self._pid(source, event["model"]), event["thread"]
            if track not in first_lanes:
                lanes = self._lanes_of(track)
                first_lanes[track] = lanes.first_free(run_start_ns) if is_run else 0
            category = _CATEGORIES.get(event["event_type"], "other")
            span = track, first_lanes[track], event["start_ns"], event["duration_ns"]
            self._add_span(*span, name=event["tag"], cat=category, args=self._args(event))

    def _lanes_of(self, track: _Track) -> Lanes:
        lanes = self._lanes[track] = self._lanes.pop(track, Lanes())
        return lanes

    def _add_span(
        self, track: _Track, first_lane: int, start_ns: int, duration_ns: int, **about: object
    ) -> None:
        (pid, thread), lanes = track, self._lanes[track]
        lane = lanes.place(start_ns, start_ns + duration_ns, first_lane)
        if lane not in lanes.tids:
            tid = lanes.tids[lane] = next(self._new_tids)
            self._name("thread_name", pid, tid, f"thread {thread}" + f" ({lane + 1})" * bool(lane))
        times = {"ts": start_ns / 1000, "dur": duration_ns / 1000}
        self._entries.append({"ph": "X", "pid": pid, "tid": lanes.tids[lane], **times, **about})

    def _args(self, event: Row) -> Row:
        args = {name: event[name] for name in ("run", "model") if event[name] is not None}
        args |= {name: event[name] for name in ("plan", "cold", "status", "backend", "phase") if event[name]}
        detail = json.loads(event["detail"] or "null")
        if event["tag"] == RUN_TAG and isinstance(detail, dict) and "gc_ns" in detail:  # a request's facts
            shapes = {"input_shapes": json.dumps(detail["input_shapes"])} if "input_shapes" in detail else {}
            args, detail = args | detail | shapes, None
        if not event["event_type"] & _OPERATOR_TYPES:
            args |= {name: event[name] for name in ("metadata1", "metadata2", "metric")}
            return args if detail is None else {**args, "data": detail}
        key = [event[column] for column in OPERATOR_KEY]
        operator = self._catalog.row("operators", *key) | self._catalog.row("operator_facts", *key)
        operator = operator | detail if isinstance(detail, dict) else operator
        args |= {"index": event["metadata1"], "subgraph": event["metadata2"]}
        args |= {name: operator[name] for name in ("dtype", *AMOUNTS) if operator.get(name)}
        # As text, which the viewer shows on one line instead of a row for each axis.
        return args | {
            name: value if name == "name" else json.dumps(value)
            for name in ("name", "input_shapes", "output_shapes", "covers", "layer")
            if (value := operator.get(name))
        }

    def _pid(self, source: str, model: int | None) -> int:
        if (source, model) not in self._pids:
            pid = self._pids[source, model] = len(self._pids) + 1
            name = self._catalog.row("models", source, model).get("name")
            label = {None: "program", _REQUESTS: "requests"}.get(model, f"{name or 'model'} #{model}")
            if process := self._catalog.row("sources", source):
                label += f" on {process['host']}, process {process['pid']}"
            self._name("process_name", pid, 0, label)
        return self._pids[source, model]

    def _name(self, kind: str, pid: int, tid: int, name: str) -> None:
        self._entries.append({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})


class ChromeTraceSink(QueuedEventSink):
    """Writes the file `path` for Perfetto; it is strict JSON after each flush.

    `capacity` and `on_full` are as for ArrowSink. A forked child writes a new file of its own, with its
    process id before the suffix. Encoding JSON costs several times what the log does: for long recordings,
    write a log and export it.
    """

    _keeps_rows = False

    def __init__(
        self,
        path: StrPath,
        *,
        overwrite: bool = False,
        capacity: int = DEFAULT_CAPACITY,
        on_full: OnFull = "drop",
    ) -> None:
        refuse_existing(path, overwrite)
        self.path = local_path(path)
        super().__init__(str(self.path), capacity, on_full)

    def _open(self, *, is_child: bool) -> _TraceOutput:
        if is_child:
            # An earlier process may have had this id, as is usual in a container.
            marks = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            paths = (self.path.with_suffix(f".{os.getpid()}{mark}{self.path.suffix}") for mark in marks)
            return _TraceOutput(next(path for path in paths if not path.exists()))
        output = _TraceOutput(self.path)
        output.append("")
        return output


class _TraceOutput(Output):
    batch_rows = 2048

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: OwnFile | None = None
        self._size_bytes = 0  # up to the footer
        self._unwritten_names = ""
        self._catalog = Catalog()
        self._events = EventEncoder(self._catalog)
        self._encoder = ChromeEncoder(self._catalog, time.time_ns() - _LEAD_NS)

    def write(self, records: list[RunRecord]) -> None:
        self._refuse_deleted()
        tables = self._events.encode(records)
        readings = self._encoder.encode_counters(tables["counters"]) if "counters" in tables else ""
        spans = self._encoder.encode(tables["events"]) if "events" in tables else ()
        text = "".join([self._unwritten_names, *spans, readings])
        try:
            self.append(text)
        except OSError:  # the encoder names each track only once, and later runs need those names
            names = [line for line in text.split(",\n") if line.startswith(_NAMING)]
            self._unwritten_names = "".join(f",\n{line}" for line in names)
            raise
        self._unwritten_names = ""

    def append(self, text: str) -> None:
        if self._file is None:
            self._file = open_for_writing(self._path, os.O_WRONLY | os.O_TRUNC)
        piece = (text if self._size_bytes else HEADER + text).encode()
        try:
            self._write_at_end(self._file, piece)
        except OSError:
            with suppress(OSError):  # take back the torn piece
                os.ftruncate(self._file.fileno(), self._size_bytes)
                self._write_at_end(self._file, b"" if self._size_bytes else HEADER.encode())
            raise
        self._size_bytes += len(piece)

    def tend(self, losses: Losses) -> None:
        self._refuse_deleted()

    def finish(self) -> None:
        if self._file is not None:
            self._file.close()

    def _refuse_deleted(self) -> None:
        if self._file is not None and not os.fstat(self._file.fileno()).st_nlink:
            raise FileNotFoundError("the trace was deleted")

    def _write_at_end(self, file: OwnFile, piece: bytes) -> None:
        os.lseek(file.fileno(), self._size_bytes, os.SEEK_SET)
        write_all(file, piece + FOOTER.encode())
