"""The diff, on made-up durations that go through a real bus and log."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from instrument import Bus, Every, OperatorInfo, Reading, Request, RunRecord, TracingObserver, UsageError
from runtime import Config, Session, sample
from sinks import ArrowSink, diff, read_events
from sinks.analysis.diff import samples
from sinks.analysis.diff.operators import holm, rank_test
from sinks.analysis.scan import Log, scan
from sinks.yardstick import COUNTERS
from tests.conftest import ROOT
from tests.recorder import OPERATOR

TIMES_US = [300, 200, 250, 100, 80, 40, 2]
STRETCH = 1000
"""Made-up times are this much longer, so that they outlast the real run however busy the machine is."""


def record(
    folder,
    times_us,
    *,
    types=None,
    names=None,
    runs=60,
    calls=None,
    fails=False,
    machine=None,
    stretch=STRETCH,
):
    """The machine is 1.4 times slower in a third of the runs. With `machine`, a yardstick says so."""
    bus, chance = Bus(), np.random.default_rng(list(folder.name.encode()))
    types = types or [f"OP{index}" for index in range(len(times_us))]
    with ArrowSink(folder, on_full="block") as log, bus.attach(TracingObserver(log)):
        for run in range(runs):
            pace = (1.4 if run % 3 == 2 else 1) * (machine or 1)
            for name in COUNTERS if machine else ():
                bus.add_reading(name, Reading(5000 * pace * chance.lognormal(0, 0.01)))
            with contextlib.suppress(RuntimeError), bus.run():
                for index, time_us in enumerate(times_us):
                    info = names and OperatorInfo(names[index])
                    for _ in range(chance.integers(calls) if calls else 1):
                        elapsed_us = round(time_us * pace * chance.lognormal(0, 0.02))
                        bus.add_event(types[index], OPERATOR, elapsed_us * stretch, index, operator=info)
                if fails:
                    raise RuntimeError
    return folder


def compare(folder, before_us, after_us, **options):
    return diff(record(folder / "a", before_us, **options), record(folder / "b", after_us, **options))


def indices(table):
    return table["index"].to_pylist()


@pytest.mark.parametrize(
    ("model", "machine", "verdict"),
    [
        (1, 1, "unchanged"),
        (1, 1.3, "unchanged"),
        (1, 0.8, "unchanged"),
        (1.2, 1, "slower"),
        (1.2, 1.2, "slower"),
        (1.2, 0.85, "slower"),
        (0.5, 1.2, "faster"),
        (1.2, 3, "unknown"),
        (1.2, 0.4, "unknown"),
    ],
)
def test_the_yardstick_tells_the_model_from_the_machine(tmp_path, model, machine, verdict):
    before = record(tmp_path / "a", TIMES_US, machine=1)
    result = diff(before, record(tmp_path / "b", np.multiply(TIMES_US, model), machine=machine))
    (row,) = result.runs.to_pylist()
    assert (result.verdict, row["verdict"], result.is_conclusive) == (verdict, verdict, verdict != "unknown")
    assert row["ratio_low"] < row["ratio"] == pytest.approx(model * machine, rel=0.03)
    assert result.machine_ratio == pytest.approx(machine, rel=0.03)
    assert (0 in indices(result.regressions)) == (verdict == "slower")
    assert any("yardstick" in finding for finding in result.findings) == (machine != 1)


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, "slower"), (2.2, "slower"), (1 / 2.9, "faster")])
def test_without_a_yardstick_the_machine_is_not_blamed(tmp_path, factor, verdict):
    before = record(tmp_path / "a", TIMES_US)
    result = diff(before, record(tmp_path / "b", np.multiply(TIMES_US, factor), machine=1))
    assert (result.verdict, result.machine_ratio) == (verdict, None)
    assert verdict in result.findings[0]
    assert result.notes[0].startswith("The before log has no yardstick")
    assert bool(result.improvements.num_rows) == (verdict == "faster")
    first = result.operators.to_pylist()[0]
    assert first["raw_ratio"] == pytest.approx(factor, rel=0.03)
    assert first["raw_change_per_run_ns"] == pytest.approx(300e3 * STRETCH * (factor - 1), rel=0.15)


def test_a_model_that_is_slower_for_most_inputs_only(tmp_path):
    record(tmp_path / "b", TIMES_US, machine=1)
    after = record(tmp_path / "b", np.multiply(TIMES_US, 2), runs=120, machine=1)
    assert diff(record(tmp_path / "a", TIMES_US, machine=1), after).runs["verdict"].to_pylist() == ["slower"]


def test_new_operators_make_a_model_slower(tmp_path):
    result = compare(tmp_path, TIMES_US, [*TIMES_US, 150, 150])
    assert (result.verdict, indices(result.regressions)) == ("slower", [])
    assert result.findings[1].startswith("Only the after log has 2 operators")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "unknown"), (1.2, "unknown"), (2.2, "slower")])
def test_a_few_runs_show_only_a_plain_change(tmp_path, factor, verdict):
    assert compare(tmp_path, TIMES_US, np.multiply(TIMES_US, factor), runs=10).verdict == verdict


@pytest.mark.parametrize(
    ("limit", "verdict"), [(0.1, "slower"), (1.1, "slower"), (0.5, "allowed"), (1.5, "allowed")]
)
def test_a_limit_gates_on_the_raw_latency_alone(tmp_path, limit, verdict):
    before = record(tmp_path / "a", TIMES_US, machine=1)
    after = record(tmp_path / "b", np.multiply(TIMES_US, [1, 1, 1, 1, 1, 2, 1]), machine=1.2)
    result = diff(before, after, max_slowdown=limit)
    assert (result.verdict, indices(result.regressions)) == (verdict, [5])
    assert f"limit of {limit % 1:.0%} slower" in result.findings[0]


@pytest.mark.parametrize("factor", [1.25, 10])
@pytest.mark.parametrize(
    ("times_us", "slow"),
    [(TIMES_US, 3), ([900, 50], 0), ([900, 90], 1), ([5000, 60, 40], 0), ([100] * 4, 2), ([100], 0)],
)
def test_the_slower_operator_alone_is_named(tmp_path, times_us, slow, factor):
    result = compare(tmp_path, times_us, [us * factor if i == slow else us for i, us in enumerate(times_us)])
    assert (indices(result.regressions), indices(result.improvements)) == ([slow], [])
    assert result.regressions["ratio"][0].as_py() == pytest.approx(factor, rel=0.05)


def test_changes_are_ordered_by_time_and_trifles_left_out(tmp_path):
    after_us = np.multiply(TIMES_US, [1, 1, 1, 1.6, 0.5, 2, 2])
    result = diff(record(tmp_path / "a", TIMES_US, machine=1), record(tmp_path / "b", after_us, machine=1.3))
    assert (indices(result.regressions), indices(result.improvements)) == ([3, 5], [4])


def test_a_tick_of_a_coarse_clock_is_no_regression(tmp_path):
    result = compare(tmp_path, [20, 20, 20, 0, 1], [20, 20, 20, 1, 2], stretch=1)
    assert not {3, 4} & set(indices(result.regressions))


def test_operators_may_run_several_times_or_not_at_all(tmp_path):
    result = compare(tmp_path, TIMES_US, np.multiply(TIMES_US, [1, 1.3, 1, 1, 1, 1, 1]), calls=4)
    assert indices(result.regressions) == [1]


@pytest.mark.parametrize("is_named", [False, True])
def test_an_inserted_operator_is_unmatched_and_the_rest_line_up(tmp_path, is_named):
    types = ["CONV", "ADD", "CONV", "POOL"]
    before = record(tmp_path / "a", [300, 100, 200, 100], types=types, names="abcd" if is_named else None)
    after = record(
        tmp_path / "b",
        [9, 300, 100, 400, 100],
        types=["QUANTIZE", *types],
        names="qabcd" if is_named else None,
    )
    result = diff(before, after)
    assert [(row["side"], row["type"]) for row in result.unmatched.to_pylist()] == [("after", "QUANTIZE")]
    assert [(row["before_index"], row["index"]) for row in result.regressions.to_pylist()] == [(2, 3)]


@pytest.mark.parametrize("options", [{"runs": 5}, {"runs": 0}, {"fails": True}])
def test_too_few_successful_runs_are_inconclusive(tmp_path, options):
    result = compare(tmp_path, [100, 100], [100, 900], **options)
    assert (result.is_conclusive, indices(result.regressions)) == (False, [])
    assert "Too few runs" in result.notes[0]


def serve(folder, timing, sampler=None):
    with ArrowSink(folder) as log, Session(sample.MODEL, Config(timing=timing)) as session:
        session.attach(TracingObserver(log), sample=sampler)
        for digit in sample.digits()[0][:60, None]:
            session.run(digit)
    return folder


@pytest.mark.parametrize(("every", "plans"), [(1, ("stepwise", "timed")), (2, ("unobserved", "unobserved"))])
def test_other_plans_are_compared_by_whole_runs_only(tmp_path, every, plans):
    result = diff(*(serve(tmp_path / timing, timing, Every(every)) for timing in ("stepwise", "auto")))
    (row,) = result.runs.to_pylist()
    assert (row["before_plan"], row["after_plan"], result.operators.num_rows) == (*plans, 0)
    assert "never compared" in result.notes[0]
    assert any("cost of observing" in note for note in result.notes) == (every == 1)


def test_the_last_releases_log_is_compared_by_whole_runs(tmp_path):
    result = diff(ROOT / "tests/released/fixtures/v1/log", serve(tmp_path, "auto"))
    assert (result.runs["before_runs"].to_pylist(), result.verdict) == ([3], "unknown")


def test_the_sample_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_RUNS", 25)
    (tally,) = scan(Log(record(tmp_path, TIMES_US)), samples.RunSamples)
    assert max(len(kept.runs) for kept in tally.samples.values()) == 25


def write_rows(folder, calls_ns, requests_ns=None, *, clocked_ns=()):
    """Logs calls, and requests by name, that took these times one after another."""
    bus = Bus()
    call = RunRecord(bus.source, model=bus.describe_model("net"), is_request=True, thread=1)
    with ArrowSink(folder) as log:
        for at, ns in enumerate([*calls_ns, *clocked_ns]):
            clocked = {"plan": "timed", "wants": int(OPERATOR)} if at >= len(calls_ns) else {}
            log.write_call(call._replace(start_ns=at * 10**7, caller_latency_ns=int(ns), **clocked))
        for name, times_ns in (requests_ns or {}).items():
            for ns in times_ns:
                made = Request(name, None)
                made.duration_ns = int(ns)
                log.write_request(made)
    return folder


def test_calls_without_the_clock_are_compared_where_they_are_enough(tmp_path):
    for controls, plan, ratio in (150, "unobserved", 1), (25, "timed", 2):
        logs = [
            write_rows(tmp_path / f"{controls}-{ns}", [1e6] * controls, clocked_ns=[ns] * 500)
            for ns in (1e6, 2e6)
        ]
        (row,) = diff(*logs).runs.to_pylist()
        assert (row["after_plan"], row["ratio"]) == (plan, pytest.approx(ratio, rel=0.01))


def test_many_calls_on_a_drifting_machine_are_no_proof(tmp_path):
    paces = np.exp(np.random.default_rng(0).permutation(np.linspace(-0.4, 0.4, 10)))
    drifting = np.repeat(paces, 300) * 1e6
    mixed = np.random.default_rng(0).permutation(drifting)
    for name, times_ns, verdict in ("drifting", drifting, "unknown"), ("mixed", mixed, "slower"):
        logs = [write_rows(tmp_path / f"{name}{factor}", times_ns * factor) for factor in (1, 1.2)]
        assert diff(*logs).verdict == verdict


def test_requests_are_compared_by_name(tmp_path):
    def log(name, search_ns, health_ns, **more):
        requests_ns = {"search": [search_ns] * 50, "health": [health_ns] * 50, "rare": [1e6], **more}
        return write_rows(tmp_path / name, [1e6] * 50, requests_ns)

    before = log("before", 5e6, 1e4)
    same, slower = diff(before, log("same", 5e6, 1.3e4, new=[1])), diff(before, log("slower", 6e6, 1e4))
    assert (same.verdict, slower.verdict) == ("unchanged", "slower")
    assert "Only the after log has successful requests of new." in same.notes
    assert slower.findings[0].startswith("search is 20% slower: a request took 5.0")
    verdicts = {row["name"]: row["verdict"] for row in slower.requests.to_pylist()}
    assert verdicts == {"search": "slower", "rare": "unknown", "health": "unchanged"}


def test_outliers_stay_out_of_the_operators(tmp_path):
    class KeepsSlowRunsAsOutliers(Every):
        def keep(self, weight, *about_the_run):
            return weight, self.is_slow

    bus, sampler = Bus(), KeepsSlowRunsAsOutliers(1)
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log), sample=sampler):
        for run in range(90):
            sampler.is_slow = run % 3 > 0
            with bus.run():
                bus.add_event("ADD", OPERATOR, 10**7 if sampler.is_slow else 10**5, 0)
    assert diff(tmp_path, tmp_path).operators["after_median_ns"].to_pylist() == [10**8]


def test_the_statistics_match_worked_examples():
    assert rank_test(np.arange(10), np.arange(10, 20)) == pytest.approx(1.5705e-4, rel=1e-3)
    assert rank_test(np.ones(10), np.ones(10)) == 1
    assert holm(np.array([0.04, 0.01, 0.03])) == pytest.approx([0.06, 0.03, 0.06])


def test_a_senseless_threshold_is_refused(tmp_path):
    with pytest.raises(UsageError, match="min_effect"):
        diff(tmp_path, tmp_path, min_effect=-1)
    with pytest.raises(UsageError, match="to allow 10%"):
        diff(tmp_path, tmp_path, max_slowdown=float("nan"))


def test_the_command_exits_with_1_only_on_a_regression(tmp_path, optap):
    before, after = str(record(tmp_path / "a", [100, 100])), str(record(tmp_path / "b", [100, 200]))
    few = str(record(tmp_path / "c", [100, 200], runs=3))
    assert "1 of 2 operators became slower" in optap("diff", before, after, status=1).stdout
    assert json.loads(optap("diff", after, before, "--json").stdout)["improvements"][0]["index"] == 1
    assert "Too few runs" in optap("diff", before, few, status=3).stdout
    optap("diff", before, few, "--no-strict")
    optap("diff", before, few, "--strict", status=3)
    assert "within the limit of 80%" in optap("diff", before, after, "--max-slowdown", 1.8, "--strict").stdout


def record_calls(folder, *models, time_us=100):
    """One process calls each model, given as (name, hash), 40 times."""
    bus = Bus()
    with ArrowSink(folder, on_full="block") as log:
        for name, hash in models:
            model = bus.describe_model(name, hash, {"path": f"/{name}.onnx"})
            call = RunRecord(bus.source, model=model, is_request=True, thread=1)
            for n in range(40):
                log.write_call(
                    call._replace(start_ns=bus.source.clock_ns + n, caller_latency_ns=time_us * 1000)
                )
    return folder


A, A2, B = ("a", "1"), ("a", "2"), ("b", "3")


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([A], [A, A2], "the after log mixes several builds"),
        ([A, A2], [A, A2], "the before log mixes several builds"),
        ([A], [A, B], "b is only in the after log"),
        ([A, B], [A], "b is only in the before log"),
        ([A, B], [("c", "4")], "c is only in the after log"),
    ],
)
def test_what_could_not_be_compared_never_passes(tmp_path, before, after, cause):
    logs = record_calls(tmp_path / "x", *before), record_calls(tmp_path / "y", *after)
    for result in diff(*logs), diff(*logs, max_slowdown=2):
        assert (result.verdict, result.is_conclusive) == ("unknown", False)
        assert cause in " ".join(result.findings)
    assert (
        diff(record_calls(tmp_path / "v", A, B), record_calls(tmp_path / "w", B, A2)).verdict == "unchanged"
    )


def test_a_used_folder_never_passes_although_the_file_is_the_same(tmp_path):
    before = record_calls(tmp_path / "before", A)
    copied = record_calls(shutil.copytree(before, tmp_path / "copied"), A)
    assert "holds runs of the other" in diff(before, copied).findings[0]
    for time_us in 100, 100, 2000:
        used = record_calls(tmp_path / "used", A, time_us=time_us)
    result = diff(before, used)
    assert result.verdict == "unknown" and "times differ widely" in result.findings[0]


@pytest.mark.parametrize(("last_us", "is_hidden"), [(104, False), (125, True)])
def test_older_recordings_do_not_hide_a_slightly_slower_build(tmp_path, last_us, is_hidden):
    before = record_calls(tmp_path / "before", ("a", ""))
    for time_us in 100, 100, last_us:
        used = record_calls(tmp_path / "used", ("a", ""), time_us=time_us)
    for result, passed in (
        (diff(before, used), "unchanged"),
        (diff(before, used, max_slowdown=0.1), "allowed"),
    ):
        assert result.verdict == ("unknown" if is_hidden else passed)
        assert ("older recordings in a log hide it" in result.findings[0]) == is_hidden


def test_markdown_keeps_names_as_text(tmp_path, optap):
    names = ["a|b <img> [x](http://y) @me `z`", "c"]
    logs = [record(tmp_path / str(us), [us, 100], names=names) for us in (100, 200)]
    lines = optap("diff", *logs, "--markdown", status=1).stdout.splitlines()
    assert lines[0] == "### optap diff: Slower."
    (row,) = (line for line in lines if line.startswith("| 0 | OP0"))
    assert row.endswith(r"| a\|b &lt;img&gt; \[x\](http:<!---->//y) @<!---->me \`z\` |")


def test_profile_logs_a_yardstick_and_no_cold_run(tmp_path, optap):
    optap("profile", sample.MODEL, "--runs", 20, "--out", "log")
    result = diff(tmp_path / "log", tmp_path / "log")
    assert (result.machine_ratio, result.notes) == (1, ())
    assert not any(read_events(tmp_path / "log")["cold"].to_pylist())


def test_a_minimum_effect_in_percent_gives_a_warning(tmp_path, optap):
    log = record(tmp_path / "a", TIMES_US)
    assert "below 1000%; for 10%, give 0.1" in optap("diff", log, log, "--min-effect", 10).stderr


def test_a_change_of_settings_is_noted(tmp_path):
    for threads in (1, 2):
        with (
            ArrowSink(tmp_path / str(threads)) as log,
            Session(sample.MODEL, Config(threads=threads)) as session,
        ):
            session.attach(TracingObserver(log))
            session.run(sample.digits()[0][:1])
    assert "A setting of digits changed: threads, from 1 to 2." in diff(tmp_path / "1", tmp_path / "2").notes
