"""Large logs, made quickly from a short real recording by repeating its runs, or from made-up calls."""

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
from sinks.arrow.schema import CALLS, DESCRIPTIONS, EVENTS

RECORDED_RUNS = 200
_BATCH_CALLS = 4096  # as a busy sink writes them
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


def write_calls(log: Path, processes: int, segments: int, segment_calls: int) -> None:
    """Write the calls of processes that each serve two models in turn, and observe a fifth of their calls."""
    (log / "events").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(_write_calls_of, log, segments, segment_calls), range(processes)))


def _write_calls_of(log: Path, segments: int, calls: int, process: int) -> None:
    source, writer = f"{process:016x}", f"20300101T000000Z-{process:012x}"
    shapes, chance = {"image": [[1, 32, 32, 3]], "text": [[1, 128]] * 2}, np.random.default_rng(process)
    models = [{"model": at, "name": name, "hash": name, "properties": "{}"} for at, name in enumerate(shapes)]
    sources = [{"host": "host", "pid": process, "wall_ns": 0, "clock_ns": 0}]
    for table, rows in (("models", models), ("sources", sources)):
        batch = pa.RecordBatch.from_pylist([{"source": source, **row} for row in rows], DESCRIPTIONS[table])
        _write(log / table / f"{writer}.arrow", DESCRIPTIONS[table], [batch])
    plain = dict.fromkeys(("cold", "block", "outlier"), False) | {"thread": 1, "gc_ns": 0, "status": 0}
    kinds = [
        plain
        | {"source": source, "model": at, "input_shapes": own, "plan": "timed" * is_observed}
        | {"observed": is_observed, "clocked": is_observed}
        for is_observed in (False, True)
        for at, own in enumerate(shapes.values())
    ]
    position = np.arange(calls)
    alike = pa.RecordBatch.from_pylist(kinds, CALLS).take(position % 2 + 2 * (position % 40 < 8))
    for number in range(segments):
        duration_ns = (chance.lognormal(13, 0.2, calls) * (1 + position % 2)).astype(np.int64)
        start_ns = number * calls * 10**7 + duration_ns.cumsum()
        rows = _replaced(alike, start_ns=start_ns, duration_ns=duration_ns, cpu_ns=duration_ns * 99 // 100)
        batches = [rows.slice(at, _BATCH_CALLS) for at in range(0, calls, _BATCH_CALLS)]
        _write(log / f"calls/{writer}-{number:06d}.arrow", CALLS, batches)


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
