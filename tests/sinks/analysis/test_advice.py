"""The advice on the process, from logs whose figures are made up and so are known."""

import io
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from instrument import Bus, Publisher, Recorder, TracingObserver
from optap.cli.tables import print_summary
from sinks import Advice, ArrowSink, read_calls, summarize
from sinks.analysis.advice import rules, view
from sinks.delivery import threads, usage
from tests.sinks.analysis.test_calls import MS, write

S = 1000 * MS
CALM = {
    "time_ns": S,
    "calls": 100,
    "calls_ns": S,
    "covered_ns": S,
    "outside_ns": 0,
    "cores": 2,
    "quota": None,
}
CALM |= {"cpu_ns": S, "caller_cpu_ns": S, "stacks": []}
CALM |= dict.fromkeys(["throttled_ns", "caller_wait_ns", "pool_threads", "pool_cpu_ns", "pool_wait_ns"], 0)
CALM |= dict.fromkeys(["gc_ns", "long_pauses", "long_pauses_ns"], 0)
CROWDED = {"cpu_ns": 2 * S, "pool_threads": 4, "pool_cpu_ns": S, "pool_wait_ns": 3 * S}
WAITING = {"cpu_ns": S // 4, "caller_cpu_ns": S // 4, "caller_wait_ns": 3 * S // 4}
THROTTLED = {"quota": 1.0, "throttled_ns": S}
TENTH = {"calls_ns": S // 10, "covered_ns": S // 10}
PREPARE = {"samples": 9, "function": "prepare", "file": "app.py", "line": 7, "leaf": None}


def inspection(line=1, **facts):
    callers = [{"file": "app.py", "line": 5, "function": "handle"}, {"file": "app.py", "line": line}]
    return json.dumps({"engine": "onnxruntime", "threads": 2, "callers": callers} | facts)


def served(readings, models=1, **facts):
    """A hundred calls of 10 ms for each reading."""
    rows = [{"duration_ns": 10 * MS, "model": n % models} for n in range(100 * len(readings))]
    for row in rows[:models]:
        row |= {"cold": True, "inspection": inspection(**facts)}
    for row, reading in zip(rows[99::100], readings, strict=True):
        row["usage"] = json.dumps(CALM | reading)
    return {"calls": rows, "models": [{"model": n, "hash": str(n)} for n in range(models)]}


def advice_on(folder, **tables):
    summary = summarize(write(folder, **tables))
    assert not [note for note in summary.notes if "rule" in note]
    return summary.advice.to_pylist()


@pytest.mark.parametrize(
    ("reading", "facts", "kind", "words"),
    [
        (CROWDED, {"threads": 5}, "threads", "intra_op_num_threads = 2"),
        (CROWDED, {"threads": 5, "engine": "torch"}, "threads", "torch.set_num_threads(2)"),
        (CROWDED, {"models": 4, "spinning": True}, "threads", "allow_spinning"),
        (THROTTLED | {"pool_threads": 1}, {"engine": "litert"}, "threads", "num_threads=1"),
        (THROTTLED, {"threads": 1}, "starved", "--cpus 2"),
        (WAITING, {}, "starved", "cores of its own"),
        ({"gc_ns": S // 3, "long_pauses": 1, "long_pauses_ns": S // 3}, {}, "collection", "gc.freeze()"),
        (TENTH | {"outside_ns": S // 2, "gc_ns": S // 2}, {}, "collection", "gc.set_threshold"),
        (TENTH | {"outside_ns": S // 2, "stacks": [PREPARE]}, {}, "outside-model", "numpy"),
    ],
)
def test_a_lasting_cause_gets_its_cure(tmp_path, reading, facts, kind, words):
    (found,) = advice_on(tmp_path, **served([reading] * 4, **facts))
    assert found["kind"] == kind and words in found["cure"]
    if kind == "outside-model":
        assert (found["function"], found["line"], found["gain"]) == ("prepare", 7, 6)


@pytest.mark.parametrize(
    "readings",
    [
        [{"cores": 4, "cpu_ns": 4 * S, "pool_threads": 3, "pool_cpu_ns": 3 * S}] * 4,
        [{"pool_threads": 1, "pool_cpu_ns": S // 2, "pool_wait_ns": S // 2, "caller_wait_ns": S // 3}] * 4,
        [TENTH | {"pool_threads": 1, "pool_cpu_ns": S}] * 4,
        [{"calls_ns": 8 * S, "cpu_ns": 2 * S, "caller_cpu_ns": 2 * S, "caller_wait_ns": 6 * S}] * 4,
        [WAITING, CROWDED, {}, {}],
        [{"gc_ns": S // 2, "long_pauses": 1, "long_pauses_ns": S // 2}, {}, {}, {}],
        [TENTH | {"outside_ns": S // 2, "stacks": [PREPARE]}, {}, {}, {}],
    ],
    ids=["idle cores", "a neighbour", "idle time", "a queue", "passing", "one pause", "one slow step"],
)
def test_a_healthy_process_gets_none(tmp_path, readings):
    assert advice_on(tmp_path, **served(readings)) == []


def test_a_request_that_waits_for_io_is_named(tmp_path, tmp_path_factory):
    stacks = [PREPARE | {"state": "waiting", "time_ns": 40 * MS, "samples": 1}]
    request = {"name": "GET /", "duration_ns": 50 * MS, "model_ns": 10 * MS, "calls": 1, "stacks": stacks}
    (found,) = advice_on(tmp_path, requests=[request] * 100, **served([{"stacks": [PREPARE]}]))
    assert (found["kind"], found["function"], found["gain"]) == ("outside-model", "prepare", 5)
    assert "I/O" in found["cure"]
    starved = advice_on(tmp_path_factory.mktemp("log"), requests=[request] * 100, **served([WAITING] * 4))
    assert [row["kind"] for row in starved] == ["starved"]


@pytest.mark.parametrize(("stalls", "stall_ms", "function"), [(2, 250, "prepare"), (20, 950, "stall")])
def test_a_function_is_named_for_its_time_and_not_its_samples(tmp_path, stalls, stall_ms, function):
    def request(name, time_ms, samples):
        entry = PREPARE | {"function": name, "state": "waiting", "time_ns": time_ms * MS, "samples": samples}
        times = {"duration_ns": (time_ms + 10) * MS, "model_ns": 10 * MS}
        return {"name": "GET /", "calls": 1, "stacks": [entry], **times}

    rows = [request("prepare", 40, 1)] * 80 + [request("stall", stall_ms, 200 // stalls)] * stalls
    (found,) = advice_on(tmp_path, requests=rows, **served([{}]))
    own_ms, all_ms = {"prepare": 80 * 40, "stall": stalls * stall_ms}, 80 * 50 + stalls * (stall_ms + 10)
    assert found["function"] == function
    assert found["gain"] == pytest.approx(all_ms / (all_ms - own_ms[function]), rel=0.02)


def test_samples_of_a_short_request_blame_no_function_that_computes(tmp_path):
    stacks = [PREPARE | {"state": "computing", "time_ns": MS, "samples": 1}]
    request = {"name": "GET /", "duration_ns": 3 * MS, "model_ns": MS, "calls": 1, "stacks": stacks}
    assert advice_on(tmp_path, requests=[request] * 100, **served([{}])) == []


@pytest.mark.parametrize(("step_ms", "models", "is_reload"), [(20, 1, True), (1, 1, False), (20, 50, False)])
def test_a_reload_is_of_one_model_and_goes_on(tmp_path, step_ms, models, is_reload):
    load = {
        "model_name": "net",
        "path": "",
        "step": "open",
        "duration_ns": 20 * MS,
        "file": "app.py",
        "line": 3,
    }
    loads = [load | {"start_ns": n * step_ms * MS, "model": n % models} for n in range(50)]
    found = advice_on(tmp_path, loads=loads, **served([{}], models))
    assert [(row["kind"], row["line"]) for row in found] == [("reload", 3)] * is_reload


@pytest.mark.parametrize("first_line", [1, 2])
def test_slow_first_calls_count_only_if_they_come_from_the_code_that_serves(tmp_path, first_line):
    tables = served([{}, {}], models=8)
    for row in tables["calls"][:16]:
        row |= {"duration_ns": 100 * MS, "inspection": inspection(first_line)}
    for row in tables["calls"][-8:]:
        row["inspection"] = inspection(1)
    found = [(row["kind"], row["cost_ns"]) for row in advice_on(tmp_path, **tables)]
    assert found == [("warm-up", 16 * 90 * MS)] * (first_line == 1)


def test_own_rules_are_ranked_shown_as_text_and_may_fail(tmp_path, monkeypatch):
    def four(log):
        return [Advice(f"<k{n}>", "[red]why", "seen", "do", n, model=log.models[0].name) for n in range(4)]

    def misfit(log):
        yield Advice("a", "b", "c", "d", line="seven")

    installed = [
        SimpleNamespace(name="mine", load=lambda: four),
        SimpleNamespace(name="missing", load=lambda: __import__("no_such_rules")),
    ]
    monkeypatch.setattr(rules.importlib.metadata, "entry_points", lambda group: installed)
    summary = summarize(write(tmp_path, **served([{}])), rules=[misfit])
    assert [row["kind"] for row in json.loads(summary.to_json())["advice"]] == [
        "<k3>",
        "<k2>",
        "<k1>",
        "<k0>",
    ]
    assert [note.split()[2] for note in summary.notes] == ["misfit", "missing"]
    print_summary(summary, Console(file=(terminal := io.StringIO()), width=100))
    for text in repr(summary), terminal.getvalue():
        assert text.startswith("Advice 1 (<k3>): [red]why") and "app.py:5, in handle" in text
        assert "<k1>" in text and "<k0>" not in text
    assert "&lt;k3&gt;" in summary._repr_html_()


def test_a_rule_sees_whole_seconds_of_a_long_log(tmp_path, monkeypatch):
    monkeypatch.setattr(view, "_MAX_ROWS", 500)
    seen = []
    summarize(write(tmp_path, calls=[{"duration_ns": 10 * MS}] * 5000), rules=[seen.append])
    starts_ns = [call["start_ns"] for call in seen[0].calls]
    assert len(starts_ns) == 500 and seen[0].models[0].count == 5000
    assert (np.diff(starts_ns) != 10 * MS).sum() <= 5


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how threads spend their time")
def test_the_writer_records_usage_from_the_first_calls_on(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_EARLY_PERIOD_NS", 0)
    monkeypatch.setattr(usage, "_LEAST_CALLS", 1)
    bus = Bus()
    publisher, recorder = Publisher(bus, bus.describe_model("net", "", {})), Recorder()
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
        for count in 1, 30:
            for _ in range(count):
                publisher.observe(recorder, None, int)
            log.flush()
    readings = [json.loads(text) for text in read_calls(tmp_path)["usage"].drop_null().to_pylist()]
    assert sum(reading["calls"] for reading in readings) == 30
    assert all(reading.keys() == CALM.keys() and reading["cores"] >= 1 for reading in readings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how threads spend their time")
@pytest.mark.parametrize(("gap_ns", "looks"), [(MS // 4, 0), (MS, 1)])
def test_stacks_are_sampled_only_between_calls_that_lie_far_enough_apart(monkeypatch, gap_ns, looks):
    started, starts_ns = [], np.arange(100) * (gap_ns + MS // 10)
    monkeypatch.setattr(usage, "start_thread", lambda *arguments: started.append(arguments))
    usage.UsageMeter().add(usage.Calls(np.ones(100, int), starts_ns, starts_ns + MS // 10, np.zeros(100)))
    assert len(started) == looks


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        (b"0::/pod/app", {b"//pod/cpu.max": b"150000 100000\n"}, 1.5),
        (b"0::/pod/app", {b"//pod/cpu.max": b"max 100000\n"}, None),
        (
            b"3:cpu:/docker/a",
            {b"/cpu//cpu.cfs_quota_us": b"50000\n", b"/cpu//cpu.cfs_period_us": b"100000"},
            0.5,
        ),
    ],
)
def test_the_quota_is_read_from_either_version_of_cgroups(monkeypatch, group, files, cores):
    files = files | {min(files).rpartition(b"/")[0] + b"/cpu.stat": b"nr_periods 4\n"}
    found = {(b"/sys/fs/cgroup" + name).replace(b"//", b"/"): text for name, text in files.items()}
    found[b"/proc/self/cgroup"] = group
    monkeypatch.setattr(
        threads, "_read", lambda path: found.get(path.replace(b"///", b"/").replace(b"//", b"/"), b"")
    )
    monkeypatch.setattr(threads, "_quota_file", threads._quota_file.__wrapped__)
    assert threads.quota_cores() == cores
