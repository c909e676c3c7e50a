"""The figures that come from all calls and requests, on logs whose times are made up and so are known."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
from rich.console import Console

import optap
from instrument import EventType, Every, TracingObserver
from optap.cli.tables import print_summary
from runtime import Session
from sinks import ArrowSink, Selection, summarize
from sinks.analysis import scan
from sinks.arrow.schema import DESCRIPTIONS, SEGMENTED
from tests import models

US, MS = 1000, 1_000_000
INVOKE, OPERATOR = int(EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT), int(EventType.OPERATOR_INVOKE_EVENT)
FLAGS = dict.fromkeys(("cold", "block", "observed", "clocked", "outlier"), False)
PLAIN = {
    "source": "s",
    "model": 0,
    "status": 0,
    "gc_ns": 0,
    "thread": 1,
    "plan": "",
    "backend": "",
    "phase": "",
}
PLAIN |= {"name": "net", "hash": "a" * 64, "properties": "{}", "model_ns": 0, "calls": 0, **FLAGS}
chance = np.random.default_rng


def write(folder, **tables):
    """Each table's rows are spread over two files. A row without a start begins when the last one ended."""
    (folder / "events").mkdir()
    for table, rows in ({"models": [{}]} | tables).items():
        (folder / table).mkdir(exist_ok=True)
        schema, starts_ns = (
            (SEGMENTED | DESCRIPTIONS)[table],
            np.cumsum([r.get("duration_ns", 0) for r in rows]),
        )
        rows = [
            PLAIN | {"start_ns": int(end) - r.get("duration_ns", 0)} | r
            for r, end in zip(rows, starts_ns, strict=True)
        ]
        cut = 0 if table == "events" else len(rows) // 2
        for number, part in enumerate((rows[:cut], rows[cut:])):
            with pa.ipc.new_file(folder / table / f"made-up-{number}.arrow", schema) as file:
                file.write_table(pa.Table.from_pylist(part, schema))
    return folder


def calls(durations_ns, **columns):
    columns = {name: np.broadcast_to(values, len(durations_ns)).tolist() for name, values in columns.items()}
    rows = zip(np.asarray(durations_ns, np.int64).tolist(), *columns.values(), strict=True)
    return [dict(zip(("duration_ns", *columns), row, strict=True)) for row in rows]


def runs(*kinds):
    """A kind is a count of runs, the microseconds of operators A and B, and whether they are outliers."""
    times = [kind[1:] for kind in kinds for _ in range(kind[0])]
    return [
        {
            "run": run,
            "event_id": 3 * run + at,
            "parent_id": 3 * run if at else None,
            "tag": tag,
            "outlier": outlier,
        }
        | {
            "event_type": OPERATOR if at else INVOKE,
            "metadata1": at,
            "metadata2": 0,
            "duration_ns": us * US + 1,
        }
        for run, (a_us, b_us, outlier) in enumerate(times)
        for at, (tag, us) in enumerate((("invoke", a_us + b_us + 10), ("A", a_us), ("B", b_us)))
    ]


def screen(summary):
    console = Console(file=io.StringIO(), width=120)
    print_summary(summary, console)
    return console.file.getvalue()


def test_latencies_are_those_of_all_calls_but_the_cold_first(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_SHARE_BYTES", 1)
    durations_ns = chance(0).lognormal(14, 1, 3000).astype(int)
    rows = calls(durations_ns, observed=np.arange(3000) % 9 == 0, status=(np.arange(3000) % 100 == 0) * 1)
    summary = summarize(write(tmp_path, calls=[{"duration_ns": 5000 * MS, "cold": True}, *rows]))
    (row,) = json.loads(summary.to_json())["models"]
    assert (row["calls"], row["failed"], row["cold"], row["max_ns"]) == (3001, 30, 1, durations_ns.max())
    expected = np.quantile(durations_ns, [0.5, 0.95, 0.99])
    assert [row["median_ns"], row["p95_ns"], row["p99_ns"]] == pytest.approx(expected, rel=0.01)
    assert row["tail_share"] == pytest.approx(
        np.sort(durations_ns)[-30:].sum() / durations_ns.sum(), rel=0.01
    )
    assert row["calls_per_s"] == pytest.approx(3001 / (5 + durations_ns.sum() / 1e9))
    assert (
        f"takes {row['median_ns'] / MS:.2f} ms" in summary.findings[0]
        and "one of 5.00 s" in summary.findings[0]
    )
    assert "3,001" in screen(summary) and "no observed runs" not in screen(summary)


def test_cold_calls_count_when_they_are_not_just_the_first(tmp_path):
    rows = calls([9 * MS] * 30, cold=True) + calls([MS] * 10)
    assert summarize(write(tmp_path, calls=rows)).models["median_ns"].to_pylist() == [9 * MS]


@pytest.mark.parametrize("cost", [0, 0.05])
def test_neither_load_nor_shapes_nor_stalls_hide_or_invent_a_cost(tmp_path, cost):
    """Most observed calls come early, when the load is light, and have the large input."""
    random, position = chance(1), np.arange(8000)
    is_large = random.random(8000) < 0.3
    is_observed = random.random(8000) < np.where(position < 2000, 0.6, 0.1) * np.where(is_large, 1, 0.5)
    durations_ns = MS * (1 + position / 1000) * (1 + 3 * is_large) * random.lognormal(0, 0.05, 8000)
    durations_ns *= (1 + cost * is_observed) * np.where(random.random(8000) < 0.02, 50, 1)
    rows = calls(durations_ns, observed=is_observed, clocked=is_observed)
    rows = [
        row | {"input_shapes": [[64 if large else 8, 4]]} for row, large in zip(rows, is_large, strict=True)
    ]
    (row,) = summarize(write(tmp_path, calls=rows)).models.to_pylist()
    assert cost - 0.025 < row["cost_low"] <= cost <= row["cost_high"] < cost + 0.025
    assert ("Observing adds" if cost else "cannot tell") in row["cost_text"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"observed": True, "clocked": True}, "no control calls"),
        ({"observed": np.arange(200) % 2 == 0, "clocked": True}, "no control calls"),
        ({"observed": np.arange(200) == 50}, "cannot tell"),
    ],
)
def test_a_cost_is_not_guessed(tmp_path, columns, words):
    (row,) = summarize(write(tmp_path, calls=calls([MS] * 200, **columns))).models.to_pylist()
    assert row["cost"] is None and words in row["cost_text"]


@pytest.mark.parametrize(
    ("kinds", "per_run_us", "tail_shares"),
    [
        ([(80, 80, 10, False), (20, 80, 9000, False)], [80, 10], [0, 1]),  # stalls in the sample
        ([(20, 80, 10, False), (90, 9000, 10, True)], [80, 10], [1, 0]),  # more outliers than sampled runs
        ([(50, 80, 10, False), (50, 120, 1990, False)], [100, 1000], [None, None]),  # two kinds of run
    ],
)
def test_shares_describe_a_typical_run_and_add_up(tmp_path, kinds, per_run_us, tail_shares):
    summary = summarize(write(tmp_path, events=runs(*kinds)))
    operators, (section,) = summary.operators.to_pydict(), summary.sections.to_pylist()
    assert [ns // US for ns in operators["per_run_ns"]] == per_run_us
    assert sum(operators["share"]) + section["unattributed_ns"] / section["typical_ns"] == pytest.approx(1)
    assert operators["tail_share"] == pytest.approx(tail_shares)


@pytest.mark.parametrize(
    ("others", "names"),
    [
        ([{"path": "/x/a/v1/net.onnx"}, {"path": "/x/b/v1/net.onnx"}], ["a/v1/net", "b/v1/net"]),
        ([{"path": "/a/net.onnx", "threads": n} for n in (1, 4)], ["net (threads 1)", "net (threads 4)"]),
        ([{}, {}], ["net 00000000", "net 11111111"]),
    ],
)
def test_models_of_one_name_are_told_apart(tmp_path, others, names):
    described = [
        {"model": n, "hash": str(n) * 64, "properties": json.dumps(own)} for n, own in enumerate(others)
    ]
    log = write(tmp_path, models=described, calls=calls([MS, MS], model=[0, 1]))
    assert summarize(log).models["name"].to_pylist() == names
    assert summarize(log, select=Selection(model=names[1])).models["model"].to_pylist() == [1]


def test_notes_say_what_was_lost(tmp_path):
    drops = dict.fromkeys(DESCRIPTIONS["drops"].names, 0) | {
        "writer": "w",
        "lost_calls": 7,
        "lost_requests": 1,
    }
    lost, given_up = summarize(write(tmp_path, drops=[drops], calls=calls([MS] * 3, outlier=True))).notes[
        ::-1
    ]
    assert "7 calls and 1 request" in lost and "events of 3 slow" in given_up


def test_requests_alone_make_a_summary(tmp_path):
    rows = calls([MS] * 199 + [801 * MS], name="GET /", request=np.arange(200), status=[1, 1] + [0] * 198)
    summary = summarize(write(tmp_path, models=[], requests=rows), slowest=1)
    (row,), (slow,) = summary.requests.to_pylist(), summary.slowest.to_pylist()
    assert (row["count"], row["failed"], row["median_ns"], row["tail_share"]) == (200, 2, MS, 0.802)
    assert (slow["name"], slow["outside_ns"], slow["usual_ns"], slow["run"]) == ("GET /", 801 * MS, MS, None)
    assert screen(summary).startswith("A request GET / takes 1.00 ms")


def test_a_rare_request_has_its_rate_over_all_the_time_of_serving(tmp_path):
    rows = calls([100 * MS] * 98, name="search") + calls([100 * MS] * 2, name="admin")
    rows = [row | {"request": number} for number, row in enumerate(rows)]
    summary = summarize(write(tmp_path, models=[], requests=rows))
    assert summary.requests["per_s"].to_pylist() == pytest.approx([9.8, 0.2])


def test_the_slowest_are_requests_and_the_calls_outside_any(tmp_path):
    ordinary = calls([4 * MS] * 200, name="search", request=np.arange(200), model_ns=MS, calls=1)
    slow = {"name": "search", "request": 900, "duration_ns": 900 * MS, "model_ns": 600 * MS, "calls": 2}
    inner = {
        "name": "rank",
        "request": 901,
        "outer": 900,
        "duration_ns": 850 * MS,
        "model_ns": 500 * MS,
        "calls": 1,
    }
    inside = calls([MS] * 200, request=np.arange(200)) + calls([100 * MS, 500 * MS], request=[900, 901])
    block = [
        {"duration_ns": ms * MS, "start_ns": 0, "model": model, "block": model is None}
        for ms, model in ((80, None), (70, 0))
    ]
    log = write(
        tmp_path, requests=[*ordinary, slow, inner], calls=[*inside, {"duration_ns": 300 * MS}, *block]
    )
    summary = summarize(log, slowest=4)
    rows = summary.slowest.to_pylist()
    assert [(row["name"], row["duration_ns"] // MS) for row in rows] == [
        ("search", 900),
        (None, 300),
        (None, 80),
        ("search", 4),
    ]
    assert rows[0]["models"] == [{"model": 0, "name": "net", "calls": 2, "duration_ns": 600 * MS}]
    assert summary.requests["model_share"].to_pylist()[0] == 0.25
    text = screen(summary)
    assert "600 ms in 2 calls of net; 300 ms outside the models" in text
    assert text.index("\nRequests") < text.index("\nModels") < text.index("Slowest requests")


def test_requests_nest_to_any_depth(tmp_path):
    nested = [
        {"name": f"level {n}", "request": n, "outer": n - 1 if n else None, "duration_ns": (20 - n) * MS}
        for n in range(12)
    ]
    inside = [{"duration_ns": MS, "request": 11, "attributes": '{"tenant":"eu"}'}]
    log = write(tmp_path, requests=nested, calls=inside)
    for where in "request=level 0", "tenant=eu":
        summary = summarize(log, select=Selection(where=where))
        assert (summary.requests.num_rows, summary.models["calls"].to_pylist()) == (12, [1])
    assert summarize(log, slowest=5).slowest["name"].to_pylist() == ["level 0"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Of 60 requests, 20 are searches, whose call is in an inner request. Every tenth call has events."""
    folder = tmp_path_factory.mktemp("served")
    with ArrowSink(folder) as log, Session(models.chain("NEG", shape=(-1, 4))) as session:
        session.attach(TracingObserver(log), sample=Every(10))
        for number in range(60):
            with optap.request("ping" if number % 3 else "search"):
                inner = optap.annotate() if number % 3 else optap.request("rank")
                with inner, optap.annotate(tenant="eu" if number < 15 else "us"):
                    session.run(np.ones((2 + number % 2, 4), np.float32))
    return folder


@pytest.mark.parametrize(
    ("select", "requests", "call_count", "run_count"),
    [
        ({}, {"ping": 40, "search": 20, "rank": 20}, 60, 6),
        ({"where": "request=search"}, {"search": 20, "rank": 20}, 20, 2),
        ({"where": "request=rank"}, {"rank": 20}, 20, 2),
        ({"where": "tenant=eu"}, {"ping": 10, "search": 5, "rank": 5}, 15, 2),
        ({"where": ["shape=3x4", "request=ping"]}, {"ping": 20}, 20, 0),
        ({"model": 0, "since": "2001-01-01"}, {"ping": 40, "search": 20, "rank": 20}, 60, 6),
        ({"until": "2001-01-01"}, {}, 0, 0),
    ],
)
def test_a_selection_covers_requests_calls_and_events(served, select, requests, call_count, run_count):
    summary = summarize(served, select=Selection(**select))
    assert {row["name"]: row["count"] for row in summary.requests.to_pylist()} == requests
    assert (sum(summary.models["calls"].to_pylist()), summary.runs) == (call_count, run_count)


def test_groups_cover_requests_calls_and_events(served):
    summary = summarize(served, by="request")
    assert {row["group"]: row["calls"] for row in summary.models.to_pylist()} == {
        "request=ping": 40,
        "request=search": 20,
    }
    assert set(summary.sections["group"].to_pylist()) == {"request=ping", "request=search"}
    rows = summarize(served, by="tenant").requests.to_pylist()
    assert {row["group"]: row["count"] for row in rows if row["name"] == "search"} == {
        "tenant=eu": 5,
        "tenant=us": 15,
    }
