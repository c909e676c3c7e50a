"""Exports a log as a Chrome trace, Parquet or CSV."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from instrument import UsageError
from sinks.analysis.rows import Rows
from sinks.analysis.runs import Columns
from sinks.analysis.scan import Log
from sinks.analysis.selection import Selection
from sinks.arrow.reader import Logs, list_segments, read_counter_batches, read_segments
from sinks.arrow.schema import OPERATOR_KEY, SEGMENTED
from sinks.chrome import FOOTER, HEADER, ChromeEncoder
from sinks.files import StrPath, written_atomically

_log = logging.getLogger("optap")

MAX_CHROME_EVENTS = 2_000_000
"""This many events make about 600 MB of JSON, beyond which a browser gives up."""

_FORMATS = {"chrome": ".json", "parquet": ".parquet", "csv": ".csv"}
_NAMED_BY = {
    "host": ("sources", "host", ("source",)),
    "model_name": ("models", "name", ("source", "model")),
    "name": ("operators", "name", OPERATOR_KEY),
}
"""For each column that an export adds: the description and its column, and the columns that are its key."""
_ADDED = {
    "events": ("host", "model_name", "name"),
    "calls": ("host", "model_name"),
    "requests": ("host",),
    "loads": ("host",),
}
_TIME = pa.timestamp("ns", "UTC")


def export(
    logs: Logs,
    out: StrPath,
    *,
    format: str | None = None,
    table: str = "events",
    select: Selection | None = None,
    overwrite: bool = False,
) -> int:
    """Write a selection as chrome, parquet or csv (by default from the suffix), and return how many rows.

    A Chrome trace has the events and the requests. The other formats have one `table`: events, calls,
    requests or loads.
    """
    by_suffix = {suffix: name for name, suffix in _FORMATS.items()}
    format = (format or by_suffix.get(Path(out).suffix.lower(), "chrome")).lower()
    table, select = table.lower(), select or Selection()
    if format not in _FORMATS:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(_FORMATS)}")
    if by_suffix.get(Path(out).suffix.lower(), format) != format:
        raise UsageError(f"{out} would hold {format}; give it a name that ends in {_FORMATS[format]}")
    if table not in _ADDED:
        raise UsageError(f"there is no table {table!r} to export; choose from {', '.join(_ADDED)}")
    if format == "chrome" and table != "events":
        raise UsageError(f"a Chrome trace has the events and the requests; export {table} as parquet or csv")
    if table == "loads" and select != Selection():
        raise UsageError("loads are exported whole; leave out the options that select")
    log = Log(logs, select)
    with written_atomically(out, overwrite=overwrite) as draft:
        count = _write_chrome(log, draft) if format == "chrome" else _write_table(log, draft, table, format)
    if not count:
        cause = "the logs have none" if select == Selection() else "the selection matches none"
        _log.warning("%s has no %s: %s", out, table, cause)
    return count


def _write_chrome(log: Log, path: Path) -> int:
    count, spans_ns = 0, []
    for batch in itertools.chain(_rows(log, "events"), _rows(log, "requests")):
        if (count := count + batch.num_rows) > MAX_CHROME_EVENTS:
            raise UsageError(
                f"a trace of over {MAX_CHROME_EVENTS:,} events is too much for a viewer; select some with"
                " --runs, or --since and --until"
            )
        starts_ns = Columns(batch).wall_ns(log.catalog)
        spans_ns += [int(starts_ns.min()), int((starts_ns + batch["duration_ns"].to_numpy()).max())]
    bounds_ns = min(spans_ns, default=0), max(spans_ns, default=0)
    firsts_ns = (
        int(Columns(batch).wall_ns(log.catalog, "time_ns").min()) for batch in _counters(log, bounds_ns)
    )
    encoder = ChromeEncoder(log.catalog, min(itertools.chain(spans_ns, firsts_ns), default=0))
    with path.open("w", encoding="utf-8") as file:
        file.write(HEADER)
        file.writelines(map(encoder.encode_requests, _rows(log, "requests")))
        for batch in _rows(log, "events"):
            file.writelines(encoder.encode(batch))
        file.writelines(map(encoder.encode_counters, _counters(log, bounds_ns)))
        file.write(FOOTER)
    return count


def _write_table(log: Log, path: Path, table: str, format: str) -> int:
    from pyarrow import csv, parquet

    def flat(batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = _with_names(log, batch, table)
        return _for_a_spreadsheet(batch) if format == "csv" else batch

    count, schema = 0, flat(pa.RecordBatch.from_pylist([], SEGMENTED[table])).schema
    opener = partial(parquet.ParquetWriter, compression="zstd") if format == "parquet" else csv.CSVWriter
    with opener(path, schema) as writer:
        for batch in map(flat, _rows(log, table)):
            writer.write_batch(batch)
            count += batch.num_rows
    return count


def _rows(log: Log, table: str) -> Iterator[pa.RecordBatch]:
    """Yield the selected rows. As in `read_calls`, a block that names no model is no call."""
    for batch in read_segments(list_segments(log.paths, table), SEGMENTED[table]):
        if table == "calls":
            batch = batch.filter(batch["model"].is_valid())
        is_events = table == "events"
        batch = log.sieve.rows(batch) if is_events else log.sieve.selected(Rows(batch, table)).batch
        if batch.num_rows:
            yield batch


def _counters(log: Log, bounds_ns: tuple[int, int]) -> Iterator[pa.RecordBatch]:
    """Yield the counters. A selection keeps only its hosts and models, and times within `bounds_ns`."""
    for batch in read_counter_batches(log.paths):
        if log.sieve.selection != Selection():
            times_ns = (readings := Columns(batch)).wall_ns(log.catalog, "time_ns")
            is_taken = readings.mapped(log.sieve.takes_counter, "source", "model") > 0
            batch = batch.filter(is_taken & (times_ns >= bounds_ns[0]) & (times_ns <= bounds_ns[1]))
        if batch.num_rows:
            yield batch


def _with_names(log: Log, batch: pa.RecordBatch, table: str) -> pa.RecordBatch:
    """Add each row's wall time and the names of what it refers to, as the file has no catalog."""
    rows = Columns(batch)
    offsets_ns = rows.mapped(log.catalog.wall_offset_ns, "source")
    batch = batch.append_column("time", pc.add(batch["start_ns"], offsets_ns).cast(_TIME))
    for added in _ADDED[table]:
        description, column, key_columns = _NAMED_BY[added]
        key_of, keys = rows.distinct(*key_columns)
        names = pa.array([log.catalog.row(description, *key).get(column) for key in keys], pa.string())
        batch = batch.append_column(added, names.take(key_of))
    return batch


def _for_a_spreadsheet(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Write lists as JSON, and put an apostrophe before text that a spreadsheet would run as a formula."""
    columns = []
    for column in batch.columns:
        if pa.types.is_list(column.type):
            texts = [None if value is None else json.dumps(value) for value in column.to_pylist()]
            column = pa.array(texts, pa.string())
        elif column.type == pa.string():
            column = pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1")
        columns.append(column)
    return pa.record_batch(columns, batch.schema.names)
