"""Tuning on real engines. The costs are scripted, so that no verdict depends on this machine's speed."""

import itertools
import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest

from instrument import UsageError
from runtime import InputError, sample, tune
from runtime.comparing.answers import without_padding
from runtime.comparing.timing import Turn
from runtime.tuning import Subject, trials
from runtime.tuning.calling import Variant
from runtime.tuning.runners import OnnxRunner
from runtime.tuning.subject import Change, Runner
from sinks import OutputExistsError

LENGTH = 24


class InProcess:
    def hold(self, make):
        self.held = make()

    def call(self, function, *arguments):
        return function(self.held, *arguments)

    pause = close = lambda self: None


@pytest.fixture
def costs(monkeypatch):
    """What each change multiplies the time by. A function gets the names of all the variant's changes."""
    factors = {}

    def turn(child, round_number):
        names = [change.name for variant in child.loaded for change in variant.changes]
        found = (factors.get(name, 1) for name in names)
        cost_ns = 1e6 * math.prod(factor(names) if callable(factor) else factor for factor in found)
        return Turn(cost_ns, cost_ns, cost_ns * child.loaded[0].batch, 1)

    monkeypatch.setattr(trials, "Sandbox", InProcess)
    monkeypatch.setattr(trials.Child, "turn", turn)
    return factors


def saved(path, text, dtype="f4", **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.normal(size=shape).astype(dtype), name)
        )
    onnx.save(model, path)
    return path


def encoder(folder, tail="Identity(h)"):
    text = f"""g (int64[B, L] ids, int64[B, L] attention_mask) => (float[B, L, 64] hidden_state)
        {{ e = Gather(table, ids)  h = MatMul(e, w)  hidden_state = {tail} }}"""
    return saved(folder / "encoder.onnx", text, table=(50, 32), w=(32, 64))


def sentences(count=40):
    rng = np.random.default_rng(0)
    masks = [(np.arange(LENGTH) < rng.integers(3, 9))[None].astype("i8") for _ in range(count)]
    return [{"ids": rng.integers(1, 50, (1, LENGTH)) * mask, "attention_mask": mask} for mask in masks]


def by_change(tuning):
    return {trial.change: trial for trial in tuning.trials}


def test_winners_are_combined_and_the_pasted_lines_give_the_answers(costs, tmp_path):
    costs["trimmed padding"], costs["dynamic int8"] = 0.25, 0.5
    costs["batches of 8"] = 0.5
    model, out, feeds = encoder(tmp_path), tmp_path / "it's better.onnx", sentences()
    before = model.read_bytes()
    tuning = tune(model, feeds, settings={"threads": 1}, out=out, max_batch=8)
    best, lossless = tuning.best, tuning.best_lossless
    assert best.change == "trimmed padding + batches of 8 + dynamic int8"
    assert (best.throughput_ratio, best.call_latency_ratio, best.is_lossy, best.samples) == (
        16,
        0.5,
        True,
        20,
    )
    assert 0.99 < best.cosine < 1
    assert (lossless.latency_ratio, lossless.is_lossy) == (0.125, False) and lossless.sqnr_db > 100
    assert tuning.written == (str(out),) and model.read_bytes() == before
    pasted = {}
    exec("\n".join(best.lines), pasted)
    original, seen = onnxruntime.InferenceSession(model), []
    for chosen, batch in pasted["batches"](feeds):
        (got,) = pasted["session"].run(None, pasted["trimmed"](batch))
        (wanted,) = original.run(None, batch)
        assert got.shape[1] == batch["attention_mask"].sum(1).max()
        assert 0 < np.abs(got - wanted[:, : got.shape[1]]).max() < 0.5
        seen += chosen
    assert sorted(seen) == list(range(len(feeds)))


def test_another_engine_has_no_figure_for_memory(costs, monkeypatch, tmp_path):
    """Its child may lack the first engine, which the program keeps."""
    changes = [Change("export", "engine", runner=OnnxRunner), Change("other", "other")]
    monkeypatch.setattr(OnnxRunner, "changes", lambda subject: changes)
    found = by_change(tune(encoder(tmp_path), sentences(2), max_batch=1))
    assert (found["export"].memory_ratio, found["other"].memory_ratio) == (None, 1)


def test_the_default_count_of_threads_is_not_tried_again(costs, monkeypatch):
    monkeypatch.setattr(Subject, "thread_counts", lambda subject: [1, 2])
    costs["2 threads"] = 0.5
    tuning = tune(sample.MODEL, [[image[None]] for image in sample.digits()[0][:2]], max_batch=1)
    assert tuning.best.change == "2 threads" and "1 thread" not in by_change(tuning)


def test_a_change_that_alters_answers_is_refused_however_fast(costs, tmp_path):
    costs["trimmed padding"] = costs["batches of 8"] = costs["dynamic int8"] = 0.1
    model = encoder(tmp_path, "Softmax<axis = 1>(h)")  # it reads the padding
    found = by_change(tune(model, sentences(), min_sqnr_db=90, max_batch=8))
    for name in ("trimmed padding", "dynamic int8"):
        assert found[name].is_lossy and not found[name].accepted and "below" in found[name].objection
    assert found["batches of 8"].accepted


@pytest.mark.parametrize(("inputs", "reason"), [(None, "random"), (sentences(5) * 20, "32 different")])
def test_nothing_lossy_without_enough_real_inputs(costs, tmp_path, inputs, reason):
    costs["dynamic int8"] = costs["int8"] = 0.1
    tuning = tune(encoder(tmp_path), inputs, max_batch=1, out=tmp_path / "out.onnx")
    assert tuning.best is None and reason in " ".join(tuning.notes) and not (tmp_path / "out.onnx").exists()


def test_a_lucky_trial_is_not_the_best(costs, tmp_path):
    turns = itertools.count()
    costs["no spinning"] = lambda names: 0.5 if next(turns) < 6 else 1
    costs["optimization level extended"] = 0.95
    tuning = tune(encoder(tmp_path), sentences(4), settings={"threads": 2}, max_batch=1)
    assert next(turns) > 6 and tuning.best is None and not any(trial.accepted for trial in tuning.trials)


def test_the_runner_up_wins_if_the_first_was_flattered(costs, tmp_path):
    turns = itertools.count()
    costs["1 thread"] = lambda names: 0.2 if next(turns) < 6 else 0.8
    costs["no spinning"] = 0.4
    best = tune(encoder(tmp_path), sentences(4), settings={"threads": 2}, max_batch=1).best
    assert (best.change, best.latency_ratio) == ("no spinning", 0.4)


def test_ctrl_c_gives_the_best_so_far(costs, tmp_path):
    def interrupt(names):
        raise KeyboardInterrupt

    costs["trimmed padding"], costs["optimization level extended"] = 0.25, interrupt
    tuning = tune(encoder(tmp_path), sentences())
    assert tuning.is_interrupted and tuning.best.change == "trimmed padding" and tuning.best.lines


def test_half_precision_is_widened_inside_only(costs, tmp_path):
    costs["float32"] = 0.5
    text = "g (float16[1, 8] x) => (float16[1, 8] y) { a = MatMul(x, w)  y = Tanh(a) }"
    tuning = tune(saved(tmp_path / "half.onnx", text, "f2", w=(8, 8)), out=tmp_path / "wide.onnx")
    assert (tuning.best.change, tuning.best.is_lossy) == ("float32", False)
    graph = onnx.load(tmp_path / "wide.onnx").graph
    assert graph.initializer[0].data_type == onnx.TensorProto.FLOAT
    assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_strided_input_stays_strided_until_that_is_changed(costs, tmp_path, monkeypatch):
    costs["contiguous inputs"], layouts = 0.5, set()
    run = onnxruntime.InferenceSession.run

    def watched(session, names, feeds):
        layouts.add(feeds["x"].strides)
        return run(session, names, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    model = saved(tmp_path / "m.onnx", "g (float[1, 3, 5] x) => (float[1, 3, 5] y) { y = Neg(x) }")
    views = [[np.full((1, 5, 3), n, "f4").transpose(0, 2, 1)] for n in range(4)]
    assert tune(model, views).best.change == "contiguous inputs"
    assert {strides[1:] for strides in layouts} == {(4, 12), (20, 4)}


def test_litert_gets_its_delegate_back(costs):
    costs["XNNPACK"] = 0.5
    images = [[image[None]] for image in sample.digits()[0][:4]]
    tuning = tune(sample.MODEL, images, settings={"resolver": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"})
    assert tuning.best.lines == (f"interpreter = Interpreter(model_path={str(sample.MODEL)!r})",)


def test_what_cannot_work_is_refused_before_any_trial(tmp_path):
    model, taken = encoder(tmp_path), tmp_path / "taken"
    taken.write_text("mine")
    for error, message, options in (
        (OutputExistsError, "exists", {"out": taken}),
        (UsageError, "is the model", {"out": model, "overwrite": True}),
        (UsageError, "cannot be written", {"out": taken / "x.onnx"}),
        (UsageError, "from 0 to 1", {"min_cosine": 99}),
        (UsageError, "no setting", {"settings": {"thread": 1}}),
        (InputError, "no samples", {"inputs": []}),
    ):
        with pytest.raises(error, match=message):
            tune(model, **options)


def test_only_padded_positions_are_left_out():
    mask, states, pooled = np.array([[1, 1, 0]]), np.arange(6.0).reshape(1, 3, 2), np.ones((1, 3))
    assert [x.tolist() for x in without_padding(mask, states, states[:, :2])] == [[[[0, 1], [2, 3]]]] * 2
    assert without_padding(mask, pooled, pooled)[0].shape == (1, 3)
    assert without_padding(mask, states, states[:, :1])[0].shape == (1, 3, 2)


class Unruly(Runner):
    def __init__(self, subject):
        self.run = {"crash": lambda _: os.abort(), "hang": lambda _: time.sleep(600)}.get(
            subject.name, self.run
        )

    def run(self, prepared):
        return os.getpid()

    def outputs(self, result):
        return {"pid": np.array(result)}

    @classmethod
    def changes(cls, subject):
        return iter(())


def test_a_child_is_stopped_between_turns_and_may_crash_or_hang():
    feeds = [{"x": np.zeros(1)}]
    subject, child = Subject("fine", Unruly, Path(), {}, feeds), trials.Child()
    try:
        child.load([Variant(replace(subject, name="crash"))], is_fresh=False)
        with pytest.raises(trials.TrialError, match="signal"):
            child.answers([feeds])
        child.load([Variant(subject)], is_fresh=False)
        process = psutil.Process(int(child.answers([feeds])[0][0]["pid"]))
        assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT).si_code == os.CLD_STOPPED
        child.load([Variant(replace(subject, name="hang"))], is_fresh=False)
        child.set_patience(0.1)
        with pytest.raises(trials.TrialError, match="did not finish"):
            child.answers([feeds])
        assert not process.is_running()
    finally:
        child.close()


def test_the_command(optap, tmp_path):
    model = saved(tmp_path / "m.onnx", "g (float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }")
    result = json.loads(optap("tune", model, "--threads", 1, "--json").stdout)
    (trial,) = (trial for trial in result["trials"] if trial["change"] == "optimization level extended")
    assert trial["latency_ratio_low"] <= trial["latency_ratio"] <= trial["latency_ratio_high"]
    assert trial["cpu_ratio"] > 0 and trial["sqnr_db"] == 200 and "best" in result
    assert "either a model file" in optap("tune", status=2).stderr
