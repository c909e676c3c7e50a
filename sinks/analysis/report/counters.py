"""A log's counters, binned over wall time."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.report.bins import TimeBins, wall_times_ns
from sinks.arrow.catalog import Catalog
from sinks.arrow.reader import Logs, read_counter_batches


def bin_counters(logs: Logs, catalog: Catalog) -> dict[tuple[str, str], TimeBins]:
    """Bin the finite values of each counter, keyed by (name, units), with all sources together."""
    counters: dict[tuple[str, str], TimeBins] = defaultdict(TimeBins)
    for batch in read_counter_batches(logs):
        batch = batch.filter(pc.is_finite(batch["value"]))
        readings = pa.table(batch).append_column("wall_ns", [wall_times_ns(batch, "time_ns", catalog)])
        groups = readings.group_by(["name", "units"], use_threads=False)
        series = groups.aggregate([("wall_ns", "list"), ("value", "list")])
        for at, key in enumerate(series.select(["name", "units"]).to_pylist()):
            times_ns, values = (
                np.asarray(series[name][at].values) for name in ("wall_ns_list", "value_list")
            )
            counters[key["name"], key["units"]].add(times_ns, values)
    return counters
