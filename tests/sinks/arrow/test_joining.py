"""Small batches are read as large ones, with the same rows and the same answers."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pytest

from instrument import Bus, TracingObserver
from sinks import ArrowSink, read_event_batches, read_events, summarize
from sinks.analysis.runs import PlacedEvents
from sinks.arrow.ipc import IpcEncoder
from sinks.arrow.reader import list_segments, read_catalog, read_segments
from sinks.arrow.schema import CALLS, DESCRIPTIONS, EVENTS
from sinks.files import DamagedLogWarning


def random_batch(chance, rows):
    """Each column has no nulls, some or only nulls. Slices leave padding and offsets in what is written."""
    columns = []
    for field in EVENTS:
        values = chance.integers(4, size=rows + 11)
        if field.type == pa.string():
            values = np.array(["", "a", "größe", "x" * 70])[values * chance.integers(2)]
        is_null = chance.random(len(values)) < chance.choice([0, 0.3, 1])
        columns.append(pa.array(values, mask=is_null).cast(field.type))
    return pa.record_batch(columns, EVENTS).slice(chance.choice([0, 3, 8]), rows)


def write_segments(log, segments, schema=EVENTS):
    (log / "events").mkdir()
    for number, batches in enumerate(segments):
        encoder = IpcEncoder(schema)
        content = b"".join([*map(encoder.encode, batches), encoder.footer()])
        (log / "events" / f"{number:04d}.arrow").write_bytes(content)


@pytest.mark.parametrize("seed", range(8))
def test_joined_batches_equal_what_was_written(tmp_path, seed):
    chance = np.random.default_rng(seed)
    segments = [
        [random_batch(chance, chance.choice([0, 1, 8, 19, 300])) for _ in "ab"] for _ in range(1 + seed)
    ]
    write_segments(tmp_path, segments)
    written = pa.Table.from_batches(batch for batches in segments for batch in batches)
    events = read_events(tmp_path)
    events.validate(full=True)
    assert events.equals(written)
    (some,) = read_event_batches(tmp_path, ["detail", "cold", "run"])
    assert pa.table(some).equals(written.select(["detail", "cold", "run"]))


@pytest.mark.parametrize("seed", range(6))
def test_lists_and_structs_are_joined_too(tmp_path, seed):
    chance = random.Random(seed)
    frames = pa.list_(pa.struct({"name": pa.string(), "is_own": pa.bool_()}))
    schema = pa.schema([CALLS.field("input_shapes"), ("frames", frames), ("n", pa.int64())], CALLS.metadata)
    shapes = [None, [], [[]], [[1, 128], None, [7]]]
    stacks = [None, [], [{"name": "größe", "is_own": True}, None, {"name": None, "is_own": False}]]
    batches = []
    for _ in range(1 + 3 * seed):
        kinds = [chance.sample(each, chance.choice([1, 1, 3])) for each in (shapes, stacks, [1, 2, None])]
        columns = [chance.choices(each, k=30) for each in kinds]
        batches.append(pa.record_batch(columns, schema).slice(chance.choice([0, 3]), chance.choice([1, 19])))
    write_segments(tmp_path, [batches], schema)
    (joined,) = read_segments(list_segments(tmp_path, "events"), schema)
    joined.validate(full=True)
    assert joined.to_pylist() == pa.Table.from_batches(batches).to_pylist()


def test_batches_are_large_but_bounded_and_none_is_split(tmp_path):
    write_segments(tmp_path, [[random_batch(np.random.default_rng(0), 7000)]] * 20)
    assert [batch.num_rows for batch in read_event_batches(tmp_path, ["tag"])] == [56_000, 56_000, 28_000]


def test_a_damaged_segment_and_another_tools_keep_the_others_in_order(tmp_path):
    chance = np.random.default_rng(0)
    batches = [random_batch(chance, 20) for _ in range(5)]
    write_segments(tmp_path, [[batch] for batch in batches])
    damaged = tmp_path / "events/0001.arrow"
    damaged.write_bytes(damaged.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"\x28\xb5\x2f\xfe", 1))
    with pa.ipc.new_file(tmp_path / "events/0003.arrow", EVENTS) as writer:
        writer.write_batch(batches[3])
    with pytest.warns(DamagedLogWarning, match="0001.arrow.*checksum"):
        assert read_events(tmp_path).equals(pa.Table.from_batches([batches[0], *batches[2:]]))


@pytest.mark.parametrize("runs", [1, 3])
def test_events_stay_with_their_run_among_other_processes_and_copies(tmp_path, runs):
    for bus in (Bus(strict=True), Bus(strict=True)):
        with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
            for _ in range(runs):
                with bus.run(), bus.scope("work"):
                    pass
    for segment in list(tmp_path.glob("events/*")):
        shutil.copy(segment, segment.with_stem(f"{segment.stem}-copy"))
    placed = list(map(PlacedEvents, read_event_batches(tmp_path)))
    assert sum(len(events.owner) for events in placed) == 8 * runs
    for events in placed:
        assert events.owner.tolist() == [row | 1 for row in range(len(events.owner))]


def test_each_process_keeps_its_own_description_of_an_operator(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "operators").mkdir()
    schema, names = DESCRIPTIONS["operators"], {"a": "conv", "b": "conv", "c": "other"}
    for source, name in names.items():
        row = {"source": source, "model": 0, "type": "CONV", "name": name, "input_shapes": [[1, 2]]}
        encoder = IpcEncoder(schema)
        content = encoder.encode(pa.RecordBatch.from_pylist([row], schema)) + encoder.footer()
        (tmp_path / "operators" / f"{source}.arrow").write_bytes(content)
    rows = read_catalog(tmp_path).tables["operators"]
    assert [(key[0], row["source"], row["name"]) for key, row in rows.items()] == [
        (source, source, name) for source, name in names.items()
    ]


def test_a_summary_is_the_same_however_the_segments_are_shared_out(tmp_path, monkeypatch):
    for _ in range(12):
        bus = Bus(strict=True)
        with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)), bus.run(), bus.scope("work"):
            pass
    together = summarize(tmp_path)
    monkeypatch.setattr("sinks.analysis.scan._SHARE_BYTES", 1)
    assert together.runs == 12 and summarize(tmp_path) == together
