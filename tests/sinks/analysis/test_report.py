"""The report, as a browser shows it."""

import os
import platform
import re
import shutil
import sys
import time

import numpy as np
import pytest

from instrument import (
    Bus,
    Every,
    MinMaxRecorder,
    OperatorInfo,
    OptapError,
    TracingObserver,
    annotate,
    request,
)
from runtime import Session, sample
from sinks import ArrowSink, MinMaxSink, Selection, report, summarize
from sinks.analysis.advice import rules
from sinks.analysis.advice.view import Advice
from sinks.analysis.report.charts import TimeBins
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


def publish(folder, operators_us, *, runs=30, name="net", hash="a" * 64):
    """Logs a made-up model. `operators_us` maps each operator's (type, name) to its time."""
    bus = Bus()
    model = bus.describe_model(name, hash)
    with ArrowSink(folder) as log, bus.attach(TracingObserver(log)):
        for _ in range(runs):
            with bus.run(model):
                for index, ((type, operator), time_us) in enumerate(operators_us.items()):
                    bus.add_event(type, OPERATOR, time_us, index, 0, OperatorInfo(operator))
    return folder


def record_ranges(path):
    with MinMaxSink(path) as sink, Session(sample.MODEL) as session:
        session.attach(MinMaxRecorder(sink))
        session.run(sample.digits()[0][:1])
    return path


def cells(page, table, column):
    return page.locator(f"{table} tbody tr:visible td:nth-child({column})").all_inner_texts()


def test_a_page_has_findings_and_ranges_and_tables_that_sort(tmp_path, opened):
    log = record(tmp_path / "log", 60, Every(2))
    page = opened(log, ranges=record_ranges(tmp_path / "ranges.bin"))
    findings = page.locator("#findings li").all_inner_texts()
    assert summarize(log).findings[0] in findings
    assert summarize(log).models["cost_text"][0].as_py() in findings
    assert page.locator(".model .cards div:has-text('Runs') dd").first.inner_text() == "60"
    assert len(cells(page, ".tensors", 1)) == 7 and "another" not in page.inner_text("#ranges")
    page.click(".tensors th:has-text('Width')")
    lows, highs, widths = (np.array(cells(page, ".tensors", column), float) for column in (4, 5, 6))
    assert list(widths) == sorted(widths, reverse=True) and widths == pytest.approx(highs - lows, rel=0.01)
    assert "outside operators" in page.inner_text(".outside") and "bserving" in page.inner_text(".outside")
    for expected in ("012345", "543210"):
        page.locator(".operators th").first.click()
        assert re.findall(r"#(\d)", " ".join(cells(page, ".operators", 1))) == list(expected)


def test_requests_generations_and_calls_without_events_are_all_on_the_page(tmp_path, opened):
    with ArrowSink(tmp_path / "log") as log, Session(sample.MODEL) as session:
        session.run(image := sample.digits()[0][:1])
        session.attach(TracingObserver(log), sample=Every(10, warmup=1000))
        for number in range(50):
            with request(HOSTILE) as current:
                session.run(image), session.run(image)
                time.sleep(0.3 * (number == 30))
                current.model_name, current.first_token_ns, current.decode_ns = "small", 10**6, 10**9
                current.prompt_tokens, current.output_tokens, current.batch_size = 3, 21, 1
    page = opened(tmp_path / "log")
    assert [cells(page, ".requests", column) for column in (1, 2)] == [[HOSTILE], ["50"]]
    assert page.locator("img").count() == 0 and "2 runs of digits" in page.inner_text("#slowest .request")
    assert re.match(r"[3-9]\d\d ms", page.inner_text("#slowest .request b"))
    for part, count in ("#requests", 50), (".model", 100):
        tips = [bar.get_attribute("data-tip") for bar in page.locator(f"{part} .bar").all()]
        assert sum(int(tip.split()[0]) for tip in tips) == count and page.locator(f"{part} .point").count()
    assert [cells(page, ".generation", column) for column in (1, 3, 5)] == [["small"], ["1.00 ms"], ["20"]]


def test_ranges_of_another_model_give_a_warning(tmp_path, opened, caplog):
    page = opened(publish(tmp_path / "log", {("ADD", "add"): 10}), ranges=record_ranges(tmp_path / "r.bin"))
    for text in (caplog.text, page.inner_text("#findings"), page.inner_text("#ranges")):
        assert "r.bin were recorded on another model than net" in text


def test_every_row_can_be_reached_and_long_names_stay_distinct(tmp_path, opened):
    names = [f"{'outer_scope/' * 6}block_{n}/{'inner_scope/' * 6}Add" for n in range(150)]
    page = opened(publish(tmp_path / "log", {("ADD", name): 10 for name in names}, runs=2))
    assert len(cells(page, ".operators", 1)) == 10
    page.click(".operators .more")
    assert len(set(page.locator(".operators tr:visible small").all_inner_texts())) == 150
    page.fill(".operators input", "OUTER_scope/block_149/ add")
    assert [text.split()[1] for text in cells(page, ".operators", 1)] == ["#149"]


def test_the_flame_graph_has_each_layer_as_wide_as_its_time_and_zooms(tmp_path, opened):
    times_us = {("CONV", "stem/a/conv"): 1000, ("CONV", "head/b/conv"): 1000, ("ADD", "head/c/add"): 2000}
    page = opened(publish(tmp_path / "log", times_us))

    def width(layer):
        return page.locator(f".flame button[data-tip^='{layer}']").first.bounding_box()["width"]

    assert width("head") == pytest.approx(3 * width("stem"), rel=0.02)
    page.locator(".flame button[data-tip^='head/c']").click()
    assert width("head/c") == page.locator(".flame").bounding_box()["width"]
    whole = width("head/c")
    page.click(".zoom .out")
    assert width("head/c") == pytest.approx(whole * 2 / 3, rel=0.02)
    page.click(".zoom .whole")
    assert width("head") == pytest.approx(3 * width("stem"), rel=0.02) and page.is_disabled(".zoom .out")


def test_pointing_at_a_narrow_mark_gives_its_own_figures(tmp_path, opened):
    page = opened(record(tmp_path / "log", 100))
    # These are closer together than their areas are wide, and the last one lies over the others.
    page.evaluate("""() => {
        const height = "--y:50%;--low:40%;--high:60%";
        const point = (x, n) => `<i class=point data-tip=${n} style="--x:${x}px;${height}"></i>`;
        document.querySelector(".plot").innerHTML = [100, 102, 104].map(point).join("");
        const bar = ([x, width], n) => `<i data-tip=${n} style="left:${x}px;width:${width}px"></i>`;
        document.querySelector(".track").innerHTML = [[100, 0.1], [101, 0.1], [102, 50]].map(bar).join("");
    }""")
    for area, places_px in (".plot", (100, 102, 104)), (".track", (101, 102.4, 110)):
        page.locator(area).first.scroll_into_view_if_needed()
        box = page.locator(area).first.bounding_box()
        for number, x in enumerate(places_px):
            page.mouse.move(box["x"] + x, box["y"] + box["height"] / 2)
            assert page.locator("#tip").text_content() == str(number)


def test_the_page_opens_with_three_pieces_of_advice_and_then_the_service(tmp_path, opened, monkeypatch):
    def rule(view):
        for rank in range(4):
            cure, place = f"Call `fix({rank}) < 1`.", {"file": "/srv/my shop/app.py", "line": 7}
            yield Advice("own", f"Cause {rank}.", HOSTILE, cure, view.work_ns * (rank + 1), 2.5, **place)

    monkeypatch.setattr(rules, "RULES", [rule])
    page = opened(record(tmp_path / "log", 5))
    order = [section.get_attribute("id") for section in page.locator("section").all()]
    assert order[:4] == ["advice", "latency", "slowest", "findings"]
    assert page.locator(".advice h3").all_inner_texts() == ["1. Cause 3.", "2. Cause 2.", "3. Cause 1."]
    facts = page.locator(".advice").first.locator("dd").all_inner_texts()
    assert facts == ["Call fix(3) < 1.", "app.py:7", HOSTILE, "About 2.5 times as fast."]


def test_what_tells_of_people_and_machines_is_left_out_unless_asked(tmp_path):
    bus, log = Bus(), tmp_path / "log"
    settings = {"delegates": "/opt/secret/libnpu.so;cache=C:\\secret\\npu"}
    models = [
        bus.describe_model("net", user * 8, settings | {"path": f"/home/{user}/net.onnx"})
        for user in ("alice", "carol")
    ]
    with ArrowSink(log) as sink, bus.attach(TracingObserver(sink)):
        for model in models * 3:
            with request("GET /home/feed", email="bob@example.com", tenant="acme") as current, bus.run(model):
                current.trace_id = "f00d" * 8
                bus.add_event("ADD", OPERATOR, 10, 0, 0, OperatorInfo("/encoder/layer.0/Add"))
    host = f"{os.getpid()} on {platform.node()}"
    private = [host, "bob@example.com", "acme", "f00df00d", "alice/", "secret"]

    def shown(**options):
        report(log, tmp_path / "r.html", overwrite=True, **options)
        text = (tmp_path / "r.html").read_text()
        assert all(name in text for name in ("GET /home/feed", "/encoder/layer.0/Add", "libnpu.so"))
        return [value for value in private if value in text]

    assert shown() == []
    assert shown(select=Selection(where="tenant=acme", host=platform.node())) == [host, "acme"]
    assert shown(show_private=True) == private


@pytest.mark.parametrize(
    ("last_us", "runs", "has_a_leader"), [(1040, 200, False), (1300, 2, False), (1300, 200, True)]
)
def test_nothing_is_the_costliest_by_a_difference_within_the_noise(tmp_path, last_us, runs, has_a_leader):
    times_us = {
        ("CONV", f"block_{block}/{part}/conv"): last_us if (block, part) == (2, "b") else 1000
        for block in range(3)
        for part in "ab"
    }
    text = " ".join(summarize(publish(tmp_path, times_us, runs=runs)).findings)
    leader = ["costliest operator is CONV #5", "costliest layer is block_2"]
    equals = ["no operator stands out: 6 take", "No layer stands out: 3 take"]
    assert [words for words in leader + equals if words in text] == (leader if has_a_leader else equals)


def test_a_diff_has_raw_ratios_and_keeps_the_logs_apart(tmp_path, opened):
    before, after = (
        publish(tmp_path / name / "log", {("CONV", "conv"): 100 * factor, ("ADD", "add"): 10 * factor})
        for name, factor in (("before", 1), ("after", 3))
    )
    page = opened([before, after])
    assert [cells(page, ".changed", column)[0] for column in (2, 3, 4)] == ["100 µs", "300 µs", "3.00\xd7"]
    assert "before/log, 30 observed runs" in page.inner_text("#diff .cards")
    assert cells(page, "#model-0 .operators", 2) == ["300 µs", "30.0 µs"]
    page.click("#baseline > summary")
    assert cells(page, "#baseline .operators", 2) == ["100 µs", "10.0 µs"]


def test_the_slowest_run_names_its_scope_and_operator_as_text_on_a_phone(tmp_path, opened):
    bus = Bus()
    with ArrowSink(tmp_path / "log") as log, bus.attach(TracingObserver(log)):
        for run in range(40):
            with annotate(tenant=f"t{run}"), bus.run(), bus.scope("decode"):
                for index in range(20):
                    bus.add_event(f"CHEAP_{index}", OPERATOR, 1, index)
                operator = bus.begin_event(HOSTILE, OPERATOR, 20)
                time.sleep(0.5 * (run == 20))
                bus.end_event(operator)
    page = opened(tmp_path / "log", show_private=True)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("img").count() == 0
    assert "tenant=t20" in page.inner_text(".slowest") and HOSTILE in page.inner_text(".slowest li")
    assert page.locator(".slowest .lane b span").all_inner_texts()[:2] == ["scope decode", HOSTILE]
    page.locator(".slowest .operator i").first.hover()
    assert re.fullmatch(rf"{re.escape(HOSTILE)} #20\s+[\d.]+ m?s", page.inner_text("#tip"))
    assert page.locator(".slow td").first.text_content().startswith(HOSTILE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    share = page.locator(".operators td.share").first.bounding_box()
    assert share["x"] + share["width"] <= 390


def test_latency_is_drawn_against_input_size(tmp_path, opened, corpus):
    with ArrowSink(tmp_path / "log") as log, Session(corpus / "models/magika_v3_3.onnx") as session:
        session.attach(TracingObserver(log))
        for batch in (1, 2, 4) * 3:
            session.run(np.zeros((batch, 2048), np.int32))
    points = opened(tmp_path / "log").locator(".chart:has-text('against input size') .point").all()
    assert [point.get_attribute("data-tip").split()[1] for point in points] == ["1x2048", "2x2048", "4x2048"]


def test_scopes_outside_runs_are_on_the_timeline_and_failures_among_the_findings(tmp_path, opened):
    with ArrowSink(tmp_path / "log") as log, Session(sample.MODEL) as session:
        session.attach(TracingObserver(log))
        for image in sample.digits()[0][:3]:
            with session.bus.scope("handler"):
                session.run(image[None])
        with pytest.raises(KeyError), session.bus.run():
            raise KeyError
    page = opened(tmp_path / "log")
    assert page.locator(".slowest .scope b span").all_inner_texts() == ["scope handler"]
    assert page.locator(".slowest .scope i").count() == 1
    assert "1 run of the program failed" in page.inner_text("#findings")


def test_a_selection_holds_for_the_charts_too_and_is_stated(tmp_path, opened):
    log, select = publish(tmp_path / "log", {("ADD", "add"): 10}), Selection(runs="7")
    page = opened(log, select=select)
    assert "only: runs 7." in page.inner_text("#selection") and "run 7" in page.inner_text(".slowest h3")
    assert page.locator(".point").count() == 1
    with pytest.raises(OptapError, match="compares whole logs"):
        report(log, tmp_path / "other.html", baseline=log, select=select)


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
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(OptapError, match="pip install jinja2"):
        report(tmp_path, tmp_path / "r.html")


def test_bins_stay_few_and_lose_nothing():
    bins = TimeBins()
    for part in np.split(np.arange(100_000), 10):
        bins.add(part * 10**6, part)
    assert 60 <= len(bins.counts) <= 121
    assert (bins.counts.sum(), bins.lows.min(), bins.highs.max()) == (100_000, 0, 99_999)
