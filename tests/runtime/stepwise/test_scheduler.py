"""exec_time.json, profiling mode and the scheduler."""

import json

import pytest

from instrument import BufferedProfiler, CostKey, OptapError
from runtime import BackendRegistry, Config, PrepareConfig, RunConfig, Session
from sinks.exec_time import UNSUPPORTED_US, ExecTimes, read_exec_times
from tests import models
from tests.backends import toy_backend
from tests.recorder import OPERATOR

X = models.noise(1, 4)


def placed(workspace, times, *types):
    (workspace / "exec_time.json").write_text(json.dumps(times))
    config = Config(backends=["litert", "numpy"], use_scheduler=True, workspace=workspace)
    session = Session(models.chain(*types), config)
    heard = session.attach(BufferedProfiler(mask=OPERATOR)).observer
    session.run(X)
    return [event.backend for event in heard.events]


def flat(**times_us):
    return {name: {"0": [[32, time_us]]} for name, time_us in times_us.items()}


def test_onerts_rules():
    times = ExecTimes()
    for size, time_us in ((100, 10), (100, 21), (300, 5)):
        times.update(CostKey("cpu", "Add", False, size), time_us)
    assert [times.lookup("cpu", "Add", False, size) for size in (100, 210, 0, 900)] == [15, 10, 20, 15]
    assert times.lookup("cpu", "Add", True, 100) is None
    for time_us in (UNSUPPORTED_US, 3):
        times.update(CostKey("cpu", "Add", False, 7), time_us)
    assert times.lookup("cpu", "Add", False, 100) == UNSUPPORTED_US


def test_our_keys_are_onerts(shared, corpus, tmp_path):
    theirs = read_exec_times(shared / "reference/onert-samples/v0.2.0/exec_time.json")
    config = Config(backends=["litert"], profiling_mode=True, workspace=tmp_path)
    Session(corpus / "models/resnet8_float.tflite", config).run(models.noise(1, 32, 32, 3))
    ours = read_exec_times(tmp_path / "exec_time.json")
    for name in ("Conv2D", "Add", "AvgPool2D", "Reshape", "FullyConnected", "Softmax"):
        assert (
            ours.records("litert", name, False).keys() == theirs.records("cpu", name, False).keys() != set()
        )


def test_a_foreign_file_is_refused_and_kept(tmp_path):
    (tmp_path / "exec_time.json").write_text("[1]")
    with pytest.raises(OptapError, match="not an exec_time"):
        Session(models.chain("NEG"), Config(profiling_mode=True, workspace=tmp_path)).prepare()
    assert (tmp_path / "exec_time.json").read_text() == "[1]"


def test_trials_run_on_copies_and_never_answer(tmp_path):
    registry = BackendRegistry()
    registry.register(toy_backend("vandal", on_run=lambda _, inputs: inputs[0].fill(7)))
    config, x = Config(backends=["numpy", "vandal"], workspace=tmp_path), X.copy()
    session = Session(models.chain("NEG", "ABS"), config, registry=registry)
    session.set_prepare_config(PrepareConfig.PROFILE)
    session.set_execution_config(RunConfig.PROFILE)
    models.assert_identical([*session.run(x), x], [abs(X), X])
    times = json.loads((tmp_path / "exec_time.json").read_text())
    assert set(times["vandal"]) == {"Neg", "Abs", "numpy"}
    assert set(times["numpy"]) == {"Neg", "Abs", "vandal", "FusedSubgraph"}


def test_each_operator_goes_where_it_is_quick(tmp_path):
    times = {"cpu": flat(Neg=10, Abs=900), "numpy": flat(Neg=900, Abs=10)}
    assert placed(tmp_path, times, "NEG", "ABS", "NEG") == ["litert", "numpy", "litert"]


def test_times_under_the_names_of_the_first_release_count_until_there_are_newer(tmp_path):
    times = {"litert": flat(Relu6=900), "numpy": flat(Relu6=10)}
    assert placed(tmp_path, times, "RELU6") == ["numpy"]
    times["litert"] |= flat(ReLU=10)
    times["numpy"] |= flat(ReLU=900)
    assert placed(tmp_path, times, "RELU6") == ["litert"]


def test_a_transfer_that_costs_more_than_it_saves_is_not_made(tmp_path):
    times = {"litert": flat(Neg=10, Abs=900, numpy=1), "numpy": flat(Neg=1000, Abs=10, litert=2000)}
    assert placed(tmp_path, times, "NEG", "ABS", "NEG") == ["litert"] * 3


def test_the_gain_from_fusing_counts(tmp_path):
    times = {"litert": flat(Neg=100, Abs=100), "numpy": flat(Neg=200, Abs=200)}
    times["numpy"]["FusedSubgraph"] = {"0": [[64, 50]]}
    assert placed(tmp_path, times, "NEG", "ABS") == ["numpy"] * 2


def test_with_nothing_on_file_the_scheduler_measures():
    registry, tried = BackendRegistry(), set()
    for name in "ab":
        registry.register(
            toy_backend(name, on_run=lambda operator, _, name=name: tried.add((name, operator)))
        )
    Session(models.chain("NEG"), Config(backends="a;b", use_scheduler=True), registry=registry).prepare()
    assert tried == {("a", "NEG"), ("b", "NEG")}
