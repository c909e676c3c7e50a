"""A log has a row for every call and every request, or counts it as lost."""

from collections import Counter

import duckdb
import pyarrow.dataset
import pytest

from instrument import Every, TracingObserver, request
from runtime import Session
from sinks import ArrowSink, read_calls, read_requests
from sinks.arrow.reader import list_segments, read_catalog, read_segments
from sinks.arrow.schema import CALLS
from sinks.delivery import queue
from tests import models

NEGATE = models.chain("NEG")


def serve(session, runs):
    for _ in range(runs):
        session.run(models.noise(1, 4))


def kinds_of_calls(log):
    """Count the calls by whether they were observed, and whether they were clocked."""
    return Counter((row["observed"], row["clocked"]) for row in read_calls(log).to_pylist())


def test_calls_that_another_observer_slowed_are_told_apart(tmp_path):
    with (
        ArrowSink(tmp_path / "log") as log,
        ArrowSink(tmp_path / "other") as other,
        Session(NEGATE) as session,
    ):
        session.attach(TracingObserver(log), sample=Every(2))
        serve(session, 4)
        with session.attach(TracingObserver(other)):
            serve(session, 6)
    assert kinds_of_calls(tmp_path / "log") == {(True, True): 5, (False, False): 2, (False, True): 3}


@pytest.mark.parametrize("on_full", ["drop", "block"])
def test_calls_reach_the_disk_though_none_is_sampled_after_them(tmp_path, on_full):
    with ArrowSink(tmp_path, on_full=on_full) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(10**9))
        serve(session, 20)
        assert log.flush()
        assert len(read_calls(tmp_path)) == 20


def test_the_writer_does_not_wait_for_room_in_its_own_queue(tmp_path):
    with ArrowSink(tmp_path, capacity=1, on_full="block") as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(2))
        serve(session, 60)
    assert kinds_of_calls(tmp_path) == {(True, True): 30, (False, False): 30}


@pytest.mark.parametrize("room", [10**6, 5])
def test_with_a_full_queue_every_call_and_request_is_recorded_or_counted(tmp_path, monkeypatch, room):
    monkeypatch.setattr(queue, "_MAX_ROWS", room)
    with ArrowSink(tmp_path, capacity=10) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(10))
        for _ in range(1000):
            with request("job"):
                serve(session, 3)
    drops = read_catalog(tmp_path).tables["drops"].values()
    calls, requests = (sum(row[name] for row in drops) for name in ("lost_calls", "lost_requests"))
    assert (len(read_calls(tmp_path)) + calls, len(read_requests(tmp_path)) + requests) == (3000, 1000)
    assert bool(calls) == bool(requests) == (room == 5)


def test_sealing_joins_a_quiet_services_small_batches(tmp_path):
    with ArrowSink(tmp_path) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(10))
        for _ in range(12):
            serve(session, 2)
            log.flush()
        calls, listed = read_calls(tmp_path), list_segments(tmp_path, "calls")
    (sealed,) = (tmp_path / "calls").iterdir()
    assert pyarrow.ipc.open_file(sealed).num_record_batches == 1 and len(calls) == 24
    assert read_calls(tmp_path) == calls and sum(map(len, read_segments(listed, CALLS))) == 24


@pytest.fixture
def served(tmp_path):
    """A log of three requests, each with a block around two calls of as many samples as its number."""
    with ArrowSink(tmp_path) as log, Session(models.branching()) as session:
        session.bus.attach(TracingObserver(log), sample=Every(2))
        for size in 1, 2, 3:
            with request("job", size=size), session.bus.run():
                for _ in range(2):
                    session.run(models.noise(size, 8), models.noise(size, 4))
            log.flush()
    return tmp_path


def test_a_block_is_no_call_of_a_model_unless_it_is_asked_for(served):
    calls = read_calls(served)
    (name,) = {row["name"] for row in read_catalog(served).tables["models"].values()}
    assert calls["model_name"].to_pylist() == [name] * 6
    assert Counter(read_calls(served, blocks=True)["model_name"].to_pylist()) == {name: 6, None: 3}


def test_duckdb_joins_calls_to_their_requests(served):
    calls, requests = (
        pyarrow.dataset.dataset(served / name, format="arrow") for name in ("calls", "requests")
    )
    query = """select requests.attributes, input_shapes, count(*) from calls join requests using (request)
        where not block group by all order by all"""
    with duckdb.connect() as database:
        database.register("calls", calls).register("requests", requests)
        found = database.sql(query).fetchall()
    assert found == [(f'{{"size":{size}}}', [[size, 8], [size, 4]], 2) for size in (1, 2, 3)]


def test_polars_reads_calls_and_requests(served):
    polars = pytest.importorskip("polars")
    calls = read_calls(served, blocks=True).drop_columns("model_name")
    for table, rows in ("calls", calls), ("requests", read_requests(served)):
        assert polars.scan_ipc(served / table / "*.arrow").collect().to_dicts() == rows.to_pylist()
