"""A log, rewritten for other tools."""

from __future__ import annotations

import itertools
from pathlib import Path

import pyarrow as pa

from instrument.errors import UsageError
from sinks.arrow.catalog import Catalog
from sinks.arrow.reader import Logs, as_list, read_catalog, read_counter_batches, read_event_batches
from sinks.chrome.encoder import FOOTER, HEADER, ChromeEncoder
from sinks.files import StrPath, written_atomically


def export(logs: Logs, out: StrPath, *, format: str = "chrome", overwrite: bool = False) -> int:
    """Write the logs' events to the file `out`, and return how many there were."""
    if format.lower() != "chrome":
        raise UsageError(f"there is no format {format!r}; choose chrome")
    logs = as_list(logs)
    catalog = read_catalog(logs)
    with written_atomically(out, overwrite=overwrite) as draft:
        return _write_chrome(logs, catalog, draft)


def _write_chrome(logs: Logs, catalog: Catalog, path: Path) -> int:
    starts = read_event_batches(logs, ["source", "start_ns"])
    times = (batch.select(["source", "time_ns"]) for batch in read_counter_batches(logs))
    firsts = (
        row["ns_min"] + catalog.wall_offset_ns(row["source"])
        for batch in itertools.chain(starts, times)
        for row in pa.table(batch.columns, ["source", "ns"])
        .group_by("source")
        .aggregate([("ns", "min")])
        .to_pylist()
    )
    encoder, count = ChromeEncoder(catalog, min(firsts, default=0)), 0
    with path.open("w", encoding="utf-8") as file:
        file.write(HEADER)
        for batch in read_event_batches(logs):
            file.writelines(encoder.encode(batch))
            count += batch.num_rows
        file.writelines(map(encoder.encode_counters, read_counter_batches(logs)))
        file.write(FOOTER)
    return count
