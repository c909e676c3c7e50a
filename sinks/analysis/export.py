"""Exports a log as a Chrome trace, Parquet or CSV."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from instrument import UsageError
from sinks.analysis.scan import Log
from sinks.analysis.selection import Selection
from sinks.arrow.reader import Logs, read_counter_batches, read_event_batches
from sinks.arrow.schema import EVENTS, OPERATOR_KEY
from sinks.chrome import FOOTER, HEADER, ChromeEncoder
from sinks.files import StrPath, written_atomically

_log = logging.getLogger("optap")

MAX_CHROME_EVENTS = 2_000_000
"""This many events make about 600 MB of JSON, beyond which a browser gives up."""

_FORMATS = {"chrome": ".json", "parquet": ".parquet", "csv": ".csv"}
_ADDED = {
    "time": pa.timestamp("ns", "UTC"),
    "host": pa.string(),
    "model_name": pa.string(),
    "name": pa.string(),
}
_FLAT = pa.schema([*EVENTS, *map(pa.field, _ADDED, _ADDED.values())], EVENTS.metadata)


def export(
    logs: Logs,
    out: StrPath,
    *,
    format: str | None = None,
    select: Selection | None = None,
    overwrite: bool = False,
) -> int:
    """Write the selected events as chrome, parquet or csv (by default from the suffix); return how many."""
    by_suffix = {suffix: name for name, suffix in _FORMATS.items()}
    format = (format or by_suffix.get(Path(out).suffix.lower(), "chrome")).lower()
    if format not in _FORMATS:
        raise UsageError(f"there is no format {format!r}; choose from {', '.join(_FORMATS)}")
    select = select or Selection()
    exporter = _Exporter(Log(logs, select))
    with written_atomically(out, overwrite=overwrite) as draft:
        count = exporter.write_chrome(draft) if format == "chrome" else exporter.write_table(draft, format)
    if not count:
        cause = "the logs have none" if select == Selection() else "the selection matches none"
        _log.warning("%s has no events: %s", out, cause)
    return count


class _Exporter:
    def __init__(self, log: Log) -> None:
        self._logs, self._catalog, self._sieve, self._wall_ns = (
            log.paths,
            log.catalog,
            log.sieve,
            log.wall_times_ns,
        )

    def write_chrome(self, path: Path) -> int:
        count, spans_ns = 0, []
        for batch in self._events():
            if (count := count + batch.num_rows) > MAX_CHROME_EVENTS:
                raise UsageError(
                    f"a trace of over {MAX_CHROME_EVENTS:,} events is too much for a viewer; select some with"
                    " --runs, or --since and --until"
                )
            starts_ns = self._wall_ns(batch, "start_ns")
            spans_ns += [int(starts_ns.min()), int((starts_ns + batch["duration_ns"].to_numpy()).max())]
        bounds_ns = min(spans_ns, default=0), max(spans_ns, default=0)
        firsts_ns = (int(self._wall_ns(batch, "time_ns").min()) for batch in self._counters(bounds_ns))
        encoder = ChromeEncoder(self._catalog, min(itertools.chain(spans_ns, firsts_ns), default=0))
        with path.open("w", encoding="utf-8") as file:
            file.write(HEADER)
            for batch in self._events():
                file.writelines(encoder.encode(batch))
            file.writelines(map(encoder.encode_counters, self._counters(bounds_ns)))
            file.write(FOOTER)
        return count

    def write_table(self, path: Path, format: str) -> int:
        from pyarrow import csv, parquet

        count = 0
        opener = partial(parquet.ParquetWriter, compression="zstd") if format == "parquet" else csv.CSVWriter
        with opener(path, _FLAT) as writer:
            for batch in map(self._flat, self._events()):
                writer.write_batch(_defused(batch) if format == "csv" else batch)
                count += batch.num_rows
        return count

    def _events(self) -> Iterator[pa.RecordBatch]:
        return (batch for batch in map(self._sieve.rows, read_event_batches(self._logs)) if batch.num_rows)

    def _counters(self, bounds_ns: tuple[int, int]) -> Iterator[pa.RecordBatch]:
        """Yield the counters. A selection keeps only its hosts and models, and times within `bounds_ns`."""
        for batch in read_counter_batches(self._logs):
            if batch.num_rows and self._sieve.selection != Selection():
                times_ns = self._wall_ns(batch, "time_ns")
                batch = batch.filter((times_ns >= bounds_ns[0]) & (times_ns <= bounds_ns[1]))
                places = batch.select(["source", "model"]).to_pylist()
                batch = batch.filter(pa.array([self._sieve.takes_counter(**p) for p in places], pa.bool_()))
            if batch.num_rows:
                yield batch

    def _flat(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Add each event's wall time and its host, model and operator names, as the file has no catalog."""
        texts = [batch[name].cast(pa.string()).fill_null("") for name in OPERATOR_KEY]
        kinds = pc.binary_join_element_wise(*texts, "\0").dictionary_encode()
        examples = batch.select(OPERATOR_KEY).take(pc.index_in(kinds.dictionary, kinds.dictionary_decode()))
        keys, row = [tuple(example.values()) for example in examples.to_pylist()], self._catalog.row
        added = (
            [row("sources", key[0]).get("host") for key in keys],
            [row("models", *key[:2]).get("name") for key in keys],
            [row("operators", *key).get("name") for key in keys],
        )
        columns = [pa.array(values, pa.string()).take(kinds.indices) for values in added]
        times = pa.array(self._wall_ns(batch, "start_ns"), _ADDED["time"])
        return pa.record_batch([*batch.columns, times, *columns], _FLAT)


def _defused(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    defuse = partial(pc.replace_substring_regex, pattern=r"^(\s*[=+\-@]|[\t\r])", replacement=r"'\1")
    columns = [defuse(column) if column.type == pa.string() else column for column in batch.columns]
    return pa.record_batch(columns, batch.schema)
