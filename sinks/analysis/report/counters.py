"""A log's counters, binned over wall time."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.report.bins import TimeBins
from sinks.arrow.catalog import Catalog
from sinks.arrow.reader import Logs, read_counter_batches


def bin_counters(logs: Logs, catalog: Catalog) -> dict[tuple[str, str], TimeBins]:
    """Bin the finite values of each counter, keyed by (name, units), with all sources together."""
    counters: dict[tuple[str, str], TimeBins] = defaultdict(TimeBins)
    for batch in read_counter_batches(logs):
        finite = pc.is_finite(batch["value"])
        groups = pa.table(batch.filter(finite)).group_by(["source", "name", "units"], use_threads=False)
        series = groups.aggregate([("time_ns", "list"), ("value", "list")])
        for at, key in enumerate(series.select(["source", "name", "units"]).to_pylist()):
            times_ns = np.asarray(series["time_ns_list"][at].values)
            values = np.asarray(series["value_list"][at].values)
            counters[key["name"], key["units"]].add(times_ns + catalog.wall_offset_ns(key["source"]), values)
    return counters
