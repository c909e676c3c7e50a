"""Groups by shape and attribute, `where`, and the causes of slow requests."""

import json

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import causes
from instrument import EventType, OptapError, TracingObserver, annotate
from runtime import Session
from sinks import ArrowSink, Selection, export, summarize
from sinks.analysis.advice.stalls import CAUSES, cause_of
from sinks.arrow.schema import EVENTS
from tests import models

MS = 1_000_000
INVOKE = int(EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)


def write(folder, requests):
    """Write a log with made-up times. Each request is the arguments of `events`, times in milliseconds."""
    rows = [row for run, request in enumerate(requests) for row in events(run, **request)]
    (folder / "events").mkdir(parents=True)
    with pa.ipc.new_file(folder / "events/made-up.arrow", EVENTS) as file:
        file.write_table(pa.Table.from_pylist(rows, EVENTS))
    return folder


def events(run, rows=8, ops=(4, 4), scope=1, rest=1, cpu=None, gc=0, cold=False, facts=True, **attributes):
    """A program's run, with a scope and then a call of a model."""
    wall = sum(ops) + scope + rest
    detail = {"input_shapes": [[rows, 4]], "cpu_ns": int((cpu or wall) * MS), "gc_ns": gc * MS}
    detail = json.dumps(detail | {"attributes": attributes}, separators=(",", ":")) if facts else None
    spans = [("invoke", INVOKE, None, None, wall), ("prepare", 1, 0, None, scope)]
    spans += [("invoke", INVOKE, 0, 0, sum(ops)), *((f"OP{at}", 2, 2, 0, ms) for at, ms in enumerate(ops))]
    for at, (tag, type, parent, model, ms) in enumerate(spans):
        yield (
            {"source": "s", "model": model, "run": run, "event_id": 10 * run + at, "tag": tag, "status": 0}
            | {"parent_id": None if parent is None else 10 * run + parent, "event_type": type, "cold": cold}
            | {"metadata1": at - 3, "metadata2": 0, "start_ns": run * 1000 * MS, "duration_ns": int(ms * MS)}
            | {"backend": "", "plan": "", "phase": "", "detail": None if at else detail}
        )


LARGE = {"rows": 256, "ops": (100, 100)}


@pytest.mark.parametrize(
    ("usual", "slow", "kind", "words"),
    [
        ({}, [LARGE] * 3, "input", "256x4 is 32 times the size of the usual 8x4"),
        ({}, [LARGE], "input", "256x4"),
        ({}, [{"rows": 256, "ops": (ms, ms)} for ms in (7, 7, 12)], "input", "256x4"),
        ({}, [LARGE | {"cpu": 70}], "input", "256x4"),  # on a busy machine
        ({}, [LARGE] * 3 + [{"rows": 256, "ops": (100, 900)}], "operators", "OP1 #1 (+800 ms)"),
        ({}, [{"rows": 12, "ops": (4, 90)}], "operators", "OP1 #1"),
        ({}, [{"ops": (4, 90), "cpu": 40}], "operators", "OP1 #1"),  # on a busy machine
        ({}, [{"scope": 50}], "scope", "'prepare' took 49.0 ms longer than usual."),
        ({}, [{"scope": 50, "cpu": 10}], "scope", "'prepare' took 49.0 ms longer than usual, spent waiting"),
        ({}, [{"scope": 50, "gc": 48}], "collection", "48.0 ms"),
        ({}, [{"rest": 50, "cpu": 10}], "waiting", "49.0 ms"),
        ({}, [{"ops": (50, 4), "cpu": 10}], "waiting", "in OP0 #0"),
        ({"cpu": 2}, [{"ops": (4, 14), "cpu": 4}], "operators", "OP1 #1"),  # the engine has threads
        ({}, [{"ops": (30, 30), "cold": True}], "cold", "cold"),
        ({"ops": ()}, [{"ops": (), "rest": 50}], "unknown", "no operator times"),
        ({"facts": False}, [{"ops": (4, 90), "facts": False}], "operators", "no shapes or CPU time"),
        ({}, [{"rest": 1.1}], "unknown", "hardly slower"),
    ],
)
def test_the_likeliest_cause(tmp_path, usual, slow, kind, words):
    first, second = summarize(write(tmp_path, [usual] * 40 + slow), slowest=2).slowest.to_pylist()
    assert first["cause_kind"] == kind and words in first["cause"]
    assert first["run"] >= 40 and first["run"] != second["run"] and first["model"] == 0


def request_row(ms=10, model=8, calls=1, gc=0, load=0, stacks=()):
    row = {"name": "r", "start_ns": ms, "calls": calls, "duration_ns": ms * MS, "model_ns": model * MS}
    place = {"samples": 2, "file": "/app/main.py", "line": 7, "leaf": None}
    stacks = [place | {"state": state, "function": name, "time_ns": ms * MS} for state, name, ms in stacks]
    return row | {"gc_ns": gc * MS, "load_ns": load * MS, "stacks": stacks or None}


def call_row(ms=8, cpu=None, gc=0, alike=8, cold=False):
    row = {"duration_ns": ms * MS, "cpu_ns": cpu and cpu * MS, "gc_ns": gc * MS, "cold": cold}
    return row | {"model_name": "m", "usual_ns": 8 * MS, "alike_ns": alike * MS, "input_shapes": [[9, 4]]}


@pytest.mark.parametrize(
    ("slow", "call", "kind", "words"),
    [
        ({"stacks": [("computing", "resize", 80)]}, {}, "function", "in resize (main.py:7), computing"),
        ({"stacks": [("awaiting", "fetch", 80)]}, {}, "function", "100 ms longer than usual outside"),
        ({"stacks": [("computing", "usual", 2)]}, {}, "unknown", "no stack sample"),
        ({"stacks": [("core", None, 95)]}, {}, "core", "95.0 ms for a core"),
        ({"stacks": [("core", None, 60), ("computing", "f", 40)]}, {}, "function", "Also, it waited"),
        ({"stacks": [("lock", "index", 95)]}, {}, "lock", "another thread held in index"),
        ({"stacks": [("loop", "block", 95)]}, {}, "loop", "another task held in block"),
        ({"gc": 90, "stacks": [("computing", "f", 10)]}, {}, "collection", "90.0 ms"),
        ({"load": 90}, {}, "load", "90.0 ms loading"),
        ({"model": 108, "calls": 13}, {}, "input", "13 model calls, not the usual 1"),
        ({"model": 108, "stacks": [("core", None, 95)]}, {"ms": 108, "cpu": 8}, "core", "a core"),
        ({"model": 108}, {"ms": 108, "cpu": 108}, "model", "A call of m took 108 ms"),
        ({"model": 108, "stacks": [("core", None, 55)]}, {"ms": 108, "cpu": 53}, "model", "Also, it waited"),
        ({"model": 108}, {"ms": 108, "alike": 100}, "input", "9x4"),
    ],
)
def test_the_cause_of_a_request_from_its_row(slow, call, kind, words):
    peers = [request_row(stacks=[("computing", "usual", 2)])] * 9
    found, sentence = cause_of(request_row(110, **slow), peers, [call_row(**call)])
    assert found == kind and found in CAUSES and words in sentence


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ({"gc": 80}, "collection"),
        ({"cold": True}, "cold"),
        ({"alike": 90}, "input"),
        ({"cpu": 9}, "waiting"),
        ({"cpu": 60}, "unknown"),
        ({}, "unknown"),
    ],
)
def test_a_call_in_no_request_gets_only_a_cause_that_its_row_proves(call, kind):
    row = call_row(100, **call)
    assert cause_of(row, [], [row])[0] == kind


@pytest.mark.parametrize("cause", ["a sleep in a scope", "one operator"])
def test_a_cause_planted_in_a_real_run_is_mentioned(cause):
    with Session(causes.model()) as session:
        rows = causes.trial(session, cause, seed=0, requests=12, listed=99)
    assert sorted(row["run"] for row in rows) == list(range(12))
    (row,) = (row for row in rows if ("planted", "true") in row["attributes"])
    assert causes.EXPECTED[cause][1] in row["cause"]
    assert row["pid"] and row["cpu_ns"] and row["input_shapes"][0][1] == causes.WIDTH


def test_a_request_with_many_more_calls_had_a_larger_input(tmp_path):
    x = models.noise(1, 4)
    with ArrowSink(tmp_path) as log, Session(models.chain("NEG")) as session:
        session.attach(TracingObserver(log))
        for calls in [2] * 9 + [200]:
            with session.bus.run():
                for _ in range(calls):
                    session.run(x)
    rows = summarize(tmp_path, slowest=99).slowest.to_pylist()
    assert len(rows) == 10
    assert "200 model calls, not the usual 2" in next(row["cause"] for row in rows if row["run"] == 9)


def test_findings_name_the_slow_group_but_not_one_of_a_few_runs(tmp_path):
    requests = [{"tier": "a"}] * 20 + [{"tier": "b", "ops": (8, 8)}] * 9 + [{"tier": "c", "ops": (9, 9)}]
    (finding,) = summarize(write(tmp_path, requests), by="tier").findings
    assert "slowest with tier=b: 16.0 ms at the median, 2.0 times as long as with tier=a" in finding


@pytest.mark.parametrize(("runs", "is_named"), [(40, False), (200, True)])
def test_a_group_is_blamed_for_its_tail_only_with_many_runs(tmp_path, runs, is_named):
    stalling = [{"tier": "b"}] * 9 + [{"tier": "b", "ops": (20, 20)}]
    requests = [{"tier": "a"}] * runs + stalling * (runs // 10)
    (finding,) = summarize(write(tmp_path, requests), by="tier").findings
    assert ("slowest with tier=b" in finding) == is_named


def groups(log, by, **selection):
    sections = summarize(log, by=by, select=Selection(**selection)).sections.to_pylist()
    return {row["group"]: row["warm_runs"] for row in sections if row["model"] == 0}


def test_many_values_become_few_groups(tmp_path):
    log = write(tmp_path, [{"rows": n + 1, "n": n, "user": f"u{n % 2 * n}"} for n in range(200)] + [LARGE])
    by_number, by_user = groups(log, "n"), groups(log, "user")
    assert list(by_number)[:2] == ["n=0 to 24", "n=25 to 49"] and by_number["n=(none)"] == 1
    assert (by_user["user=u0"], by_user["user=(other)"], len(by_user)) == (100, 90, 13)
    assert sum(by_number.values()) == sum(by_user.values()) == 201


def test_a_rare_giant_gets_a_range_of_its_own(tmp_path):
    log = write(tmp_path, [{"rows": 20 + n} for n in range(100)] + [{"rows": 9000}])
    sections = summarize(log, by="shape").sections.to_pylist()
    assert sections[-1]["group"] == "shape=9000x4" and sections[-1]["warm_runs"] == 1


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with ArrowSink(folder) as log, Session(models.chain("NEG", shape=(-1, 4))) as session:
        session.attach(TracingObserver(log))
        for number in range(21):
            with annotate(Tenant='e"u}' if number % 4 else "us", number=number, paid=number > 15):
                session.run(np.ones((64 if number % 10 == 9 else 2, 4), np.float32))
    return folder


def test_a_mix_of_shapes_is_noted_and_can_be_split(served, optap):
    assert any("from 2x4 to 64x4" in note for note in summarize(served).notes)
    assert not any("64x4" in note for note in summarize(served, select=Selection(where="shape=2x4")).notes)
    assert list(groups(served, "SHAPE")) == ["shape=2x4", "shape=64x4"]
    assert optap("summary", served, "--by", "shape", "--by", "Tenant").stdout.count("Models") == 1


@pytest.mark.parametrize(
    ("where", "runs"),
    [
        ("Tenant=us", 6),
        (['Tenant=e"u}', "number=..3"], 3),
        (["number=1", "number=2.0"], 2),
        ({"paid": True}, 5),
        ({"number": [3, 4], "shape": "2x4"}, 2),
        ("shape=64x4", 2),
        ("shape=[64, 4]", 2),
    ],
)
def test_where(served, where, runs):
    assert summarize(served, select=Selection(where=where)).runs == runs


def test_a_wrong_name_or_value_gets_help(served, tmp_path):
    with pytest.raises(OptapError, match=r"did you mean 'Tenant'.*Tenant, number, paid"):
        summarize(served, by="tenant")
    with pytest.raises(OptapError, match="tenant=eu"):
        export(served, tmp_path / "e.csv", select=Selection(where="Tenant"))
    assert "did you mean 'number'" in summarize(served, select=Selection(where="numbr=1")).notes[-1]
    assert 'Tenant e"u}, us' in summarize(served, select=Selection(where="Tenant=asia")).notes[-1]


def test_the_commands_take_where(served, optap, tmp_path):
    text = optap("summary", served, "--where", "number=9", "--slowest", 3, "--json").stdout
    (row,) = json.loads(text)["slowest"]
    assert (row["attributes"]["number"], row["input_shapes"]) == ("9", [[64, 4]])
    assert "Wrote 4 events" in optap("export", served, "--where", "number=9", "--out", "e.csv").stdout
    pytest.importorskip("jinja2")
    optap("report", served, "--where", "shape=2x4", "--out", "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "2x4" in page and "64x4" not in page
