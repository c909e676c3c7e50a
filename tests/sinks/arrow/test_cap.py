"""What a size limit gives up, what it remembers of that, and what it never touches."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from instrument import Bus, Every, OptapError, TracingObserver, request
from optap.live.settings import size_limit
from runtime import sample
from sinks import ArrowSink, read_calls, read_events, read_requests, summarize
from sinks.arrow import cap
from sinks.arrow.expiry import read_expired
from sinks.arrow.presence import FolderLock
from tests.conftest import ROOT
from tests.recorder import serve
from tests.sinks.arrow.test_log import write_log
from tests.sinks.arrow.test_upkeep import size_bytes

WORKERS_COME_AND_GO = """
import multiprocessing, sys
from ai_edge_litert.interpreter import Interpreter
def work():
    model = Interpreter(sys.argv[1])
    model.allocate_tensors()
    for _ in range(200):
        model.invoke()
    print("pandas" in sys.modules)
work()
for _ in range(7):
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
"""


def contents(log):
    return {path: path.read_bytes() for path in log.rglob("*.arrow")}


def test_while_the_rows_fit_only_events_expire(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path, max_total_bytes=400_000) as log, bus.attach(TracingObserver(log)):
        model = bus.describe_model("net", "abc")
        for _ in range(10):
            serve(bus, 100, model, tags=["CONV"] * 60)
            log.flush()
    expired, runs = read_expired(tmp_path), read_events(tmp_path)["run"].unique().to_pylist()
    assert size_bytes(tmp_path) <= 400_000 and (len(read_calls(tmp_path)), expired.calls) == (1000, 0)
    assert expired.runs and runs == list(range(expired.runs, 1000))


def test_expired_rows_leave_their_totals_and_their_slowest(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path / "all") as whole, ArrowSink(tmp_path / "log", max_total_bytes=140_000) as log:
        bus.attach(TracingObserver(whole, log), sample=Every(50))
        model = bus.describe_model("net", "abc")
        for number in range(4000):
            with suppress(KeyError), request("odd" if number % 2 else "even"), bus.run(model):
                if not number % 30:
                    raise KeyError
            if not number % 300:
                log.flush()
    assert size_bytes(log.path) <= 140_000 and log.statistics().error is None
    expired = read_expired(log.path)
    totals = {total["name"]: total for total in expired.totals}
    assert totals.keys() == {"net", "odd", "even"}
    for name, read in ("net", read_calls), ("odd", read_requests), ("even", read_requests):
        kept = set(read(log.path)["request"].to_pylist())
        rows = [row for row in read(whole.path).to_pylist() if row.get("name", "net") == name]
        gone, total = [row for row in rows if row["request"] not in kept], totals[name]
        times_ns = sorted((row["duration_ns"] for row in gone), reverse=True)
        assert kept and gone == rows[: total["count"]]
        assert (total["failed"], total["total_ns"]) == (sum(row["status"] for row in gone), sum(times_ns))
        assert [row["duration_ns"] for row in total["slowest"]] == times_ns[:5]
        assert np.repeat(total["latencies_ns"], total["counts"])[::-1] == pytest.approx(times_ns, rel=0.02)
    assert (
        expired.calls + len(read_calls(log.path)) == expired.requests + len(read_requests(log.path)) == 4000
    )
    notes = " ".join(summarize(log.path).notes)
    assert f"{expired.calls:,} older calls and {expired.requests:,} older requests" in notes
    assert (
        f"of even: {totals['even']['count']:,} requests, of which {totals['even']['failed']} failed" in notes
    )


def test_the_totals_of_very_many_names_do_not_fill_the_log(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path, max_total_bytes=100_000) as log, bus.attach(TracingObserver(log)):
        for number in range(4000):
            with request(f"{number**5:x}"):
                pass
            if not number % 400:
                log.flush()
    totals = read_expired(tmp_path).totals
    assert size_bytes(tmp_path) <= 100_000 and len(totals) <= 4
    assert sum(total["count"] for total in totals) == 4000 - len(read_requests(tmp_path)) > 100


def test_under_a_large_limit_most_writes_take_no_lock_and_none_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(cap, "_LARGE_LIMIT_BYTES", 0)
    monkeypatch.setattr(cap, "_ALLOWANCES", 32)
    turns, wait = [], FolderLock._wait
    monkeypatch.setattr(FolderLock, "_wait", lambda *arguments: turns.append(wait(*arguments)))

    def write(_):
        bus = Bus(strict=True)
        with ArrowSink(tmp_path, max_total_bytes=800_000, group="a") as log, bus.attach(TracingObserver(log)):
            model = bus.describe_model("net", "abc")
            for _ in range(60):
                serve(bus, 30, model)
                log.flush(None)
        return log.statistics().error

    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(write, range(3)))
    expired = read_expired(tmp_path)
    assert size_bytes(tmp_path) <= 800_000 and len(turns) < 3 * 60 and expired.runs
    assert len(read_calls(tmp_path)) + expired.calls == len(read_events(tmp_path)) / 3 + expired.runs == 5400


def test_a_limit_for_the_whole_folder_takes_all_of_an_earlier_releases_files(tmp_path):
    shutil.copytree(ROOT / "tests/released/fixtures/v1-all-tables/capped", tmp_path, dirs_exist_ok=True)
    old = [path for path in contents(tmp_path) if path.parent.name != "expired"]
    for path in old:
        os.utime(path, (1, 1))
    write_log(tmp_path, 2000, max_total_bytes=100_000)
    assert not any(path.exists() for path in old)
    assert read_expired(tmp_path).runs + len(read_events(tmp_path)) / 3 == 23 + 7 + 2000


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_by_default_a_run_limits_its_own_workers_and_deletes_nothing_else(tmp_path):
    write_log(tmp_path, 3000)
    earlier = contents(tmp_path)
    command = [sys.executable, "-m", "optap", "run", "--out", tmp_path, "--every", "2", "--"]
    command += ["env", "OPTAP_RUN_MAX_BYTES=120000"]  # in place of the gigabyte
    command += [sys.executable, "-u", "-c", WORKERS_COME_AND_GO, sample.MODEL]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.split() == ["False"] * 8 and "cannot" not in result.stderr
    now, expired = contents(tmp_path), read_expired(tmp_path)
    assert earlier.items() <= now.items()
    assert 60_000 < sum(len(now[path]) for path in now.keys() - earlier.keys()) <= 120_000
    assert expired.calls and len(read_calls(tmp_path)) + expired.calls == 3000 + 8 * 200


def test_which_limit_a_command_has():
    (most_bytes, group), (_, another) = size_limit("/log", None), size_limit("/log", None)
    assert most_bytes == 10**9 and group != another
    assert size_limit("s3://bucket/log", None) == size_limit(None, None) == (None, None)
    sizes = {"500MB": 5 * 10**8, "2GiB": 2**31, "1.5 g": 15 * 10**8, "64kib": 2**16, "100000": 10**5}
    assert {size: size_limit("/log", size) for size in sizes} == {k: (v, None) for k, v in sizes.items()}
    for size in "", "500", "0", "-1GB", "1e9", "nan", "5 parsecs", "100000iB":
        with pytest.raises(ValueError, match=r"--max-size .* 500MB"):
            size_limit("/log", size)
    for out, advice in (None, "--out"), ("s3://bucket/log", "lifecycle"):
        with pytest.raises(ValueError, match=advice):
            size_limit(out, "1GB")
    with pytest.raises(OptapError, match="letters and digits"):
        ArrowSink("log", group="../up")
