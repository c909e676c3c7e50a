"""The diff, on made-up durations that go through a real bus and log."""

import contextlib
import json

import numpy as np
import pytest

from instrument import Bus, OperatorInfo, TracingObserver, UsageError
from runtime import Config, Session, sample
from sinks import ArrowSink, diff
from sinks.analysis.diff import reservoir
from sinks.analysis.diff.shifts import holm, rank_test
from tests.recorder import OPERATOR

TIMES_US = [300, 200, 250, 100, 80, 40, 2]


def record(folder, times_us, *, types=None, names=None, runs=60, calls=None, fails=False):
    """The machine is 1.4 times slower in a third of the runs."""
    bus, chance = Bus(), np.random.default_rng(list(folder.name.encode()))
    types = types or [f"OP{index}" for index in range(len(times_us))]
    with ArrowSink(folder, on_full="block") as log, bus.attach(TracingObserver(log)):
        for _ in range(runs):
            pace = chance.choice([1, 1, 1.4])
            with contextlib.suppress(RuntimeError), bus.run():
                for index, time_us in enumerate(times_us):
                    info = names and OperatorInfo(names[index])
                    for _ in range(chance.integers(calls) if calls else 1):
                        elapsed_us = round(time_us * pace * chance.lognormal(0, 0.02))
                        bus.add_event(types[index], OPERATOR, elapsed_us, index, operator=info)
                if fails:
                    raise RuntimeError
    return folder


def compare(folder, before_us, after_us, **options):
    return diff(record(folder / "a", before_us, **options), record(folder / "b", after_us, **options))


def indices(table):
    return table["index"].to_pylist()


@pytest.mark.parametrize("machine", [1, 1.5, 0.6])
@pytest.mark.parametrize("times_us", [TIMES_US, [500, 100]])
def test_a_uniform_change_is_the_machines(tmp_path, times_us, machine):
    result = compare(tmp_path, times_us, np.multiply(times_us, machine))
    assert (indices(result.regressions), indices(result.improvements), result.is_conclusive) == ([], [], True)
    assert result.machine_ratio == pytest.approx(machine, rel=0.05)
    assert any("whole machine" in note for note in result.notes) == (machine != 1)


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
    result = compare(tmp_path, TIMES_US, np.multiply(TIMES_US, [1, 1, 1, 1.6, 0.5, 2, 2]) * 1.3)
    assert (indices(result.regressions), indices(result.improvements)) == ([3, 5], [4])


def test_a_tick_of_a_coarse_clock_is_no_regression(tmp_path):
    result = compare(tmp_path, [20, 20, 20, 0, 1], [20, 20, 20, 1, 2])
    assert indices(result.regressions) == []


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


def test_plans_are_not_compared_with_each_other(tmp_path):
    with ArrowSink(tmp_path / "a") as log, Session(sample.MODEL) as session:
        session.attach(TracingObserver(log))
        for digit in sample.digits()[0][:30, None]:
            session.run(digit)
    assert diff(tmp_path / "a", tmp_path / "a").is_conclusive
    result = diff(tmp_path / "a", record(tmp_path / "b", TIMES_US))
    assert not result.is_conclusive
    assert "never compared" in result.notes[0]


def test_the_sample_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_RUNS", 25)
    (kinds,) = reservoir.sample_runs(record(tmp_path, TIMES_US)).values()
    assert max(len(kept.runs) for kept in kinds.values()) == 25


def test_the_statistics_match_worked_examples():
    assert rank_test(np.arange(10), np.arange(10, 20)) == pytest.approx(1.5705e-4, rel=1e-3)
    assert rank_test(np.ones(10), np.ones(10)) == 1
    assert holm(np.array([0.04, 0.01, 0.03])) == pytest.approx([0.06, 0.03, 0.06])


def test_a_senseless_threshold_is_refused(tmp_path):
    with pytest.raises(UsageError, match="min_effect"):
        diff(tmp_path, tmp_path, min_effect=-1)


def test_the_command_exits_with_1_only_on_a_regression(tmp_path, optap):
    before, after = str(record(tmp_path / "a", [100, 100])), str(record(tmp_path / "b", [100, 200]))
    few = str(record(tmp_path / "c", [100, 200], runs=3))
    assert "1 of 2 operators became slower" in optap("diff", before, after, status=1).stdout
    assert json.loads(optap("diff", after, before, "--json").stdout)["improvements"][0]["index"] == 1
    assert "Too few runs" in optap("diff", before, few).stdout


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
