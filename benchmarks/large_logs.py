"""Large logs, made quickly from a short real recording by repeating its runs with new numbers and times."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import RESNET, cifar_images, seconds
from instrument import RUN_TAG, TracingObserver
from runtime import Session
from sinks import ArrowSink, read_events
from sinks.arrow.ipc import IpcEncoder
from sinks.arrow.schema import DESCRIPTIONS, EVENTS

RECORDED_RUNS = 200
_UNOBSERVED_NS = np.geomspace(400_000, 1_600_000, 256).astype(int).tolist()  # as a sampled service has them
_TENANTS = ("eu", "us", "asia")


class Recording:
    """Real runs of ResNet-8, from which the logs of any number of processes are written."""

    def __init__(self, folder: Path) -> None:
        image = cifar_images()[0]
        with ArrowSink(folder) as log, Session(RESNET) as session, session.attach(TracingObserver(log)):
            seconds(lambda: session.run(image), RECORDED_RUNS + 1)
        self._descriptions = {
            table: pa.ipc.open_file(path).get_batch(0)
            for table in DESCRIPTIONS
            for path in folder.glob(f"{table}/*.arrow")
        }
        unobserved = [{"model": 0, "latency_ns": ns, "count": 50} for ns in _UNOBSERVED_NS]
        self._descriptions["latencies"] = pa.RecordBatch.from_pylist(unobserved, DESCRIPTIONS["latencies"])
        events = read_events(folder).combine_chunks().to_batches()[0]
        self._events = events.filter(events["run"].fill_null(0).to_numpy() > 0)  # the first run is cold
        self._is_invoke = self._events["tag"].to_numpy(zero_copy_only=False) == RUN_TAG
        self.run_rows = self._events.num_rows // int(self._is_invoke.sum())

    def write(self, log: Path, processes: int, segments: int, batches: int, batch_runs: int) -> None:
        """Write `segments` for each process, each of `batches` with `batch_runs` runs."""
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(partial(self._write_process, log, segments, batches, batch_runs), range(processes)))

    def _write_process(self, log: Path, segments: int, batches: int, batch_runs: int, process: int) -> None:
        source, writer = f"{process:016x}", f"20300101T000000Z-{process:012x}"
        for table, described in self._descriptions.items():
            own = _replaced(described, source=source, pid=1000 + process, host=f"host-{process % 20}")
            _write(log / table / f"{writer}.arrow", DESCRIPTIONS[table], [own])
        events = self._runs(source, segments * batches * batch_runs, np.random.default_rng(process))
        rows = batch_runs * self.run_rows
        for number in range(segments):
            own = [events.slice((number * batches + batch) * rows, rows) for batch in range(batches)]
            _write(log / f"events/{writer}-{number:06d}.arrow", EVENTS, own)

    def _runs(self, source: str, runs: int, chance: np.random.Generator) -> pa.RecordBatch:
        laps, rows = np.divmod(np.arange(runs * self.run_rows), self._events.num_rows)
        events, changed = self._events.take(rows), {}
        for name in ("run", "event_id", "start_ns"):
            values = self._events[name].to_numpy()
            changed[name] = values[rows] + laps * (np.ptp(values) + 1)
        parent = events["parent_id"].fill_null(-1).to_numpy()
        moved = parent + changed["event_id"] - events["event_id"].to_numpy()
        changed["parent_id"] = pa.array(moved, mask=parent < 0)
        changed["duration_ns"] = events["duration_ns"].to_numpy() + chance.integers(1000, size=len(rows))
        details = events["detail"].to_pylist()
        for run, at in enumerate(np.flatnonzero(self._is_invoke[rows]).tolist()):
            facts = {"input_shapes": [[1, 32, 32, 3]], "cpu_ns": int(changed["duration_ns"][at]) * 99 // 100}
            facts |= {"gc_ns": 0, "attributes": {"tenant": _TENANTS[run % len(_TENANTS)]}}
            details[at] = json.dumps(facts, separators=(",", ":"))
        return _replaced(events, source=source, detail=details, **changed)


def _replaced(batch: pa.RecordBatch, **columns) -> pa.RecordBatch:
    """Replace those of the columns that the batch has. A single value fills its column."""
    for name in columns.keys() & set(batch.schema.names):
        values, field = columns[name], batch.schema.field(name)
        values = pa.array([values] * batch.num_rows if np.isscalar(values) else values, field.type)
        batch = batch.set_column(batch.schema.get_field_index(name), field, values)
    return batch


def _write(path: Path, schema: pa.Schema, batches: list[pa.RecordBatch]) -> None:
    encoder = IpcEncoder(schema)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join([*map(encoder.encode, batches), encoder.footer()]))
