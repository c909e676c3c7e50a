"""The report, as a browser shows it."""

import shutil
import sys
import time

import numpy as np
import pytest

from instrument import Bus, MinMaxRecorder, OptapError, TracingObserver
from runtime import Session, sample
from sinks import ArrowSink, MinMaxSink, report
from sinks.analysis.report.bins import TimeBins
from tests.recorder import OPERATOR

HOSTILE = '</script></svg>"><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("opening the report needs chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def opened(browser, tmp_path):
    """Writes a report and opens it. The page must request nothing and log no error."""
    path, page, requests, errors = tmp_path / "report.html", browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))

    def open_report(logs, **options):
        report(logs, path, **options)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert (requests, errors) == ([path.as_uri()], [])


def record(folder, runs, sampler=None):
    with ArrowSink(folder) as log, Session(sample.MODEL) as session:
        session.attach(TracingObserver(log), sample=sampler)
        for image in sample.digits()[0][:runs]:
            session.run(image[None])
    return folder


def test_a_page_has_charts_ranges_and_tables_that_sort(tmp_path, opened):
    with MinMaxSink(tmp_path / "ranges.bin") as sink, Session(sample.MODEL) as session:
        session.attach(MinMaxRecorder(sink))
        session.run(sample.digits()[0][:1])
    page = opened(record(tmp_path / "log", 60), ranges=tmp_path / "ranges.bin")
    assert page.locator("svg").count() == 4
    assert page.locator("#ranges tbody tr").count() == 7
    table = page.locator("h3:text('Time by operator') + div")
    for expected in ("012345", "543210"):
        table.locator("th").first.click()
        assert table.locator("td:first-child").all_inner_texts() == list(expected)


def test_two_logs_give_a_diff(tmp_path, opened):
    page = opened([record(tmp_path / name, 60) for name in ("before", "after")])
    assert page.locator("#diff details tbody tr").count() == 6


def test_names_from_a_bare_bus_stay_text_and_the_slow_operator_comes_first(tmp_path, opened):
    bus = Bus()
    with ArrowSink(tmp_path / "log") as log, bus.attach(TracingObserver(log)):
        for run in range(40):
            with bus.run():
                bus.add_event("ADD", OPERATOR, 100, 0)
                operator = bus.begin_event(HOSTILE, OPERATOR, 1)
                time.sleep(0.1 * (run == 20))
                bus.end_event(operator)
    page = opened(tmp_path / "log")
    assert page.locator("img").count() == 0
    assert page.locator("svg text", has_text="</script>").count() == 2
    assert page.locator("h3:has-text('What differed') + div td.type").first.text_content() == HOSTILE


def test_an_empty_log_and_cold_runs_say_so(tmp_path):
    report(record(tmp_path / "empty", 0), tmp_path / "empty.html")
    report(record(tmp_path / "cold", 1), tmp_path / "cold.html")
    assert "no observed runs" in (tmp_path / "empty.html").read_text()
    assert "No run was warm" in (tmp_path / "cold.html").read_text()


def test_a_file_is_not_replaced_unasked(tmp_path, optap):
    record(tmp_path / "log", 0)
    (tmp_path / "r.html").write_text("mine")
    with pytest.raises(OptapError, match="--force"):
        report(tmp_path / "log", tmp_path / "r.html")
    optap("report", "log", "--out", "r.html", "--force")
    assert "optap report" in (tmp_path / "r.html").read_text()


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "altair", None)
    with pytest.raises(OptapError, match="pip install altair"):
        report(tmp_path, tmp_path / "r.html")


def test_bins_stay_few_and_lose_nothing():
    bins = TimeBins()
    for part in np.split(np.arange(100_000), 10):
        bins.add(part * 10**6, part)
    assert 100 <= len(bins.counts) <= 201
    assert (bins.counts.sum(), bins.lows.min(), bins.highs.max()) == (100_000, 0, 99_999)
