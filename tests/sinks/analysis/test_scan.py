"""The one pass over a log, and the tallies that it feeds."""

import numpy as np

from instrument import Bus, OperatorInfo, TracingObserver, rounded_ns
from sinks import ArrowSink, diff, report
from sinks.analysis import scan
from sinks.analysis.diff import samples
from sinks.analysis.histogram import buckets_of
from tests.recorder import OPERATOR


def publish(folder):
    """Three writers, whose operators come in different orders."""
    for order in ((0, 1, 2), (2, 1), (1, 0, 2)):
        bus = Bus()
        model = bus.describe_model("net", "a" * 64)
        with ArrowSink(folder) as log, bus.attach(TracingObserver(log)):
            for run in range(30):
                with bus.run(model):
                    for index in order:
                        bus.add_event(
                            "ADD", OPERATOR, 100 * (index + 1) + run, index, 0, OperatorInfo(f"n{index}")
                        )
    return folder


def test_a_report_with_a_diff_reads_each_segment_once(tmp_path, monkeypatch):
    logs, read, original = [publish(tmp_path / name) for name in "ab"], [], scan.read_segments
    monkeypatch.setattr(
        scan, "read_segments", lambda share, *rest: read.extend(share) or original(share, *rest)
    )
    report(logs, tmp_path / "r.html")
    assert len(read) == len({segment.path for segment in read}) == 12  # of events and of calls


def test_a_report_and_a_sample_are_the_same_however_the_segments_are_shared_out(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_RUNS", 50)
    log, pages, diffs = publish(tmp_path / "log"), [], []
    for share_bytes in (2**30, 1):
        monkeypatch.setattr(scan, "_SHARE_BYTES", share_bytes)
        report(log, tmp_path / "r.html", overwrite=True)
        page = (tmp_path / "r.html").read_text()
        pages.append(page[: page.index('class="typical"')])  # which is one of the batches' median runs
        diffs.append(diff(log, log).operators)
    assert pages[0] == pages[1]
    assert diffs[0] == diffs[1]
    assert [ns // 100_000 for ns in diffs[1].sort_by("index")["after_median_ns"].to_pylist()] == [1, 2, 3]


def test_histograms_have_the_buckets_in_which_latencies_are_counted():
    durations_ns = np.unique(np.geomspace(1, 1e12, 100_000).astype(np.int64))
    assert np.array_equal(np.diff(buckets_of(durations_ns)) > 0, np.diff(rounded_ns(durations_ns)) > 0)
